"""The AppArmor rule that QEMU needs in order to preallocate guest memory on a NUMA node.

libvirt 9.0 pins the preallocating threads to the node, but its profile does not let QEMU read the node's CPUs.
"""

from typing import override

from msgspec import Struct

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System

ABSTRACTION = "/etc/apparmor.d/abstractions/libvirt-qemu"
OVERRIDES = "/etc/apparmor.d/local/abstractions/libvirt-qemu"
_RULE = b"/sys/devices/system/node/*/cpumap r, # added by rtpart\n"


class NumaRuleSnapshot(Struct, frozen=True):
    has_rule: bool
    has_overrides: bool


class NumaRuleKind(Kind[str, NumaRuleSnapshot]):
    """`OVERRIDES` belongs to the administrator, so only one line is added. libvirt reads it at each VM start."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        abstraction = scope.system.read_bytes(ABSTRACTION)
        if abstraction is None or b"/cpumap r" in abstraction or _RULE in _read_overrides(scope.system):
            return CheckResult("ok", expected)
        message = f"{ABSTRACTION} does not let QEMU read a NUMA node's cpumap, so a VM with huge pages cannot start"
        return evaluate_findings("denied", [make_error("drift", message, scope.fix_command)])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> NumaRuleSnapshot:
        return NumaRuleSnapshot(has_rule=_RULE in _read_overrides(system), has_overrides=system.exists(OVERRIDES))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        # At the start, so that a last line without a newline stays as it is.
        system.save_file(OVERRIDES, _RULE + _read_overrides(system).replace(_RULE, b""))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: NumaRuleSnapshot) -> None:
        if snapshot.has_rule or _RULE not in (overrides := _read_overrides(system)):
            return
        if (remaining := overrides.replace(_RULE, b"")) or snapshot.has_overrides:
            system.save_file(OVERRIDES, remaining)
        else:
            system.remove_file(OVERRIDES)


def _read_overrides(system: System) -> bytes:
    return system.read_bytes(OVERRIDES) or b""
