"""How units and hooks start this installation of rtpart, from the Debian package or from a Python environment."""

import sys
from pathlib import Path

import partitioner
from partitioner.system.paths import get_shipped_path

PACKAGE_DIRECTORY = "/usr/lib/rtpart"
PACKAGE_PYTHON = f"{PACKAGE_DIRECTORY}/python"
"""A symlink into the current release. Python resolves it at start-up, so a process keeps its release."""
PACKAGE_RELEASES = f"{PACKAGE_DIRECTORY}/releases"


def is_packaged() -> bool:
    return Path(sys.prefix).parent == Path(PACKAGE_RELEASES)


def find_current_shipped_path(name: str) -> Path:
    """Return the shipped file `name` of the release that new processes start from, which an upgrade may change."""
    path = get_shipped_path(name)
    if not is_packaged():
        return path
    current_path = Path(PACKAGE_PYTHON).resolve().parent.parent / path.relative_to(sys.prefix)
    return current_path if current_path.exists() else path


def build_python_command() -> tuple[dict[str, str], list[str]]:
    """Return the environment variables and the arguments of a Python that imports this installation.

    For the Debian package they name no release, so that they stay valid after an upgrade.
    """
    if is_packaged():
        return {}, [PACKAGE_PYTHON, "-I"]
    executable = Path(sys.executable)
    # One interpreter has several names, and the audit must not depend on which was typed.
    aliases = sorted(path for path in executable.parent.glob("python3*") if path.resolve() == executable.resolve())
    search_path = Path(partitioner.__file__).resolve().parent.parent
    return {"PYTHONPATH": str(search_path)}, [str(aliases[0] if aliases else executable), "-P"]
