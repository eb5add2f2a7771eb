"""Checking whether the lab can run on this machine, and cleaning its cache."""

import os
import shutil

from msgspec import Struct
from msgspec.structs import replace

from partitioner.images import cache, debian, guest_image
from partitioner.lab.image import root as image_root
from partitioner.lab.vm import accelerator
from partitioner.machine.probe import probe_machine
from partitioner.model.finding import CannotRun, Failure, Finding, Refused, has_errors, make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import GIB, format_size
from partitioner.system.host import System

_BUILD_SPACE_BYTES = 4 * GIB
_KVM_REMEDIES = frozendict(
    {
        "absent": "use a runner with virtualisation, and load kvm_intel or kvm_amd; containers need --device /dev/kvm",
        "denied": "sudo usermod -aG kvm $USER, and log in again; on a hosted runner: sudo chmod 666 /dev/kvm",
        "unusable": "enable nested virtualisation for this machine, and load kvm_intel or kvm_amd with nested=1",
    }
)
_KVM_CODES: frozendict[str, FindingCode] = frozendict(absent="kvm-absent", denied="kvm-denied", unusable="kvm-unusable")


class Diagnosis(Struct, frozen=True):
    ok: bool
    kvm: str
    """`absent`, `denied`, `unusable` or `usable`. Even `usable` needs one trial boot after each host boot."""
    cache: str
    image: str
    image_built: bool
    findings: tuple[Finding, ...]


def diagnose_lab(system: System, requested: accelerator.AcceleratorRequest = "auto") -> Diagnosis:
    """Check the lab's requirements without building or booting anything."""
    located = image_root.locate_image()
    is_built = located.directory.is_dir()
    findings = debian.check_tools()
    if not is_built and os.geteuid() != 0 and not (shutil.which("newuidmap") or shutil.which("sudo")):
        findings.append(make_error("tool-missing", "newuidmap is not installed", "as root: apt-get install uidmap"))
    try:
        guest_image.find_agent()
    except Failure as failure:
        findings += failure.findings
    free = shutil.disk_usage(next(directory for directory in located.directory.parents if directory.exists())).free
    if not is_built and free < _BUILD_SPACE_BYTES:
        required = format_size(_BUILD_SPACE_BYTES)
        message = f"{cache.get_cache_directory()} has {format_size(free)} free, and a build needs {required}"
        findings.append(make_warning("little-space", message, "free some space, or set XDG_CACHE_HOME"))
    state, kvm_error = _check_kvm(system)
    if kvm_error:
        findings.append(kvm_error if requested == "kvm" else replace(kvm_error, severity="note"))
    return Diagnosis(
        not has_errors(findings), state, str(cache.get_cache_directory()), located.key, is_built, tuple(findings)
    )


def require_accelerator(system: System, requested: accelerator.AcceleratorRequest) -> None:
    """Raise CannotRun if KVM is `requested` and is known to be unusable without a trial boot."""
    if requested == "kvm" and (kvm_error := _check_kvm(system)[1]):
        raise CannotRun(kvm_error)


def _check_kvm(system: System) -> tuple[str, Finding | None]:
    reason = accelerator.find_kvm_error(system) or accelerator.read_trial_error(system, image_root.locate_image())
    if not reason:
        return "usable", None
    state = {"absent": "absent", "unknown": "absent", "denied": "denied"}.get(
        probe_machine(system).kvm.state, "unusable"
    )
    return state, make_error(_KVM_CODES[state], reason, _KVM_REMEDIES[state])


def clean_cache(images: bool) -> list[str]:
    """Remove the files of killed jobs, and with `images` the entire cache. Returns the removed directories."""
    removed, in_use = cache.remove_stale_scratch()
    if images:
        if in_use:
            raise Refused(
                make_error("lab-in-use", f"a running job uses {in_use[0]}", "run this again when it has ended")
            )
        removed += cache.clear_cache()
    return [str(directory) for directory in removed]
