"""A /boot disk with Debian's GRUB (BIOS) or systemd-boot (UEFI), for lab hosts that are configured with a loader."""

import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from partitioner.images import cache, debian
from partitioner.images.package_files import PACKAGE
from partitioner.images.tools import run_tool
from partitioner.lab.image import rtpart_disk
from partitioner.lab.image.root import Image, make_disk
from partitioner.model.progress import Progress
from partitioner.model.units import MIB

Loader = Literal["grub", "systemd-boot"]

_PACKAGES = ("grub-pc-bin", "grub2-common", "systemd-boot-efi", "ovmf")
_MODULES = "usr/lib/grub/i386-pc"
_GRUB_TOOLS = (
    "usr/sbin/update-grub",
    "usr/sbin/grub-mkconfig",
    "usr/sbin/grub-probe",
    "usr/bin/grub-mkrelpath",
    "usr/bin/grub-script-check",
    "usr/bin/grub-editenv",
    "usr/bin/grub-file",
    "usr/lib/grub/grub-*",
    "usr/share/grub/grub-mkconfig_lib",
    "etc/grub.d/00_header",
    "etc/grub.d/10_linux",
    "etc/grub.d/41_custom",
)
# A minimal configuration for the first boot. `update-grub` in the host replaces it.
_GRUB_CONFIG = """\
set timeout=0
menuentry 'Lab' {{
  linux /vmlinuz-{release} {arguments}
  initrd /initrd.img-{release}
}}
if [ -f $prefix/custom.cfg ]; then
  source $prefix/custom.cfg
fi
"""
_SECTOR, _PARTITION_BYTES = 512, 255 * MIB


class BootDisk(Struct, frozen=True):
    path: Path
    firmware: Path | None
    files: dict[str, bytes]
    """The loader's tools and configuration, which are added to the host's root file system."""


def obtain_boot_disk(image: Image, loader: Loader, kernel_args: Sequence[str], progress: Progress) -> BootDisk:
    """Return a boot disk whose only entry boots the kernel of `image` with `kernel_args`."""
    # Only GRUB needs the display. Without its driver, the host behaves like one that has no boot loader.
    tools, arguments = _obtain_loader_packages(progress), " ".join(("nomodeset", *kernel_args))

    def build_entry(directory: Path) -> None:
        progress(f"making a boot disk with {loader} (once; it is then cached)")
        tree, release = directory / "tree", image.root.release
        shutil.copytree(image.root.directory / "boot", tree)
        rtpart_disk.make_initrd(image.root, tree / f"initrd.img-{release}")
        make = _make_grub if loader == "grub" else _make_systemd_boot
        make(image, tools, tree, arguments, directory / "disk.img")
        shutil.rmtree(tree)

    sources = (Path(__file__), Path(rtpart_disk.__file__), PACKAGE / "lab/inside/init")
    recipe = [image.key, loader, arguments, cache.hash_files(sources)]
    disk = cache.obtain_entry(cache.locate_entry("boot", recipe), build_entry, progress) / "disk.img"
    files = {"etc/fstab": b"/dev/disk/by-id/virtio-boot-part1 /boot auto defaults 0 0\n"}
    if loader == "systemd-boot":
        files |= {"etc/kernel/install.conf": b"layout=bls\nBOOT_ROOT=/boot\n", "etc/kernel/cmdline": arguments.encode()}
        return BootDisk(disk, tools.directory / "usr/share/ovmf/OVMF.fd", files)
    programs = (path for pattern in _GRUB_TOOLS for path in tools.directory.glob(pattern))
    files |= {str(path.relative_to(tools.directory)): path.read_bytes() for path in programs}
    files["etc/default/grub"] = f'GRUB_TIMEOUT=0\nGRUB_TERMINAL=serial\nGRUB_CMDLINE_LINUX="{arguments}"\n'.encode()
    return BootDisk(disk, None, files)


def _obtain_loader_packages(progress: Progress) -> debian.Root:
    recipe = debian.Recipe("trixie", _PACKAGES, installed=False)

    def build_entry(directory: Path) -> None:
        debian.bootstrap_root(recipe, directory / "root.tar", progress)
        debian.unpack_root(directory / "root.tar", directory / "root", ("./usr", "./etc/grub.d"))
        (directory / "root.tar").unlink()

    return debian.Root(cache.obtain_entry(cache.locate_entry("loaders", recipe), build_entry, progress) / "root")


def _make_grub(image: Image, tools: debian.Root, tree: Path, arguments: str, disk: Path) -> None:
    """Write `disk` as grub-install would: the boot sector, the core image in the gap after it, and one partition."""
    modules, core, partition = tools.directory / _MODULES, disk.with_name("core"), disk.with_name("partition")
    shutil.copytree(modules, tree / "grub/i386-pc")
    (tree / "grub/grub.cfg").write_text(_GRUB_CONFIG.format(release=image.root.release, arguments=arguments))
    options: list[str | Path] = ["-O", "i386-pc", "-d", modules, "-p", "(hd0,msdos1)/grub", "-o", core]
    run_tool(
        "making GRUB's core", [*tools.build_command("usr/bin/grub-mkimage"), *options, "biosdisk", "part_msdos", "ext2"]
    )
    make_disk(image.tools, tree, partition, "boot", f"{_PARTITION_BYTES // MIB}M")
    table = struct.pack("<B3xB3xII48x", 0x80, 0x83, MIB // _SECTOR, _PARTITION_BYTES // _SECTOR)
    head = (modules / "boot.img").read_bytes()[:440].ljust(446, b"\0") + table + b"\x55\xaa" + core.read_bytes()
    core.write_bytes(head.ljust(MIB, b"\0"))
    run_tool(
        "joining the boot disk", [*image.tools.build_command("usr/bin/qemu-img"), "convert", core, partition, disk]
    )
    core.unlink()
    partition.unlink()


def _make_systemd_boot(image: Image, tools: debian.Root, tree: Path, arguments: str, disk: Path) -> None:
    program, release = (
        (tools.directory / "usr/lib/systemd/boot/efi/systemd-bootx64.efi").read_bytes(),
        image.root.release,
    )
    entry = (
        f"title Lab\nversion {release}\nlinux /vmlinuz-{release}\ninitrd /initrd.img-{release}\noptions {arguments}\n"
    )
    files = {
        "EFI/BOOT/BOOTX64.EFI": program,
        "EFI/systemd/systemd-bootx64.efi": program,
        "loader/loader.conf": b"timeout 0\ndefault lab.conf\n",
        "loader/entries/lab.conf": entry.encode(),
    }
    for name, data in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(data)
    # QEMU presents a directory as a partitioned FAT disk.
    convert = [*image.tools.build_command("usr/bin/qemu-img"), "convert", "fat:tree", disk]
    run_tool("making the EFI partition", convert, cwd=tree.parent)
