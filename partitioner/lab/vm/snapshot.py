"""Snapshots of booted hosts, from which later hosts resume instead of booting."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from partitioner.images import cache
from partitioner.model.progress import Progress

STATE = "memory.state"
_KIND = "snapshot"
_MAX_SNAPSHOTS = 8


def identify_disk(disk: Path) -> tuple[str, int, int]:
    """Return the identity of `disk`. Overlays refer to it by path, and a saved host has read its partition table."""
    status = disk.stat()
    # Archiving a CI cache truncates timestamps to seconds.
    return os.fsencode(disk.absolute()).hex(), status.st_size, int(status.st_mtime)


def restore_snapshot(recipe: object, boot: Callable[[Path], None], work: Path, progress: Progress) -> None:
    """Fill `work` with the files of the snapshot for `recipe`. `boot` creates them if they are not cached."""

    def build_entry(directory: Path) -> None:
        boot(directory)
        # Each new spec or version of rtpart adds a snapshot of about 500 MB.
        cache.trim_entries(_KIND, _MAX_SNAPSHOTS - 1)

    directory = cache.locate_entry(_KIND, recipe)
    cache.touch_entry(directory)
    for path in cache.obtain_entry(directory, build_entry, progress).iterdir():
        # A host writes only to its overlays. The hard links remain valid if another job evicts the cache entry.
        (shutil.copyfile if path.suffix == ".qcow2" else os.link)(path, work / path.name)
