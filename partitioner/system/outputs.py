"""Output files and directories that a user names. A file that the user wrote or edited is never replaced."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from partitioner.model.finding import Refused, make_error
from partitioner.model.units import format_size
from partitioner.system.host import write_atomically
from partitioner.system.inputs import MAX_SAVED_BYTES

_CHECKSUM_ATTRIBUTE = "user.rtpart.sha256"


def check_free(directory: Path) -> None:
    if os.path.lexists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise make_exists_error(directory)
    check_writable(directory, directory.absolute(), "pass another directory to --out")


def check_disk_capacity(directory: Path, size: int, remedy: str) -> None:
    """Refuse if `size` bytes do not fit in `directory`: a full file system also stops the guests' disks."""
    space = os.statvfs(_find_existing_ancestor(directory.absolute()))
    # Some file systems report no block count.
    if space.f_blocks and size > (free := space.f_bavail * space.f_frsize):
        message = f"{directory} needs {format_size(size)}, and its disk has {format_size(free)} free"
        raise Refused(make_error("out-unwritable", message, remedy))


def make_exists_error(directory: Path) -> Refused:
    return Refused(make_error("out-exists", f"{directory} already exists", "pass a new or empty directory to --out"))


def save_result(path: Path, data: bytes) -> None:
    """Write `path` atomically. A new file follows the umask, and a replaced one keeps its mode."""
    write_atomically(path, data, path.stat().st_mode & 0o777 if path.exists() else None)


def read_recorded_checksum(path: Path) -> bytes | None:
    """Return the SHA-256, in hexadecimal, that `save_results` recorded for `path`."""
    try:
        return os.getxattr(path, _CHECKSUM_ATTRIBUTE)
    except OSError:
        return read_previous_output(_get_checksum_path(path))


def is_unedited(path: Path) -> bool:
    """Return whether `path` is as `save_results` wrote it, or is an empty file that only reserves the name."""
    if not path.stat().st_size:
        return True
    if not (recorded := read_recorded_checksum(path)):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() == recorded


def save_results(files: Sequence[tuple[Path, bytes]], is_replaceable: Callable[[Path], bool] = is_unedited) -> None:
    """Check every destination, then save `files`. Different content is replaced only if `is_replaceable`."""
    destinations = [Path(os.path.realpath(path)) for path, _ in files]
    for (path, data), destination in zip(files, destinations, strict=True):
        if destinations.count(destination) > 1 or any(destination in other.parents for other in destinations):
            raise Refused(
                make_error("export-invalid", f"{path} is named for two outputs", "use a different path for each output")
            )
        if destination.exists() and not (
            destination.is_file() and (_has_content(destination, data) or is_replaceable(destination))
        ):
            message = f"{path} exists, and is not an unedited report of rtpart's"
            raise Refused(make_error("out-exists", message, "use another path, or remove the file first"))
        check_writable(path, destination.parent, "use a path in a writable directory")
    for (_, data), destination in zip(files, destinations, strict=True):
        save_result(destination, data)
        _record_checksum(destination, data)


def _has_content(path: Path, data: bytes) -> bool:
    return path.stat().st_size == len(data) and os.access(path, os.R_OK) and path.read_bytes() == data


def _record_checksum(path: Path, data: bytes) -> None:
    """Store the checksum in an extended attribute, or else in a hidden file: a CSV file has no field for one."""
    checksum = hashlib.sha256(data).hexdigest().encode()
    try:
        os.setxattr(path, _CHECKSUM_ATTRIBUTE, checksum)
    except OSError:
        save_result(_get_checksum_path(path), checksum)


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def compute_checksums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def read_previous_output(path: Path) -> bytes | None:
    """Return the content of `path`, or None if rtpart cannot have written it: a symlink, a pipe or a large file."""
    try:
        is_regular = path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_SAVED_BYTES
        return path.read_bytes() if is_regular else None
    except OSError:
        return None


def update_directory(
    directory: Path, files: Mapping[str, bytes], previous_checksums: Mapping[str, str], programs: Iterable[str] = ()
) -> list[Path]:
    """Replace the files of `previous_checksums` in `directory` with `files`, and return the removed paths.

    The checksum list comes last in `files`, so that an interrupted write can be repeated.
    """
    check_writable(directory, directory.absolute(), "use a writable directory")
    try:
        present = {*os.listdir(directory)} & {*files, *previous_checksums} if directory.exists() else set()
        contents = {
            name: data for name in sorted(present) if (data := read_previous_output(directory / name)) is not None
        }
        managed = [
            name for name, checksum in compute_checksums(contents).items() if previous_checksums.get(name) == checksum
        ]
        changed = {name: data for name, data in files.items() if contents.get(name) != data}
        if unmanaged := [name for name in changed if name in present and name not in managed]:
            message = f"{directory} contains {', '.join(unmanaged)}, which rtpart did not write or which was edited"
            raise Refused(
                make_error("out-exists", message, "pass another directory to --out, or move those files first")
            )
        stale = [directory / name for name in managed if name not in files]
        for path in stale:
            path.unlink()
        for name, data in changed.items():
            save_result(directory / name, data)
        for name in programs:
            (directory / name).chmod(0o755)
    except OSError as exception:
        raise Refused(make_error("out-unwritable", str(exception), "use a writable directory")) from None
    return stale


def check_writable(output_path: Path, directory: Path, remedy: str) -> None:
    ancestor = _find_existing_ancestor(directory)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        message = f"cannot write {output_path}: {ancestor} is not a directory that this user can write to"
        raise Refused(make_error("out-unwritable", message, remedy))


def _find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if os.path.lexists(path))
