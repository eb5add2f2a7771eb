"""Assembling a lab host from its disks, and booting it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from partitioner.images import cache
from partitioner.lab.image import boot_disk, rtpart_disk, user_files
from partitioner.lab.image.root import Image
from partitioner.lab.vm import qemu, snapshot
from partitioner.lab.vm.host import Host
from partitioner.lab.vm.peer import start_peer
from partitioner.model.finding import CannotRun, make_error
from partitioner.model.progress import Progress

_INITRD, _CODE, _FILES = "initrd.img", "code.img", "files.tar"


class BootConfig(Struct, frozen=True):
    """The inputs of a host's first boot."""

    image: Image
    accelerator: qemu.Accelerator
    machine_config: qemu.MachineConfig
    kernel_args: tuple[str, ...] = ()
    early_files: Mapping[str, bytes] = {}
    """Contents by path, which are added to the root file system before the boot."""
    disks: Mapping[str, Path] = {}
    """Additional disks, by serial number."""


class _SharedResources(Struct, frozen=True):
    """The read-only disks and the cable that a host starts with."""

    runtime: Path
    boot: boot_disk.BootDisk | None
    cable: int | None


@contextmanager
def start_host(
    config: BootConfig,
    results: Path,
    progress: Progress,
    files: Mapping[str, Path] = frozendict(),
    resume: bool = False,
) -> Iterator[Host]:
    """Yield a running host on fresh disks, with `files` installed. On exit, only its logs remain, in `results`."""
    image, machine_config = config.image, config.machine_config
    results.mkdir(parents=True, exist_ok=True)
    runtime = rtpart_disk.obtain_runtime_disk(image, progress)
    arguments = qemu.make_kernel_args(config.accelerator, config.kernel_args)
    boot = (
        boot_disk.obtain_boot_disk(image, machine_config.loader, arguments, progress) if machine_config.loader else None
    )
    with cache.open_scratch_directory() as work, ExitStack() as stack:
        peer, cable = None, None
        if machine_config.peer:
            peer, cable = stack.enter_context(start_peer(config.accelerator, results, progress))
        shared = _SharedResources(runtime, boot, cable)
        if resume:
            snapshot.restore_snapshot(
                _make_snapshot_recipe(config, shared),
                lambda directory: _boot_and_save(config, shared, directory, results, progress),
                work,
                progress,
            )
        else:
            _make_disks(config, shared, work, progress)
        user_files.pack_files(files, work / _FILES)
        host = Host(_make_hardware(config, shared, work), results, progress, peer)
        with host.powered(config.kernel_args, work / snapshot.STATE if resume else None):
            # A resumed host's clock continues from the time of the snapshot.
            steps = ([f"date -s @{time.time():.3f}"] if resume else []) + ([user_files.UNPACK_COMMAND] if files else [])
            host.check_command(" && ".join(steps), user_files.UNPACK_TIMEOUT_S)
            yield host


def _boot_and_save(
    config: BootConfig, shared: _SharedResources, directory: Path, results: Path, progress: Progress
) -> None:
    _make_disks(config, shared, directory, progress)
    user_files.pack_files({}, directory / _FILES)
    host = Host(_make_hardware(config, shared, directory), results, progress)
    with host.powered(config.kernel_args):
        progress("taking a snapshot of the booted host (once; later runs resume from it)")
        host.check_command(rtpart_disk.WARM_UP)
        try:
            host.save(directory / snapshot.STATE)
        except OSError as exception:
            remedy = f"check the free space in {cache.get_cache_directory()}"
            raise CannotRun(
                make_error("lab-boot-failed", f"cannot save the booted host: {exception}", remedy)
            ) from None
    (directory / _FILES).unlink()


def _make_snapshot_recipe(config: BootConfig, shared: _SharedResources) -> object:
    image = config.image
    arguments = qemu.make_kernel_args(config.accelerator, config.kernel_args)
    host = [config.accelerator, config.machine_config, arguments, config.early_files, list(config.disks)]
    disks = [snapshot.identify_disk(path) for path in (image.disk, shared.runtime, *config.disks.values())]
    return [host, disks, image.tools.directory.parent.name, rtpart_disk.compute_fingerprint()]


def _get_base_disks(config: BootConfig, shared: _SharedResources) -> dict[str, Path]:
    """Return the base disks by overlay name. The code disk's path is relative, so that a snapshot can be moved."""
    bases = {"root": config.image.disk, "code": Path(_CODE), "runtime": shared.runtime}
    bases |= {f"disk-{serial}": path.absolute() for serial, path in config.disks.items()}
    return bases | ({"boot": shared.boot.path} if shared.boot else {})


def _make_disks(config: BootConfig, shared: _SharedResources, directory: Path, progress: Progress) -> None:
    image = config.image
    rtpart_disk.make_initrd(image.root, directory / _INITRD)
    files = {**config.early_files, **(shared.boot.files if shared.boot else {})}
    rtpart_disk.make_code_disk(image, directory / _CODE, files, progress)
    for name, base in _get_base_disks(config, shared).items():
        qemu.make_overlay(image.tools, base, directory / f"{name}.qcow2")


def _make_hardware(config: BootConfig, shared: _SharedResources, directory: Path) -> qemu.Hardware:
    def make_overlay_disk(name: str, serial: str | None = None) -> qemu.Disk:
        return qemu.Disk(directory / f"{name}.qcow2", "qcow2", serial=serial)

    disks = (
        make_overlay_disk("root"),
        make_overlay_disk("code"),
        make_overlay_disk("runtime"),
        qemu.Disk(directory / _FILES, writable=False, serial=user_files.SERIAL),
        *(make_overlay_disk(f"disk-{serial}", serial) for serial in config.disks),
    )
    return qemu.Hardware(
        tools=config.image.tools,
        accelerator=config.accelerator,
        machine_config=config.machine_config,
        kernel=config.image.root.kernel,
        initrd=directory / _INITRD,
        disks=disks,
        cable=shared.cable,
        boot_disk=make_overlay_disk("boot") if shared.boot else None,
        firmware=shared.boot.firmware if shared.boot else None,
    )
