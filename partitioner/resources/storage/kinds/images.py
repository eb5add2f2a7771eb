"""Locating a guest's images on the host, and reading their backing chains."""

import os
import posixpath
import stat
import struct
from collections.abc import Iterator
from pathlib import PurePosixPath

from msgspec.structs import replace

from partitioner.model.claims.base import Claim, Medium, normalise_path
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor

_QCOW = struct.Struct(">4sIQI")  # magic, version, and the offset and length of the backing file's name
_LONGEST_CHAIN = 200  # libvirt's limit


def list_chain(system: System, claim: Claim) -> list[Medium]:
    """Return the top image of a storage claim, then its backing images, from the XML and from qcow2 headers."""
    chain: dict[PurePosixPath, Medium] = {}
    for medium in claim.media:
        for image in _follow_headers(system, _resolve_url(system, medium)):
            chain.setdefault(locate_image(system, image), image)
    return list(chain.values())


def locate_image(system: System, medium: Medium) -> PurePosixPath:
    """Return a location that is equal for all names of one image. A partition's is inside its disk's."""
    status = stat_image(system, medium.path) if medium.is_local else None
    if status is None:
        return PurePosixPath("name", normalise_path(medium.path).lstrip("/"))
    if stat.S_ISBLK(status.st_mode):
        number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        return PurePosixPath("block", system.read_link(f"/sys/dev/block/{number}") or number)
    return PurePosixPath("file", f"{status.st_dev}:{status.st_ino}")


def stat_image(system: System, path: str) -> os.stat_result | None:
    try:
        return system.resolve_path(path).stat()
    except OSError:
        return None


def is_file_or_block_device(status: os.stat_result | None) -> bool:
    return status is not None and (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode))


def read_qcow_header(system: System, path: str) -> tuple[int, int] | None:
    """Return the offset and length of the backing file's name, or None if `path` is not a qcow2 image."""
    head = system.read_bytes(path, _QCOW.size) if is_file_or_block_device(stat_image(system, path)) else None
    magic, _, offset, length = _QCOW.unpack((head or b"").ljust(_QCOW.size, b"\0"))
    return (offset, length) if magic == b"QFI\xfb" else None


def _resolve_url(system: System, medium: Medium) -> Medium:
    """Replace the URL of a pool volume or a SCSI LUN with its host path, if it has one."""
    scheme, _, name = medium.path.partition("://")
    path = None
    if scheme == "volume":
        pool, _, volume = name.partition("/")
        path = connect_hypervisor(system).get_volume_path(pool, volume)
    elif scheme == "scsi":
        path = next((f"/dev/{disk}" for disk in system.list_directory(f"/sys/bus/scsi/devices/{name}/block")), None)
    if path and not path.startswith("/"):
        path = f"pool://{name}"
    return replace(medium, path=path or medium.path)


def _follow_headers(system: System, medium: Medium) -> Iterator[Medium]:
    for _ in range(_LONGEST_CHAIN):
        yield medium
        is_qcow = medium.is_local and medium.format == "qcow2"
        offset, length = (is_qcow and read_qcow_header(system, medium.path)) or (0, 0)
        if not 0 < offset < 1 << 21 or not 0 < length < 1024:
            return
        name = os.fsdecode((system.read_bytes(medium.path, offset + length) or b"")[offset:])
        if not name.isprintable() or ":" in name.partition("/")[0]:
            return  # A protocol, such as nbd: or json:, and no file.
        path = posixpath.join(posixpath.dirname(medium.path), name)
        medium = replace(medium, path=path, writable=False, format="qcow2" if read_qcow_header(system, path) else "raw")
