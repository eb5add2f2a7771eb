"""A scenario's additional Debian packages, installed into a qcow2 overlay of a lab host's disk."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from partitioner.images import cache, debian, initramfs
from partitioner.images.package_files import PACKAGE
from partitioner.images.tools import get_last_lines, run_tool, wait_for_exit
from partitioner.lab.image.root import SUITES, Image, Software, list_boot_modules, locate_image, make_disk, obtain_image
from partitioner.lab.vm import qemu
from partitioner.model.finding import CannotRun, make_error
from partitioner.model.progress import Progress
from partitioner.model.units import GIB, MIB

_INSTALL_TIMEOUT_S = 3600
_SUCCESS_LINE = "rtpart: packages installed"


def obtain_image_with_packages(progress: Progress, software: Software) -> Image:
    """Return the image without `software.packages`, overlaid with only those packages and their dependencies."""
    base = obtain_image(progress, replace(software, packages=()))
    if not software.packages:
        return base

    def build_layer(directory: Path) -> None:
        layer, recipe = Image(directory), debian.Recipe(SUITES[software.flavour], software.packages, installed=False)
        with cache.open_scratch_directory() as work:
            size = debian.download_missing(recipe, base.root, work / "packages", progress)
            make_disk(base.tools, work / "packages", work / "packages.img", "packages", f"{size // MIB * 2 + 16}M")
            qemu.make_overlay(base.tools, base.disk, layer.disk)
            progress(f"installing {', '.join(software.packages)} for the lab host (once; it is then cached)")
            disks = (layer.disk, work / "packages.img")
            _install_packages(base.tools, base.root, list_boot_modules(base.root), disks, work)
        # Relative references keep the entry valid when a CI cache is restored at another path.
        relative_base = Image(Path("..", base.key))
        layer.root.directory.symlink_to(relative_base.root.directory)
        rebase = ["rebase", "-u", "-F", "qcow2", "-b", str(relative_base.disk), str(layer.disk)]
        run_tool("linking the packages' disk", [*base.tools.build_command("usr/bin/qemu-img"), *rebase])

    return Image(cache.obtain_entry(locate_image(software).directory, build_layer, progress))


def _install_packages(
    tools: debian.Root, root: debian.Root, modules: Sequence[str], disks: tuple[Path, Path], work: Path
) -> None:
    """Boot the kernel of `root` to install packages. `disks` are the overlay to install into and the packages' disk."""
    initrd, console = work / "initrd.img", work / "console.log"
    initramfs.build_initramfs(
        root, initrd, initramfs.Contents({"init": PACKAGE / "lab/inside/install-init"}, tuple(modules))
    )
    drives = (qemu.Disk(disks[0], "qcow2"), qemu.Disk(disks[1], writable=False))
    hardware = qemu.Hardware(
        tools, "emulation", qemu.MachineConfig(cpus=1, memory_bytes=GIB), root.kernel, initrd, drives
    )
    running = qemu.start_qemu(hardware, (), console, console, resuming=False)
    try:
        wait_for_exit(running.process, _INSTALL_TIMEOUT_S)
    finally:
        running.process.kill()
        running.process.wait()
        for connection in (running.control, running.terminal, running.monitor):
            connection.close()
    if _SUCCESS_LINE not in (output := console.read_text(errors="replace")):
        message = (
            f"installing `packages` in the lab host failed:\n{get_last_lines(output.partition('Kernel panic')[0])}"
        )
        raise CannotRun(make_error("build-failed", message, "remove the package that fails from `packages`"))
