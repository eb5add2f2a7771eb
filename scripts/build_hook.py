"""Builds the agent, and puts it and the other shipped files into the wheel."""

import platform
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The package is not importable while it is being built.
_PATHS = runpy.run_path(str(Path(__file__).parent.parent / "partitioner/system/paths.py"))
SHIPPED = _PATHS["SHIPPED"]


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip checks `requires-python` only after it has built the wheel.
        if not self.metadata.core.python_constraint.contains(found := platform.python_version(), prereleases=True):
            sys.exit(f"rtpart needs Python {self.metadata.core.requires_python}, and this is Python {found}")
        if version == "editable":
            return
        subprocess.run(["make", "-C", "guest"], cwd=self.root, check=True)
        build_data["force_include"].update({name: f"partitioner/_shipped/{name}" for name in SHIPPED})
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"
