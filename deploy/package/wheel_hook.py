"""Builds the programs, and adds them and the generated stubs to the full wheel."""

import os
import platform
import runpy
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

ROOT = Path(__file__).resolve().parents[2]

if TYPE_CHECKING:
    from hatch_build import StubsHook
else:
    StubsHook = runpy.run_path(f"{ROOT}/clients/python/hatch_build.py")["StubsHook"]


class ProgramsHook(StubsHook):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        super().initialize(version, build_data)
        if version == "editable":
            # The package then lies in the checkout, and finds the programs of `./dev build`.
            return
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise SystemExit(
                "The programs build only for Linux on x86-64. For the client alone, install the "
                "folder clients/python, or add #subdirectory=clients/python to the git URL."
            )
        wanted = os.environ.get("REGATTA_WHEEL_CUDA", "1")
        if wanted not in ("0", "1"):
            raise SystemExit(f"REGATTA_WHEEL_CUDA must be 0 or 1, not {wanted!r}.")
        pins = self.metadata.core.optional_dependencies["builtin"]
        [torch] = [pin.removeprefix("torch==") for pin in pins if pin.startswith("torch==")]
        bundle = f"{self.scratch.name}/native"
        command = ["bash", f"{ROOT}/dev", "bundle", torch, "ON" if wanted == "1" else "OFF", bundle]
        if subprocess.run(command, check=False).returncode != 0:
            raise SystemExit("The programs could not be built. The cause is above.")
        build_data["force_include"][bundle] = "regatta/_native"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-manylinux_2_28_x86_64"


def get_build_hook() -> type[ProgramsHook]:
    return ProgramsHook
