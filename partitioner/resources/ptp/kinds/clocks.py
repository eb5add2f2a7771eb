"""The kernel's TAI offset, and the rule that no clock steps while a real-time VM runs."""

from collections.abc import Iterable
from typing import override

from msgspec import Struct, field

from partitioner.model.failures import SettingError
from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.common.values import decode_value
from partitioner.resources.ptp.plan.host import SLEW_ONLY
from partitioner.resources.ptp.settings import KernelTaiOffset, SlewOnlyUnits
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid

_NO_STEP = "--first_step_threshold=0"


def list_running_vms(system: System, vms: Iterable[str]) -> list[str]:
    return [name for name in vms if read_qemu_pid(system, name)]


class TaiOffsetSnapshot(Struct, frozen=True):
    seconds: int


class SlewOnlySnapshot(Struct, frozen=True):
    is_present: bool = field(name="present")


class TaiOffsetKind(Kind[KernelTaiOffset, TaiOffsetSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: KernelTaiOffset) -> CheckResult:
        label, found = f"{expected.seconds} s", f"{scope.system.open_clocks().read_tai_offset()} s"
        remedy = "rtpart down && rtpart up" if list_running_vms(scope.system, expected.vms) else scope.fix_command
        drift = make_mismatch_error("timescale-mismatch", "the kernel's TAI - UTC", label, found, remedy)
        return evaluate_findings(found, [drift] if found != label else [], label)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: KernelTaiOffset) -> TaiOffsetSnapshot:
        return TaiOffsetSnapshot(system.open_clocks().read_tai_offset())

    @override
    def write_value(self, system: System, setting: Setting, expected: KernelTaiOffset) -> None:
        if system.open_clocks().read_tai_offset() != expected.seconds:
            if vms := list_running_vms(system, expected.vms):
                raise SettingError(
                    f"a TAI offset of {expected.seconds} s would step CLOCK_TAI while {', '.join(vms)} runs"
                )
            system.open_clocks().set_tai_offset(expected.seconds)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: KernelTaiOffset, snapshot: TaiOffsetSnapshot
    ) -> None:
        if system.open_clocks().read_tai_offset() != snapshot.seconds:
            system.open_clocks().set_tai_offset(snapshot.seconds)


class SlewOnlyKind(Kind[SlewOnlyUnits, SlewOnlySnapshot]):
    """Removes linuxptp's initial step, which it makes at its first lock, however late, and after each restart."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: SlewOnlyUnits) -> CheckResult:
        label = "slewing once a real-time VM runs"
        if is_slew_only(scope.system, setting):
            return CheckResult("ok", "slewing", expected=label)
        vms = list_running_vms(scope.system, expected.vms)
        drift = make_error("clock-may-step", f"the clock may still step, and {', '.join(vms)} runs", scope.fix_command)
        return evaluate_findings("may step", [drift] if vms else [], label)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: SlewOnlyUnits) -> SlewOnlySnapshot:
        return SlewOnlySnapshot(system.exists(SLEW_ONLY))

    @override
    def write_value(self, system: System, setting: Setting, expected: SlewOnlyUnits) -> None:
        if list_running_vms(system, expected.vms):
            forbid_steps(system, setting)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: SlewOnlyUnits, snapshot: SlewOnlySnapshot
    ) -> None:
        if not snapshot.is_present and not list_running_vms(system, expected.vms):
            system.remove_file(SLEW_ONLY)


def is_slew_only(system: System, setting: Setting) -> bool:
    return system.exists(SLEW_ONLY) and not _list_stepping_units(system, setting)


def forbid_steps(system: System, setting: Setting) -> None:
    system.save_file(SLEW_ONLY, b"STEP=0\n")
    if units := _list_stepping_units(system, setting):
        system.run_command("systemctl", "restart", *units, timeout=120)


def allow_one_step(system: System, setting: Setting) -> None:
    system.remove_file(SLEW_ONLY)
    system.run_command("systemctl", "restart", *decode_value(setting, SlewOnlyUnits).units, timeout=120)


def _list_stepping_units(system: System, setting: Setting) -> list[str]:
    """Return the units of `setting` that have a process with a non-zero `--first_step_threshold`."""

    def can_step(unit: str) -> bool:
        pids = (system.read_text(f"/sys/fs/cgroup/system.slice/{unit}/cgroup.procs") or "").split()
        arguments = (
            argument for pid in pids for argument in (system.read_text(f"/proc/{pid}/cmdline") or "").split("\0")
        )
        return any(argument.startswith("--first_step_threshold=") and argument != _NO_STEP for argument in arguments)

    return list(filter(can_step, decode_value(setting, SlewOnlyUnits).units))
