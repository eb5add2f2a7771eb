"""The cache of built images. Each entry is a directory whose name contains the digest of its recipe."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy from tempfile import mkdtemp

from partitioner.model.codec import compute_digest
from partitioner.model.progress import Progress
from partitioner.system.locks import acquire_lock, try_lock

_MIN_AGE_S = 60


def get_cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification requires a relative path to be ignored.
    return (base if base.is_absolute() else Path.home() / ".cache") / "rtpart"


def locate_entry(kind: str, recipe: object) -> Path:
    """Return the directory of the entry for `recipe`. It exists only when it is complete."""
    return get_cache_directory() / "images" / f"{kind}-{compute_digest(recipe)}"


def hash_files(files: Iterable[Path]) -> str:
    """Return a digest of the contents of `files`, for use in a recipe."""
    return compute_digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in files])


def obtain_entry(directory: Path, build: Callable[[Path], None], progress: Progress, refresh: bool = False) -> Path:
    """Return the entry `directory`, calling `build` on a temporary one if needed. Concurrent callers build once."""
    if directory.is_dir() and not refresh:
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with _open_build_directory(directory.name, progress) as scratch:
        if refresh or not directory.is_dir():
            (scratch / "draft").mkdir()
            build(scratch / "draft")
            if directory.is_dir():
                directory.rename(scratch / "old")
            (scratch / "draft").rename(directory)
    return directory


def touch_entry(directory: Path) -> None:
    """Mark the entry `directory` as used, so that it is not trimmed while the caller reads it."""
    with _lock_directory(_make_scratch_root()), suppress(FileNotFoundError):
        os.utime(directory)


def trim_entries(kind: str, keep: int) -> None:
    """Remove all but the entries of `kind` that were last built or touched."""
    with open_scratch_directory() as scratch, _lock_directory(_make_scratch_root()):
        entries = sorted((path.stat().st_mtime, path) for path in (get_cache_directory() / "images").glob(f"{kind}-*"))
        for last_use_time, directory in entries[: max(0, len(entries) - keep)]:
            if time.time() - last_use_time > _MIN_AGE_S:
                directory.rename(scratch / directory.name)


@contextmanager
def open_scratch_directory() -> Iterator[Path]:
    """Yield a private directory beside the cache. Its lock distinguishes it from one that a killed job left."""
    # Without this lock, a sweep could remove the directory before it is locked.
    with _lock_directory(_make_scratch_root()):
        directory = Path(mkdtemp(dir=_make_scratch_root()))
        descriptor = os.open(directory, os.O_RDONLY)
        acquire_lock(descriptor)
    with _remove_on_exit(directory, descriptor):
        yield directory


def remove_stale_scratch() -> tuple[list[Path], list[Path]]:
    """Remove the scratch directories of killed jobs. Return those, and the directories in use."""
    removed, in_use = [], []
    with _lock_directory(_make_scratch_root()):
        for directory in sorted(_make_scratch_root().iterdir()):
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                if not try_lock(descriptor):
                    in_use.append(directory)
                else:
                    shutil.rmtree(directory)
                    removed.append(directory)
            finally:
                os.close(descriptor)
    return removed, in_use


def clear_cache() -> list[Path]:
    """Remove every entry, and return their paths. Each is renamed first, so none is ever incomplete."""
    entries = sorted(path for path in (get_cache_directory() / "images").glob("*") if path.is_dir())
    with open_scratch_directory() as scratch:
        for directory in entries:
            directory.rename(scratch / directory.name)
    return entries


@contextmanager
def _open_build_directory(name: str, progress: Progress) -> Iterator[Path]:
    """Lock and yield the empty scratch directory `name`, so that only one process builds that entry."""
    directory = _make_scratch_root() / name
    while True:
        with _lock_directory(_make_scratch_root()):
            directory.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            if try_lock(descriptor):
                break
        progress(f"waiting for another rtpart, which is building {name}")
        # The holder's build has a timeout, and the lock is released when the holder exits.
        acquire_lock(descriptor, shared=True)
        os.close(descriptor)
    with _remove_on_exit(directory, descriptor):
        for leftover in directory.iterdir():
            shutil.rmtree(leftover)
        yield directory


@contextmanager
def _remove_on_exit(directory: Path, descriptor: int) -> Iterator[None]:
    try:
        yield
    finally:
        with _lock_directory(_make_scratch_root()):
            shutil.rmtree(directory)
            os.close(descriptor)


def _make_scratch_root() -> Path:
    directory = get_cache_directory() / "scratch"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        acquire_lock(descriptor)
        yield
    finally:
        os.close(descriptor)
