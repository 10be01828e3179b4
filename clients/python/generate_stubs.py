"""Generates the package `regatta.v1` from the public protos.

A build runs it for the wheel. Run as a script, it writes into src/, for tests and type checks.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _compiler(out: Path) -> list[str]:
    if importlib.util.find_spec("grpc_tools"):
        return [sys.executable, "-m", "grpc_tools.protoc", f"--grpc_python_out={out}"]
    protoc, plugin = shutil.which("protoc"), shutil.which("grpc_python_plugin")
    if not protoc or not plugin:
        raise SystemExit("there is no protoc with gRPC's plugin. Run `pip install grpcio-tools`.")
    return [protoc, f"--plugin=protoc-gen-grpc={plugin}", f"--grpc_out={out}"]


def generate(root: Path) -> Path:
    """Gives ROOT/regatta/v1. Several processes may do this at once, and import meanwhile."""
    # A source distribution has its own copy.
    protos = HERE / "protos" if (HERE / "protos").is_dir() else HERE.parent.parent / "protos"
    sources = sorted(protos.glob("regatta/v1/*.proto"))
    if not sources:
        raise SystemExit(f"there are no protos in {protos}. Build from a whole checkout.")
    package = root / "regatta/v1"
    package.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=package) as scratch:
        out = Path(scratch)
        options = [f"-I{protos}", f"--python_out={out}", f"--pyi_out={out}"]
        subprocess.run([*_compiler(out), *options, *sources], check=True, timeout=120)
        (out / "regatta/v1/__init__.py").write_text('"""The public protocol. Generated."""\n')
        fresh = {path.name: path for path in (out / "regatta/v1").iterdir()}
        for name, path in fresh.items():
            old = package / name
            if not old.exists() or old.read_bytes() != path.read_bytes():
                path.replace(old)
    for path in package.glob("*.py*"):
        if path.name not in fresh:
            path.unlink(missing_ok=True)
    return package


if __name__ == "__main__":
    generate(HERE / "src")
