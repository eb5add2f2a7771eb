"""Whether KVM can run a guest. No VM is created to find out, because that interrupts every CPU."""

import os

from msgspec.structs import replace

from partitioner.machine.facts import Kvm, Processor
from partitioner.system.host import System

_DEVICE = "/dev/kvm"
_PARAMETERS = "/sys/module/kvm/parameters"
_NO_EXTENSION = "the CPU shows neither vmx nor svm"


def read_kvm(system: System, processor: Processor) -> Kvm:
    return replace(
        _read_state(system, processor),
        parameters=frozenset(system.list_directory(_PARAMETERS)) or None,
        pmu={"Y": True, "N": False}.get(system.read_text(f"{_PARAMETERS}/enable_pmu") or ""),
    )


def _read_state(system: System, processor: Processor) -> Kvm:
    extension = next((flag for flag in ("vmx", "svm") if processor.has(flag)), None)
    incapable = processor.flags is not None and not extension
    if not system.exists(_DEVICE):
        if incapable:
            return Kvm("absent", f"{_NO_EXTENSION}: virtualisation is off in the firmware or in the outer hypervisor")
        if system.exists("/dev"):
            return Kvm("absent", f"there is no {_DEVICE}: kvm_intel or kvm_amd is not loaded, or refused this CPU")
        return Kvm("unknown", "the capture has no /dev")
    if incapable:
        return Kvm("unusable", f"{_DEVICE} exists, but {_NO_EXTENSION}")
    if system.is_live:
        try:
            os.close(os.open(system.resolve_path(_DEVICE), os.O_RDWR))
        except PermissionError:
            return Kvm("denied", f"this user may not open {_DEVICE}: use sudo, or join the kvm group")
        except OSError as exception:
            return Kvm("unusable", f"{_DEVICE} does not open: {exception.strerror}")
    if not extension:
        return Kvm("unknown", f"{_DEVICE} exists, but the CPU's flags are unknown")
    return Kvm("usable", f"{_DEVICE} {'opens' if system.is_live else 'exists'} and the CPU has {extension}")
