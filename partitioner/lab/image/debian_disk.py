"""A default Debian installation: GRUB, the RT kernel and systemd, without rtpart."""

import struct
import tarfile
from pathlib import Path

from partitioner.images import cache, debian, guest_image
from partitioner.lab.image.root import Image, compact_disk, make_disk
from partitioner.model.progress import Progress
from partitioner.model.units import GIB, MIB

SERIAL = "debian"
_BOOT = (guest_image.KERNEL_PACKAGE, "initramfs-tools", "grub-pc-bin", "grub2-common")
_SYSTEM = ("systemd-sysv", "udev", "dbus", "iproute2", "iputils-ping", "qemu-guest-agent")
RECIPE = debian.Recipe(guest_image.RECIPE.suite, (*_BOOT, *_SYSTEM), installed=True)
# The steps of an installer. The initramfs contains only the required modules, because emulation loads it slowly.
_SET_UP = r"""
echo debian >/etc/hostname
echo 'LABEL=debian / ext4 defaults 0 0' >/etc/fstab
printf '[Match]\nType=ether\n[Network]\nDHCP=ipv4\n' >/etc/systemd/network/80-dhcp.network
systemctl enable systemd-networkd
printf 'GRUB_TIMEOUT=0\nGRUB_CMDLINE_LINUX="console=ttyS0 quiet"\n' >/etc/default/grub
printf 'MODULES=list\n' >/etc/initramfs-tools/conf.d/small
printf 'virtio_blk\ncrc32c_generic\next4\n' >>/etc/initramfs-tools/modules
release=$(ls /usr/lib/modules)
update-initramfs -c -k "$release"
ln -s "boot/initrd.img-$release" /initrd.img
mkdir -p /boot/grub && cp -r /usr/lib/grub/i386-pc /boot/grub
grub-mkimage -O i386-pc -p '(,msdos1)/boot/grub' -o /boot/grub/i386-pc/core.img biosdisk part_msdos ext2
printf 'linux /vmlinuz root=LABEL=debian console=ttyS0\ninitrd /initrd.img\nboot\n' >/boot/grub/grub.cfg
"""
_SECTOR, _START, _SIZE = 512, MIB, GIB
_PARTITION = struct.Struct("<B3xB3xII")  # bootable, type, first sector, sectors
_TABLE = slice(440, 510)


def obtain_debian_disk(lab: Image, progress: Progress) -> Path:
    def build_entry(directory: Path) -> None:
        archive, disk = directory / "root.tar", directory / "disk.img"
        debian.bootstrap_root(RECIPE, archive, progress, _SET_UP)
        with disk.open("wb") as file:
            file.truncate(_START + _SIZE)
        make_disk(lab.tools, archive, disk, SERIAL, f"{_SIZE // MIB}M", _START)
        with disk.open("r+b") as file:
            file.write(_make_boot_sectors(archive))
        archive.unlink()
        compact_disk(lab.tools, disk)

    return cache.obtain_entry(cache.locate_entry("debian", [RECIPE, _SET_UP]), build_entry, progress) / "disk.img"


def _make_boot_sectors(archive: Path) -> bytes:
    """Return GRUB's first stage with a partition table, followed by the core image."""
    sectors = bytearray()
    with tarfile.open(archive) as tar:
        for name in ("boot.img", "core.img"):
            member = tar.extractfile(f"./boot/grub/i386-pc/{name}")
            assert member
            sectors += member.read()
    entry = _PARTITION.pack(0x80, 0x83, _START // _SECTOR, _SIZE // _SECTOR)
    sectors[_TABLE] = (bytes(6) + entry).ljust(_TABLE.stop - _TABLE.start, b"\0")
    return bytes(sectors)
