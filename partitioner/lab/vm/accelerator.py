"""Selecting KVM or emulation. /dev/kvm may exist and not work, so KVM is used only after a nested guest has run."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from partitioner.images import cache
from partitioner.lab.image.root import Image
from partitioner.lab.vm.boot import BootConfig, start_host
from partitioner.lab.vm.qemu import Accelerator, MachineConfig
from partitioner.machine.probe import probe_machine
from partitioner.model.finding import CannotRun, Failure, make_error
from partitioner.model.progress import Progress
from partitioner.system import paths
from partitioner.system.host import System

AcceleratorRequest = Literal["auto", "kvm", "emulation"]

# The built-in guest boots up to its init program, which powers it off.
_NESTED_GUEST = f"""
qemu-system-x86_64 -nodefaults -display none -no-reboot -machine q35 -accel kvm -cpu host -smp 2 -m 256 -serial stdio \
    -kernel {paths.GUEST_KERNEL} -initrd {paths.GUEST_INITRD} \
    -append 'console=ttyS0 quiet panic=-1 rdinit=/usr/bin/poweroff -- -f' | grep -a 'reboot: Power down'
"""


class Choice(Struct, frozen=True):
    accelerator: Accelerator
    reason: str


def find_kvm_error(system: System) -> str | None:
    """Return the reason why KVM cannot be used, if that is known without a trial boot."""
    kvm = probe_machine(system).kvm
    if kvm.state != "usable":
        return f"KVM is {kvm.state}: {kvm.reason}"
    for module in ("kvm_intel", "kvm_amd"):
        if system.read_text(f"/sys/module/{module}/parameters/nested") in ("0", "N"):
            return f"KVM cannot nest: load {module} with nested=1"
    return None


def read_trial_error(system: System, image: Image) -> str | None:
    """Return the reason why the trial boot failed, if one has failed since this machine booted."""
    verdict = _locate_trial_entry(system, image) / "problem"
    return (verdict.exists() and verdict.read_text()) or None


def _locate_trial_entry(system: System, image: Image) -> Path:
    return cache.locate_entry("kvm-trial", [image.key, system.read_boot_id()])


def select_accelerator(
    requested: AcceleratorRequest, system: System, image: Image, results: Path, progress: Progress
) -> Choice:
    if requested == "emulation":
        return Choice("emulation", "as requested")

    def build_entry(directory: Path) -> None:
        progress("trying whether KVM can run a nested guest")
        (directory / "problem").write_text(run_trial("kvm", image, results / "kvm-trial", progress) or "")

    reason = find_kvm_error(system)
    if not reason:
        cache.obtain_entry(_locate_trial_entry(system, image), build_entry, progress)
        reason = read_trial_error(system, image)
    if not reason:
        return Choice("kvm", "a nested guest ran on it")
    if requested == "kvm":
        raise CannotRun(make_error("kvm-unusable", reason, "run `rtpart lab doctor`, or use `--accelerator emulation`"))
    return Choice("emulation", reason)


def run_trial(accelerator: Accelerator, image: Image, results: Path, progress: Progress) -> str | None:
    """Return the reason why a lab host on `accelerator` cannot run a guest, or None if it can."""
    try:
        with start_host(BootConfig(image, accelerator, MachineConfig(cpus=2)), results, progress) as host:
            host.check_command(_NESTED_GUEST, 90)
    except Failure as failure:
        # A failed download is unrelated to KVM, and must not be cached as a failed trial.
        if not failure.findings[0].code.startswith("lab-"):
            raise
        return f"KVM opens, but no nested guest ran on it (see {results.absolute()})"
    return None
