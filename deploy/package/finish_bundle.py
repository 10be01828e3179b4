"""Makes the folder that `cmake --install` wrote fit for a wheel.

finish_bundle.py ENVIRONMENT BUNDLE TORCH_VERSION ON|OFF
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# These are compiled into the programs, so no file in lib/ stands for them.
HEADER_ONLY = {"cli11", "cpp-httplib", "eigen", "nlohmann_json"}


def copy_licences(packages: list[dict[str, Any]], bundle: Path) -> None:
    libraries = {f"lib/{path.name}" for path in (bundle / "lib").iterdir()}
    notices = []
    for package in packages:
        if package["name"] in HEADER_ONLY or not libraries.isdisjoint(package["files"]):
            notices.append(f"{package['name']} {package['version']}: {package['license']}\n")
            texts = Path(package["extracted_package_dir"], "info/licenses")
            # Some packages have none, and `conda clean` removes them all.
            if texts.is_dir():
                shutil.copytree(texts, bundle / "licenses" / package["name"])
            else:
                print(f"{package['name']}'s licence is named without its text", file=sys.stderr)
    (bundle / "licenses").mkdir(exist_ok=True)
    (bundle / "licenses/README").write_text("".join(notices))


def main(environment: Path, bundle: Path, torch: str, with_cuda: bool) -> None:
    packages = [json.loads(p.read_text()) for p in sorted(environment.glob("conda-meta/*.json"))]
    copy_licences(packages, bundle)
    # A wheel cannot hold links, so each library takes the name that it is loaded by.
    for link in [path for path in (bundle / "lib").iterdir() if path.is_symlink()]:
        link.resolve(strict=True).replace(link)
    files = [path for folder in ("bin", "libexec", "lib") for path in (bundle / folder).iterdir()]
    strip = environment / "bin/x86_64-conda-linux-gnu-strip"
    subprocess.run([strip, "--strip-unneeded", *files], check=True)
    [cuda] = [package["version"] for package in packages if package["name"] == "cuda-version"]
    # regatta/_builtin.py reads this.
    needs = {"torch": torch, "cuda": cuda if with_cuda else None}
    (bundle / "trainer.json").write_text(json.dumps(needs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4] == "ON")
