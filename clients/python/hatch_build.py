"""Adds the generated stubs to a wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent


class StubsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate = runpy.run_path(f"{HERE}/generate_stubs.py")["generate"]
        if version == "editable":
            generate(HERE / "src")
            return
        self.scratch = tempfile.TemporaryDirectory()
        for package in generate(Path(self.scratch.name)):
            build_data["force_include"][f"{self.scratch.name}/{package}"] = package

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self.scratch.cleanup()
