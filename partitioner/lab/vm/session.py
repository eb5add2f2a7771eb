"""The lab's entry point: booting a host for a spec."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from partitioner.images import cache, guest_image, python_runtime
from partitioner.lab.image import debian_disk, rtpart_disk
from partitioner.lab.image import root as image_root
from partitioner.lab.vm import accelerator, package_layer, probe
from partitioner.lab.vm.boot import BootConfig, start_host
from partitioner.lab.vm.host import Host
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.machine.load import load_machine
from partitioner.model.codec import compute_digest
from partitioner.model.progress import Progress
from partitioner.planning.planner import make_plan
from partitioner.resources.ptp.plan.host import TIME_DAEMONS
from partitioner.spec.load import load_spec
from partitioner.system.host import System

DEFAULT_MACHINE_CONFIG = MachineConfig()
PLAIN_VARIABLE = "RTPART_LAB_PLAIN_BOOT"


@contextmanager
def boot_host(
    spec: Path | None,
    results: Path,
    machine_config: MachineConfig = DEFAULT_MACHINE_CONFIG,
    *,
    software: image_root.Software = image_root.DEFAULT_SOFTWARE,
    files: Mapping[str, Path] = frozendict(),
    disks: Mapping[str, Path] = frozendict(),
    planned: bool = True,
    kernel_args: Sequence[str] = (),
    with_debian_disk: bool = False,
    requested_accelerator: accelerator.AcceleratorRequest = "auto",
    progress: Progress = lambda _: None,
) -> Iterator[Host]:
    """Yield a fresh host with `spec` copied to it and nothing applied. Its logs are written to `results`.

    It boots with the kernel arguments of the spec's plan, unless `planned` is false, followed by `kernel_args`. `files`
    are copied to their destinations in it. Each of `disks` appears as /dev/disk/by-id/virtio-NAME, and is written
    through an overlay.
    """
    # Invalid input is refused before the image build, which lasts minutes.
    loaded_spec = load_spec(spec) if spec and planned else None
    guest_image.find_agent()
    cache.remove_stale_scratch()
    image = package_layer.obtain_image_with_packages(progress, software)
    choice = accelerator.select_accelerator(requested_accelerator, System(), image, results, progress)
    progress(f"the lab runs under {choice.accelerator} ({choice.reason}); its timing is not representative")
    is_plain_boot = bool(os.environ.get(PLAIN_VARIABLE))
    early_files = {}
    if loaded_spec:
        probe_result = probe.obtain_probe_result(
            image, choice.accelerator, _make_probe_config(machine_config), results, progress
        )
        machine = load_machine(probe_result.machine)
        # The lab host runs an NTP daemon. A spec with `ptp` is refused on that host, where a step can disable it.
        machine = replace(machine, managers=machine.managers.difference(TIME_DAEMONS))
        kernel_args = (*make_plan(loaded_spec, machine).kernel_args, *kernel_args)
        early_files = {} if is_plain_boot else probe_result.read_cache_files()
    if spec:
        files = {get_spec_path(spec): spec, **files}
    if with_debian_disk:
        disks = {debian_disk.SERIAL: debian_disk.obtain_debian_disk(image, progress), **disks}
    config = BootConfig(image, choice.accelerator, machine_config, tuple(kernel_args), early_files, disks)
    # KVM boots in seconds, and refuses to save a CPU with an invariant TSC.
    resume = choice.accelerator == "emulation" and not is_plain_boot
    with start_host(config, results, progress, files, resume) as host:
        yield host


def compute_image_key(software: image_root.Software = image_root.DEFAULT_SOFTWARE) -> str:
    """Return a key that changes whenever a run with `software` would need a new cache entry. It builds nothing."""
    return compute_digest(
        [
            image_root.locate_image().key,
            image_root.locate_image(software).key,
            python_runtime.compute_key(),
            rtpart_disk.compute_fingerprint(),
        ]
    )


def _make_probe_config(machine_config: MachineConfig) -> MachineConfig:
    """Remove the peer and the loader, which do not change what the host detects."""
    return replace(machine_config, nics=machine_config.nics or machine_config.peer, peer=False, loader=None)


def get_spec_path(spec: Path) -> str:
    """Return the path of the lab host's copy of `spec`."""
    return "/root/spec.json" if spec.suffix.lower() == ".json" else "/root/spec.toml"


def read_planned_args(host: Host, path: str) -> list[str]:
    """Return the kernel arguments that the running `host` plans for the spec at `path`."""
    arguments: list[str] = msgspec.json.decode(host.check_command(f"rtpart plan {shlex.quote(path)} --json"))[
        "kernel_args"
    ]
    return arguments
