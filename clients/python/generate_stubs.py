"""Generates the packages `regatta.v1` and `regatta.internal` from the protos.

A build runs it for the wheel. Run as a script, it writes into src/, for tests and type checks.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# For each package: its protos, and what its docstring calls it.
PACKAGES = {
    "regatta/v1": ("*.proto", "The public protocol"),
    "regatta/internal": ("host.proto", "The protocol between a script and its host"),
}


def _compiler(out: Path) -> list[str]:
    if importlib.util.find_spec("grpc_tools"):
        return [sys.executable, "-m", "grpc_tools.protoc", f"--grpc_python_out={out}"]
    protoc, plugin = shutil.which("protoc"), shutil.which("grpc_python_plugin")
    if not protoc or not plugin:
        raise SystemExit("there is no protoc with gRPC's plugin. Run `pip install grpcio-tools`.")
    return [protoc, f"--plugin=protoc-gen-grpc={plugin}", f"--grpc_out={out}"]


def _update(package: Path, fresh: Path) -> None:
    """Leaves files that have not changed as they are, and replaces the others in one step each."""
    names = {path.name for path in fresh.iterdir()}
    for name in names:
        old = package / name
        if not old.exists() or old.read_bytes() != (fresh / name).read_bytes():
            (fresh / name).replace(old)
    for path in package.glob("*.py*"):
        if path.name not in names:
            path.unlink(missing_ok=True)


def generate(root: Path) -> list[str]:
    """Writes the packages below `root`, and gives their relative paths.

    Several processes may run this at once, and may import the packages meanwhile.
    """
    # A source distribution has its own copy.
    protos = HERE / "protos" if (HERE / "protos").is_dir() else HERE.parent.parent / "protos"
    sources = [
        path
        for name, (files, _) in PACKAGES.items()
        for path in sorted(protos.glob(f"{name}/{files}"))
    ]
    if not sources:
        raise SystemExit(f"there are no protos in {protos}. Build from a whole checkout.")
    for name in PACKAGES:
        (root / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root / "regatta/v1") as scratch:
        out = Path(scratch)
        options = [f"-I{protos}", f"--python_out={out}", f"--pyi_out={out}"]
        subprocess.run([*_compiler(out), *options, *sources], check=True, timeout=120)
        for name, (_, title) in PACKAGES.items():
            (out / name).mkdir(exist_ok=True)
            (out / name / "__init__.py").write_text(f'"""{title}. Generated."""\n')
            _update(root / name, out / name)
    return list(PACKAGES)


if __name__ == "__main__":
    generate(HERE / "src")
