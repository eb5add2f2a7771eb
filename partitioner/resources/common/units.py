"""systemd units that must be stopped."""

from typing import override

from msgspec import Struct

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System
from partitioner.system.systemd import is_active


class UnitSnapshot(Struct, frozen=True):
    active: bool


class StoppedUnit(Kind[str, UnitSnapshot]):
    """A service that would overwrite the plan's settings; only irqbalance is planned. The key is `unit:NAME`."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        unit = get_unit_name(setting)
        if not is_active(scope.system, unit):
            return CheckResult("ok", "stopped")
        return evaluate_findings(
            "running", [make_error("irqbalance-conflict", f"{unit} is running; {setting.why}", scope.fix_command)]
        )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> UnitSnapshot:
        return UnitSnapshot(is_active(system, get_unit_name(setting)))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        self.restore_snapshot(system, setting, expected, UnitSnapshot(active=False))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: UnitSnapshot) -> None:
        if is_active(system, get_unit_name(setting)) != snapshot.active:
            system.run_command("systemctl", "start" if snapshot.active else "stop", f"{get_unit_name(setting)}.service")


def get_unit_name(setting: Setting) -> str:
    return setting.key.removeprefix("unit:")
