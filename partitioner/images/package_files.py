"""The files of the `partitioner` package as a wheel installs them, read from a wheel or from a checkout."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import partitioner
from partitioner.system import paths

PACKAGE = Path(partitioner.__file__).resolve().parent


def list_package_files() -> Iterator[tuple[str, Path]]:
    """Yield each file's name inside the package, and its current path."""
    sources = {Path(): PACKAGE, **{Path("_shipped", name): paths.get_shipped_path(name) for name in paths.SHIPPED}}
    for destination, source in sources.items():
        for path in (source, *source.rglob("*")):
            relative_path = path.relative_to(source)
            if path.is_file() and not {"__pycache__", "_shipped"} & set(relative_path.parts):
                yield str(destination / relative_path), path


def copy_package(destination: Path) -> None:
    for name, path in list_package_files():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination / name)
