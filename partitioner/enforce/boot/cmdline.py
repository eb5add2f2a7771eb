"""The kernel parameter table, applied to the running kernel and to the entry that the next boot uses."""

from partitioner.enforce.boot.base import UnsupportedLoader, expand_arguments
from partitioner.enforce.boot.entries import get_running_kernel
from partitioner.enforce.boot.entry_copy import merge_arguments, select_host_entry
from partitioner.machine.kernel import read_running_arguments
from partitioner.model.cmdline import is_equivalent, parse_argument, parse_cmdline
from partitioner.model.finding import Finding
from partitioner.model.plan import Plan
from partitioner.planning.cmdline_requirements import get_requirements
from partitioner.resources.common.values import find_scalar_settings
from partitioner.resources.kernel.plan.cmdline_rules import Violation, find_violations, make_finding
from partitioner.resources.kernel.settings import KERNEL_CMDLINE
from partitioner.system.host import System


def find_running_violations(system: System, plan: Plan) -> list[Violation]:
    violations = find_violations(read_running_arguments(system), get_requirements(plan.settings, plan.vms))
    return [violation for violation in violations if violation.rule.impact != "uncertain"]


def find_entry_violations(system: System, plan: Plan) -> list[Violation] | None:
    """Evaluate the host's entry merged with the plan's arguments. Return None if the loader is unsupported."""
    try:
        _, host_entry, loader = select_host_entry(system, plan, get_running_kernel(system))
    except UnsupportedLoader, PermissionError:  # `plan` runs as any user, and grub.cfg may be readable only by root
        return None
    requirements, running = get_requirements(plan.settings, plan.vms), read_running_arguments(system)
    lines = expand_arguments(merge_arguments(host_entry, plan.kernel_args, loader.quote_argument))
    violations = (violation for line in lines for violation in find_violations(parse_cmdline(line), requirements))
    return [
        violation
        for violation in dict.fromkeys(violations)
        if violation.rule.impact != "uncertain" or violation.argument not in running
    ]


def make_running_finding(plan: Plan, violation: Violation) -> Finding:
    remedy = "remove it from the kernel command line, and reboot"
    if _is_planned(plan, violation):
        remedy = "remove it from the spec, apply that, and reboot"
    return make_finding(violation, "the running kernel's command line", remedy)


def make_entry_finding(plan: Plan, violation: Violation) -> Finding:
    if _is_planned(plan, violation):
        return make_finding(violation, "the plan's boot entry", "remove it from the spec, and apply that")
    remedy = "remove it there: edit /etc/default/grub and run update-grub, or edit the systemd-boot entry"
    return make_finding(violation, "the host's boot entry", remedy)


def check_host_arguments(system: System, plan: Plan) -> list[Finding]:
    """Return the findings about the arguments that the next boot has in addition to those of `plan`."""
    entry_violations = find_entry_violations(system, plan)
    if entry_violations is None:
        violations = find_running_violations(system, plan)
        return [make_running_finding(plan, violation) for violation in violations if not _is_planned(plan, violation)]
    return [make_entry_finding(plan, violation) for violation in entry_violations if not _is_planned(plan, violation)]


def check_next_boot(system: System, plan: Plan) -> list[Finding]:
    """Return the findings for an audit that the plan's `KERNEL_CMDLINE` setting does not report."""
    running = find_running_violations(system, plan)
    upcoming = (violation for violation in find_entry_violations(system, plan) or () if violation not in running)
    findings = [make_entry_finding(plan, violation) for violation in upcoming]
    if not any(find_scalar_settings(plan.settings, KERNEL_CMDLINE)):
        findings += (make_running_finding(plan, violation) for violation in running)
    return findings


def _is_planned(plan: Plan, violation: Violation) -> bool:
    return any(is_equivalent(violation.argument, parse_argument(argument)) for argument in plan.kernel_args)
