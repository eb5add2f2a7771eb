"""The pulse-per-second output of Intel's Timed I/O."""

from typing import override

from msgspec import Struct, field

from partitioner.model.failures import SettingError
from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System
from partitioner.system.paths import RUN

_GENERATORS = "/sys/class/pps-gen"
_ENABLE_SEQUENCE_PATH = f"{RUN}/pps-enabled"


class PpsSnapshot(Struct, frozen=True):
    is_enabled: bool = field(name="on")


class PpsKind(Kind[str, PpsSnapshot]):
    """The `enable` attribute is write-only, so the check searches the kernel log for the driver disabling itself."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        enable_sequence = scope.system.read_int(_ENABLE_SEQUENCE_PATH)
        if enable_sequence is None:
            return evaluate_findings(
                "off", [make_error("pps-stopped", "the pulse output is not enabled", scope.fix_command)]
            )
        if any(
            sequence > enable_sequence and "Disabling Timed I/O" in text
            for sequence, text in _read_numbered_log(scope.system)
        ):
            message = "the pulse output was disabled by its driver after a missed pulse or a clock step"
            return evaluate_findings("off", [make_error("pps-stopped", message, scope.fix_command)])
        return CheckResult("ok", "on")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> PpsSnapshot:
        return PpsSnapshot(system.exists(_ENABLE_SEQUENCE_PATH))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        self.restore_snapshot(system, setting, expected, PpsSnapshot(is_enabled=True))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: PpsSnapshot) -> None:
        system.remove_file(_ENABLE_SEQUENCE_PATH)
        enable_paths = [
            f"{_GENERATORS}/pps-gen{index}/enable" for index in system.list_numbered(_GENERATORS, "pps-gen")
        ]
        if snapshot.is_enabled and not enable_paths:
            raise SettingError(f"{_GENERATORS} has no PPS generator; load pps_gen_tio")
        enable_sequence = max((sequence for sequence, _ in _read_numbered_log(system)), default=0)
        for path in enable_paths:
            for state in ("0", "1") if snapshot.is_enabled else ("0",):
                system.write_attribute(path, state)
        if snapshot.is_enabled:
            system.save_file(_ENABLE_SEQUENCE_PATH, str(enable_sequence).encode())


def _read_numbered_log(system: System) -> list[tuple[int, str]]:
    """Return each kernel log record with its sequence number."""
    return [(int(record.split(",", 2)[1]), record) for record in system.read_kernel_log()]
