"""The host's files and block devices that a guest uses. This module never writes or removes one."""

import errno
import os
import pwd
import shlex
import stat
from collections.abc import Iterator
from itertools import chain, combinations, product
from pathlib import PurePosixPath

from partitioner.machine.devices import read_nics
from partitioner.machine.sysfs import NET
from partitioner.model.claims import list_claims
from partitioner.model.claims.base import Medium
from partitioner.model.domain_devices import check_overlap
from partitioner.model.finding import Finding, make_error
from partitioner.model.xml import Element
from partitioner.resources.storage.kinds.images import (
    is_file_or_block_device,
    list_chain,
    locate_image,
    read_qcow_header,
    stat_image,
)
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor


def check_host_use(system: System, device: str, action: str) -> Iterator[Finding]:
    """Report the host's disks and network ports behind `device`, which is a PCI address or a USB port."""
    yield from check_host_disks(system, device, action)
    names = [name for name in system.list_directory(NET) if f"/{device}/" in (system.read_link(f"{NET}/{name}") or "")]
    for nic in read_nics(system, ()) if names else ():
        # The `pci-device` kind checks the ports of the PCI function itself.
        if nic.name in names and nic.uses and nic.pci_address != device:
            message = f"{action}, and with it {nic.name}, which {' and '.join(nic.uses)}"
            yield make_error(
                "nic-is-management",
                message,
                "choose another device, or remove it from the host's network configuration",
            )


def check_host_disks(system: System, device: str, action: str) -> Iterator[Finding]:
    """Report each disk behind `device`, a PCI address or a USB port, that the host uses."""
    for disk in system.list_directory("/sys/block"):
        # An NVMe namespace is a child of its subsystem, which links to the controllers.
        parent = f"/sys/block/{disk}/device"
        links = (f"/sys/block/{disk}", *(f"{parent}/{name}" for name in system.list_directory(parent)))
        if any(f"/{device}/" in (system.read_link(link) or "") for link in links) and is_claimed(
            system, f"/dev/{disk}"
        ):
            message = f"{action}, and with it /dev/{disk}, which the host is using"
            yield make_error(
                "disk-in-use",
                message,
                f"choose another device, or unmount or deactivate what `lsblk /dev/{disk}` shows",
            )


def is_claimed(system: System, path: str) -> bool:
    """Return whether O_EXCL fails on `path`, as under a mount, swap, LVM or RAID. QEMU does not use O_EXCL."""
    try:
        os.close(os.open(system.resolve_path(path), os.O_RDONLY | os.O_EXCL | os.O_NONBLOCK))
    except OSError as exception:
        return exception.errno == errno.EBUSY
    return False


def check_image(system: System, medium: Medium) -> Iterator[Finding]:
    path, subject = medium.path, f"{medium.vm}'s {medium.role} {medium.path}"
    if path.startswith("volume://"):
        remedy = "see `virsh vol-list POOL`; start the pool, or correct the template"
        yield make_error("disk-missing", f"{subject} is not in an active storage pool", remedy)
    if not medium.is_local or medium.role == "directory":
        return
    status = stat_image(system, path)
    if status is None:
        if medium.role == "disk" and medium.writable and not path.startswith("/dev/"):
            create = shlex.join(["qemu-img", "create", "-f", medium.format or "raw", path, "64G"])
            yield make_error(
                "disk-missing", f"{subject} does not exist", f"correct the path; for an empty disk: {create}"
            )
        elif medium.role != "nvram":  # libvirt creates it at the first start.
            yield make_error(
                "disk-missing", f"{subject} does not exist", "restore the file, or remove it from the spec"
            )
    elif reason := _diagnose_unreadable(system, medium, status):
        yield make_error("disk-unreadable", f"{subject} {reason[0]}", reason[1])
    elif medium.writable and stat.S_ISBLK(status.st_mode) and is_claimed(system, path):
        remedy = f"unmount or deactivate what `lsblk {shlex.quote(path)}` shows, or choose another disk"
        yield make_error("disk-in-use", f"{subject} is in use by the host, and two systems would write to it", remedy)


def _diagnose_unreadable(system: System, medium: Medium, status: os.stat_result) -> tuple[str, str] | None:
    path, regular = medium.path, stat.S_ISREG(status.st_mode)
    if not is_file_or_block_device(status):
        return "is neither a file nor a block device", "name the image itself"
    if regular and not status.st_size:
        return "is empty", "copy the image again, or make one with `qemu-img create`"
    # An optical drive may be empty.
    if (regular or medium.role != "cdrom") and not system.read_bytes(path, 1):
        return "cannot be read", "see `dmesg`, and the permissions of its file system"
    if medium.format == "qcow2" and not read_qcow_header(system, path):
        return "is not a qcow2 image", "see `qemu-img info`, and correct `disk_format`"
    if regular and medium.writable and os.statvfs(system.resolve_path(path)).f_flag & os.ST_RDONLY:
        return "is on a read-only file system", "copy it to /var/lib/libvirt/images"
    if regular and (directory := _find_inaccessible_directory(system, path)):
        return f"is not accessible, because QEMU's user cannot search {directory}", "move it to /var/lib/libvirt/images"
    return None


def _find_inaccessible_directory(system: System, path: str) -> str | None:
    """Return a parent of `path` that QEMU's user cannot search. libvirt changes the owner of the file only."""
    user, group = connect_hypervisor(system).get_qemu_user()
    resolved = os.path.realpath(path) if system.is_live else path
    for directory in map(str, (*PurePosixPath(path).parents, *PurePosixPath(resolved).parents) if user else ()):
        status = system.resolve_path(directory).stat()
        # The user may be in the directory's group, or in its ACL.
        bits = stat.S_IXUSR if status.st_uid == user else stat.S_IXOTH
        if status.st_gid in _list_groups(user, group) or "system.posix_acl_access" in os.listxattr(
            system.resolve_path(directory)
        ):
            bits |= stat.S_IXGRP
        if not status.st_mode & bits:
            return directory
    return None


def _list_groups(user: int, group: int) -> list[int]:
    try:
        return os.getgrouplist(pwd.getpwuid(user).pw_name, group)
    except KeyError:
        return [group]


def list_images(system: System, domain: Element) -> list[Medium]:
    return [image for claim in list_claims(domain, "storage") for image in list_chain(system, claim)]


def check_overlaps(system: System, images: list[Medium], other_images: list[Medium]) -> Iterator[Finding]:
    """Report write conflicts, also through links, backing files, partitions and exported directories."""
    for pair in chain(combinations(images, 2), product(images, other_images)):
        if any(image.role == "directory" for image in pair):
            first, second = (
                (PurePosixPath(os.path.realpath(system.resolve_path(image.path))), image) for image in pair
            )
        else:
            first, second = ((locate_image(system, image), image) for image in pair)
        yield from check_overlap(first, second)
