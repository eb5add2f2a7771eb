"""The lab host's disk, and the same root unpacked. The default image also supplies QEMU and the built-in guest."""

from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from partitioner.images import cache, debian, guest_image, initramfs
from partitioner.images.tools import run_tool
from partitioner.model.progress import Progress

Flavour = Literal["debian-13", "debian-12"]

SUITES = {"debian-13": guest_image.RECIPE.suite, "debian-12": "bookworm"}
_KERNELS = {"rt": guest_image.KERNEL_PACKAGE, "generic": "linux-image-amd64"}
_SYSTEM = ("systemd", "systemd-sysv", "udev", "dbus", "kmod", "procps", "pciutils", "irqbalance")
# The packages of Debian's standard system, and those that the kernel and libvirt recommend, that confine a VM or
# configure CPUs, clocks or network ports.
_STANDARD = ("apparmor", "systemd-timesyncd", "systemd-container", "cron", "ifupdown", "nftables", "dnsmasq-base")
_STANDARD_BY_FLAVOUR = {"debian-13": ("dhcpcd-base", "linux-sysctl-defaults"), "debian-12": ("isc-dhcp-client",)}
_VIRTUALISATION = ("libvirt-daemon-system", "libvirt-clients", "qemu-system-x86", "qemu-utils")
_WINDOWS = ("ovmf", "swtpm", "swtpm-tools")
_HOST = (*guest_image.PROGRAM_PACKAGES, *_SYSTEM, *_VIRTUALISATION, *_WINDOWS, "python3", "tcpdump", "rt-tests")
# Programs that run outside the host or in its guests. mke2fs reads a tar file through libarchive.
_TOOLS = ("e2fsprogs", "libarchive13t64", "qemu-guest-agent", guest_image.PACKER_PACKAGE)
_UNPACKED = ("./usr", "./boot", f"./{debian.DPKG_STATUS}")
_CUSTOM_KERNEL = "/tmp/kernel.deb"


class Software(Struct, frozen=True):
    flavour: Flavour = "debian-13"
    kernel: Literal["rt", "generic"] | Path = "rt"
    """A Debian kernel flavour, or the path of a kernel package."""
    packages: tuple[str, ...] = ()


DEFAULT_SOFTWARE = Software()


class Image(Struct, frozen=True):
    directory: Path

    @property
    def key(self) -> str:
        return self.directory.name

    @property
    def root(self) -> debian.Root:
        return debian.Root(self.directory / "root")

    @property
    def tools(self) -> debian.Root:
        """The default image's root, for every flavour: older QEMU versions cannot emulate nested virtualisation."""
        return locate_image().root

    @property
    def disk(self) -> Path:
        return self.directory / "disk.img"


def locate_image(software: Software = DEFAULT_SOFTWARE) -> Image:
    """Return the cache entry for `software`, which may not have been built yet."""
    kernel_digest = cache.hash_files([software.kernel]) if isinstance(software.kernel, Path) else None
    base = cache.locate_entry("host", [_make_recipe(software), kernel_digest, _UNPACKED])
    return Image(
        cache.locate_entry("layer", [base.name, sorted(set(software.packages))]) if software.packages else base
    )


def obtain_image(progress: Progress, software: Software = DEFAULT_SOFTWARE) -> Image:
    """Return the image of `software`, and build it if it is not cached. `package_layer` adds `packages` to one."""
    assert not software.packages

    def build_entry(directory: Path) -> None:
        draft, archive = Image(directory), directory / "root.tar"
        if isinstance(software.kernel, Path):
            install = f"apt-get install -y --no-install-recommends {_CUSTOM_KERNEL}; rm {_CUSTOM_KERNEL}"
            debian.bootstrap_root(_make_recipe(software), archive, progress, install, {_CUSTOM_KERNEL: software.kernel})
        else:
            debian.bootstrap_root(_make_recipe(software), archive, progress)
        progress("making the lab host's disk")
        debian.unpack_root(archive, draft.root.directory, _UNPACKED).require_one_kernel()
        tools = draft.root if software == DEFAULT_SOFTWARE else draft.tools
        make_disk(tools, archive, draft.disk, "root", "8G")
        archive.unlink()
        compact_disk(tools, draft.disk)

    if software != DEFAULT_SOFTWARE:
        obtain_image(progress)
    return Image(cache.obtain_entry(locate_image(software).directory, build_entry, progress))


def list_boot_modules(root: debian.Root) -> tuple[str, ...]:
    # ext4 loads its checksum module by name, without declaring the dependency. Later kernels do not have it.
    checksum = ["crc32c_generic"] if ("crc32c_generic" in initramfs.find_modules(root)) else []
    return ("virtio_pci", "virtio_blk", *checksum, "ext4")


def make_disk(root: debian.Root, content: Path, disk: Path, label: str, size: str, offset: int = 0) -> None:
    """Write `disk` as a sparse ext4 image of `content`, a directory or a tar file."""
    # The root's mke2fs, because older ones read no tar file; it must ignore this machine's mke2fs.conf.
    mke2fs = root.build_command("usr/sbin/mke2fs", MKE2FS_CONFIG="/nonexistent", LC_ALL="C.UTF-8")
    run_tool(
        f"making the {label} disk",
        [*mke2fs, "-qE", f"offset={offset}", "-t", "ext4", "-L", label, "-d", content, disk, size],
    )


def compact_disk(tools: debian.Root, disk: Path) -> None:
    """Convert the sparse `disk` to qcow2, because CI caches do not preserve holes."""
    sparse = disk.rename(disk.with_suffix(".raw"))
    run_tool(
        "compacting a disk",
        [*tools.build_command("usr/bin/qemu-img"), "convert", "-f", "raw", "-O", "qcow2", sparse, disk],
    )
    sparse.unlink()


def _make_recipe(software: Software) -> debian.Recipe:
    kernel = () if isinstance(software.kernel, Path) else (_KERNELS[software.kernel],)
    tools = _TOOLS if replace(software, packages=()) == DEFAULT_SOFTWARE else ()
    standard = (*_STANDARD, *_STANDARD_BY_FLAVOUR[software.flavour])
    packages = tuple(sorted({*kernel, *_HOST, *standard, *tools}))
    return debian.Recipe(SUITES[software.flavour], packages, installed=True)
