"""The location of the environment block that makes a trial entry boot once. GRUB must be able to write to it."""

import posixpath
import re

from msgspec import Struct

from partitioner.system.host import System

FILE_NAME = "rtpart.env"
_ESP_DIRECTORIES = ("/boot/efi", "/efi")
# The list that `check_writable` in Debian's /etc/grub.d/00_header uses, by the kernel's names.
_READ_ONLY_FILE_SYSTEMS = ("btrfs", "zfs", "squashfs", "romfs", "erofs")
_DEVICE_MAPPER_TARGETS = frozendict(LVM="LVM", CRYPT="an encrypted device", DMRAID="RAID")


class Mount(Struct, frozen=True):
    directory: str
    device_number: str
    file_system: str


def get_write_limitation(system: System, directory: str) -> str | None:
    """Return what `directory` is stored on if GRUB cannot write there, such as "LVM"."""
    mount = _find_mount(system, directory)
    if mount is None:
        return None
    if mount.file_system in _READ_ONLY_FILE_SYSTEMS:
        return mount.file_system
    device = f"/sys/dev/block/{mount.device_number}"
    if system.exists(f"{device}/md") or (system.exists(f"{device}/partition") and system.exists(f"{device}/../md")):
        return "RAID"
    return _DEVICE_MAPPER_TARGETS.get((system.read_text(f"{device}/dm/uuid") or "").partition("-")[0])


def find_writable_esp(system: System) -> str | None:
    """Return the mount point of an EFI system partition that GRUB can write to."""
    for directory in _ESP_DIRECTORIES:
        # Accessing the directory first triggers an automount.
        if system.exists(f"{directory}/EFI") and (mount := _find_mount(system, directory)):
            is_esp = (mount.directory, mount.file_system) == (directory, "vfat")
            if is_esp and not get_write_limitation(system, directory):
                return directory
    return None


def _find_mount(system: System, directory: str) -> Mount | None:
    """Return the last mount with the longest mount point that contains `directory`."""
    pattern = r"^\d+ \d+ (\d+:\d+) \S+ (/\S*) .*? - (\S+)"
    rows = re.findall(pattern, system.read_text("/proc/self/mountinfo") or "", re.MULTILINE)
    mounts = [Mount(point, number, file_system) for number, point, file_system in reversed(rows)]
    containing = (mount for mount in mounts if posixpath.commonpath((mount.directory, directory)) == mount.directory)
    return max(containing, key=lambda mount: len(mount.directory), default=None)
