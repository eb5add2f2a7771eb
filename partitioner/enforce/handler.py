"""The serialisation boundary between the JSON of plans and journals, and the typed methods of a `Kind`."""

from collections.abc import Iterable
from typing import Any

import msgspec

from partitioner.machine.facts import Machine
from partitioner.model.finding import Finding
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, Snapshot
from partitioner.resources.common.values import decode_stored_value
from partitioner.system.host import System


class KindHandler:
    """Calls `kind` with decoded values. A stored value that does not fit its type raises `state-unreadable`."""

    def __init__(self, kind: Kind[Any, Any]) -> None:
        self._kind = kind
        self.writes = kind.writes
        self.survives_reboot = kind.survives_reboot
        self.batched = kind.batched
        self.interrupts = kind.interrupts

    def check_state(self, scope: Scope, setting: Setting) -> CheckResult:
        return self._kind.check_state(scope, setting, self._decode_value(setting))

    def check_preconditions(self, system: System, setting: Setting) -> Iterable[Finding]:
        return self._kind.check_preconditions(system, setting, self._decode_value(setting))

    def take_snapshot(self, system: System, setting: Setting) -> Snapshot:
        snapshot: Snapshot = msgspec.to_builtins(self._kind.take_snapshot(system, setting, self._decode_value(setting)))
        return snapshot

    def write_value(self, system: System, setting: Setting) -> None:
        self._kind.write_value(system, setting, self._decode_value(setting))

    def restore_snapshot(self, system: System, setting: Setting, snapshot: Snapshot) -> None:
        self._kind.restore_snapshot(system, setting, *self._decode_entry(setting, snapshot))

    def get_original_files(self, setting: Setting, snapshot: Snapshot) -> dict[str, str | None]:
        return self._kind.get_original_files(setting, *self._decode_entry(setting, snapshot))

    def restore_hidden_facts(self, setting: Setting, snapshot: Snapshot, machine: Machine) -> Machine:
        return self._kind.restore_hidden_facts(setting, *self._decode_entry(setting, snapshot), machine)

    def _decode_value(self, setting: Setting) -> Any:
        return decode_stored_value(setting.wanted, self._kind.value_type, f"the planned value of {setting.key}")

    def _decode_entry(self, setting: Setting, snapshot: Snapshot) -> tuple[Any, Any]:
        subject = f"the journal's snapshot of {setting.key}"
        return self._decode_value(setting), decode_stored_value(snapshot, self._kind.snapshot_type, subject)
