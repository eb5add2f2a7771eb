"""Preconditions that refuse a change before anything is written."""

from collections.abc import Iterable, Iterator

from partitioner.enforce.check import check_setting
from partitioner.model.cpus import Cpus, union_cpus
from partitioner.model.finding import Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.plan import Plan
from partitioner.resources.common.kind import Scope
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import list_running_domains


def check_running_kernel(scope: Scope) -> Iterator[Finding]:
    """Yield the errors of the running kernel that a reboot with the plan's arguments would not fix."""
    for setting in scope.plan.settings:
        if setting.phase == "boot" and setting.required:
            yield from (finding for finding in check_setting(scope, setting).findings if finding.severity == "error")


def check_affected_vms(system: System, current: Plan | None, new_plan: Plan) -> Iterator[Finding]:
    """Yield an error for each running VM whose settings differ between `current` and `new_plan`."""
    if current:
        before, after = (
            {(setting.key, setting.vm): setting.wanted for setting in plan.settings} for plan in (current, new_plan)
        )
        changed = {vm for key, vm in before.keys() | after.keys() if before.get((key, vm)) != after.get((key, vm))}
        yield from check_running_vms(
            system, current, (name for name in current.vms if name in changed), "this plan changes"
        )


def check_running_vms(system: System, plan: Plan, names: Iterable[str], action: str) -> Iterator[Finding]:
    for name in sorted(list_running_domains(system).intersection(names)):
        code: FindingCode = "rt-vm-running" if plan.vms[name].role == "realtime" else "vm-running"
        yield make_error(
            code, f"{name} is running, and {action} its resources", f"when it is safe to stop: rtpart down {name}"
        )


def list_busy_cpus(system: System, plan: Plan) -> Cpus:
    """Return the CPUs of running real-time VMs, which no read may interrupt."""
    return plan.isolated & union_cpus(plan.vms[name].cpus for name in list_running_domains(system) & plan.vms.keys())
