"""The running kernel's command line, checked against the kernel parameter table."""

from typing import override

from partitioner.enforce.boot.cmdline import find_entry_violations, find_running_violations, make_running_finding
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings

_EXPECTED = "no conflicting argument"


class KernelCmdline(Kind[list[str]]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: list[str]) -> CheckResult:
        violations = find_running_violations(scope.system, scope.plan)
        conflicts = " ".join(violation.argument.text for violation in violations if violation.is_fatal)
        if conflicts:
            next_boot = find_entry_violations(scope.system, scope.plan)
            if next_boot is not None and not any(violation.is_fatal for violation in next_boot):
                return CheckResult("reboot-pending", conflicts, expected=f"the removal of {conflicts}")
        findings = (make_running_finding(scope.plan, violation) for violation in violations)
        return evaluate_findings(conflicts or _EXPECTED, findings, _EXPECTED)
