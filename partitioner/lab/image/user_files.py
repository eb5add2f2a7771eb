"""The user's files, copied into a running host as a tar file on a separate disk that is not part of a snapshot."""

import os
import tarfile
from collections.abc import Mapping
from pathlib import Path

from partitioner.model.finding import Refused, make_error
from partitioner.model.units import GIB, format_size

SERIAL = "lab.files"
UNPACK_COMMAND = (
    f"tar -x -f /dev/disk/by-id/virtio-{SERIAL} -C / --no-overwrite-dir --keep-directory-symlink && sync -f /"
)
UNPACK_TIMEOUT_S = 1800
MAX_BYTES = 4 * GIB


def get_readable_mode(mode: int) -> int:
    """Return a world-readable `mode`, because QEMU and the collectors do not run as root in the lab."""
    return 0o755 if mode & 0o100 else 0o644


def pack_files(files: Mapping[str, Path], disk: Path) -> None:
    """Write `files`, keyed by destination in the host, to `disk`. Symbolic links are dereferenced."""
    total = 0

    def set_root_ownership(member: tarfile.TarInfo) -> tarfile.TarInfo:
        nonlocal total
        if (total := total + member.size + 4 * tarfile.BLOCKSIZE) > MAX_BYTES - tarfile.RECORDSIZE:
            message = f"the files for the lab host exceed {format_size(MAX_BYTES)}"
            raise Refused(make_error("lab-files-invalid", message, "attach large images as disks"))
        member.mode = get_readable_mode(member.mode)
        member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
        return member

    with tarfile.open(disk, "w", dereference=True) as archive:
        for destination, path in files.items():
            try:
                archive.add(path, destination.lstrip("/"), filter=set_root_ownership)
            except OSError as exception:
                raise Refused(
                    make_error(
                        "lab-files-invalid",
                        f"cannot copy {path}: {exception}",
                        f"make {path} readable, or remove it from [files]",
                    )
                ) from None
    # A resumed host has cached the disk's size.
    os.truncate(disk, MAX_BYTES)
