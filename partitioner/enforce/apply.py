"""Applying a spec, and reconciling the host with the stored plan."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from partitioner.enforce.check import (
    find_booted_generation,
    has_crashed,
    list_pending_boot_settings,
    make_crash_error,
    make_reboot_error,
    make_scope,
)
from partitioner.enforce.journal import (
    Generation,
    Journal,
    lock_host,
    read_current_plan,
    read_generation,
    read_journal,
    read_latest_plan,
    store_generation,
)
from partitioner.enforce.registry import get_kind
from partitioner.enforce.transaction import Changes, enforce_generation, recover_journal, stage_generation
from partitioner.machine.facts import Machine
from partitioner.model.failures import collect_failure, raise_with_findings
from partitioner.model.finding import CannotRun, CheckFailed, Finding, RebootPending, Refused, make_error, make_warning
from partitioner.model.plan import Plan
from partitioner.model.setting import Resource, Setting
from partitioner.resources.common.values import (
    find_scalar_settings,
)
from partitioner.resources.kernel.kinds import find_booted_argument, read_entry_generation
from partitioner.resources.services.settings import BOOT_ENTRY_KEY, START_UP
from partitioner.system.host import System
from partitioner.system.paths import QUEUED
lazy from partitioner.enforce.baseline import probe_baseline
lazy from partitioner.enforce.boot import entries
lazy from partitioner.enforce.boot.cmdline import check_host_arguments
lazy from partitioner.enforce.boot.entry_copy import check_loader
lazy from partitioner.enforce.guards import check_affected_vms, check_running_kernel, list_busy_cpus
lazy from partitioner.enforce.guest_identity import accept_changes, check_guest_preconditions
lazy from partitioner.planning.planner import make_plan
lazy from partitioner.spec.types import Spec

_VITAL = ("kernel", "cpu", "memory", "cache", "vm")


class Applied(Struct, frozen=True):
    machine: Machine
    generation: Generation
    changes: Changes


def apply_plan(
    system: System, spec: Spec | Plan, source: str, accepted: Collection[str] = (), autostart: bool = True
) -> Applied:
    """Apply the complete plan or nothing. Raises RebootPending after staging a plan that needs a reboot.

    `source` is the spec's path, and `accepted` names the VMs whose identity may change.
    """
    system.require_root("apply a plan")
    with lock_host(system):
        notes = recover_journal(system)
        current = read_current_plan(system)
        machine, new_plan = prepare_plan(system, spec, source, current, accepted)
        notes += check_host_arguments(system, new_plan)
        accept_changes(system, new_plan, accepted)
        generation = store_generation(system, read_journal(system), new_plan, source, autostart)
        if list_pending_boot_settings(system, generation):
            journal = _stage_with_boot_entry(system, generation)
            pending = make_reboot_error(system, journal, generation)
            raise RebootPending(pending, *check_loader(system, new_plan), *notes, *new_plan.findings)
        changes = _enforce_with_boot_entry(system, generation)
        findings = (*notes, *changes.findings, *check_leftover_arguments(system, current, new_plan), *new_plan.findings)
        return Applied(machine, generation, replace(changes, findings=findings))


def prepare_plan(
    system: System, spec: Spec | Plan, source: str, current: Plan | None, accepted: Collection[str] = ()
) -> tuple[Machine, Plan]:
    """Probe the machine, plan `spec`, and raise if any precondition fails. It changes nothing."""
    machine = probe_baseline(system)
    new_plan = spec if isinstance(spec, Plan) else make_plan(spec, machine, read_latest_plan(system))
    if machine.kvm.state != "usable":
        message = f"KVM is {machine.kvm.state}: {machine.kvm.reason}"
        raise CannotRun(make_error("kvm-unavailable", message, "enable VT-x or AMD-V in the firmware, and load kvm"))
    _require_preconditions(system, Generation(number=0, source=source, plan=new_plan), current, accepted)
    return machine, new_plan


def reconcile_partition(system: System, unattended: bool = False) -> tuple[Generation, Changes]:
    """Enforce the booted generation. Only a vital setting's failure raises. Requires the host lock.

    If `unattended`, a staged generation does not prevent that, and a generation that crashed is not replayed.
    """
    # This run handles every event that has been queued so far.
    system.remove_file(QUEUED)
    findings = recover_journal(system)
    journal = read_journal(system)
    generation = find_booted_generation(system, journal)
    try:
        entries.write_entries(system, journal)
    except CheckFailed as failure:
        findings += failure.findings
    staged = journal.staged if journal.staged and journal.staged.generation != generation.number else None
    if staged and staged.boot == system.read_boot_id() and not unattended:
        raise RebootPending(make_reboot_error(system, journal, read_generation(system, staged.generation)))
    if unattended and has_crashed(journal, generation.number):
        raise CheckFailed(make_crash_error(generation))
    is_lenient = generation.plan.failed_audit == "alarm" and generation.number == journal.current
    if list_pending_boot_settings(system, generation):
        findings.insert(0, make_reboot_error(system, journal, generation))
        if not is_lenient:
            raise RebootPending(*findings)
    vital = ("vm",) if generation.plan.failed_audit == "alarm" else _VITAL
    if (errors := list(check_running_kernel(make_scope(system, generation)))) and "kernel" in vital:
        raise CheckFailed(*errors)
    realtime_cpus = list_busy_cpus(system, generation.plan)
    # A rollback of a repair would restore the drift that it has just removed.
    is_repair = (journal.current, journal.boot) == (generation.number, system.read_boot_id())
    vital_failures = []

    def is_tolerated(setting: Setting) -> bool:
        if setting.resource in vital:
            vital_failures.append(setting)
        return is_repair or setting.resource not in vital

    changes = enforce_generation(system, generation, tolerate=is_tolerated, excluded_cpus=realtime_cpus)
    if vital_failures:
        raise CheckFailed(*changes.findings)
    return generation, replace(changes, findings=(*findings, *errors, *changes.findings))


def is_blocking_resource(plan: Plan, resource: Resource) -> bool:
    """Whether a failed setting of `resource` blocks real-time VMs at start-up."""
    return plan.failed_audit == "block" or (plan.failed_audit == "block-vital" and resource in _VITAL)


def check_leftover_arguments(system: System, old_plan: Plan | None, new_plan: Plan | None) -> list[Finding]:
    """Warn about arguments of `old_plan` that `new_plan` does not have and that the kernel still runs with."""
    dropped = (
        argument
        for argument in (old_plan.kernel_args if old_plan else ())
        if not new_plan or argument not in new_plan.kernel_args
    )
    active = " ".join(argument for argument in dropped if find_booted_argument(system, argument) == argument)
    message = f"the kernel still runs with {active}"
    remedy = (
        "reboot" if read_entry_generation(system) else "remove these arguments from the kernel command line, and reboot"
    )
    return [make_warning("cmdline-leftover", message, remedy)] if active else []


def _require_preconditions(
    system: System, generation: Generation, current: Plan | None, accepted: Collection[str]
) -> None:
    new_plan = generation.plan
    errors = list(check_running_kernel(make_scope(system, generation)))
    errors += (finding for finding in check_host_arguments(system, new_plan) if finding.severity == "error")
    for setting in new_plan.settings:
        if setting.enforced:
            errors += get_kind(setting.kind).check_preconditions(system, setting)
    errors += check_guest_preconditions(make_scope(system, generation), accepted)
    # Staging a plan does not affect running VMs.
    if not list_pending_boot_settings(system, generation):
        errors += check_affected_vms(system, current, new_plan)
    if errors:
        raise Refused(*dict.fromkeys(errors))


def _stage_with_boot_entry(system: System, generation: Generation) -> Journal:
    """Write the boot entry last, so that no boot has the arguments without their plan."""
    start_up = (setting for setting, _ in find_scalar_settings(generation.plan.settings, START_UP))
    with (
        _restore_entries_on_failure(system),
        stage_generation(system, generation, start_up, partial(_select_for_next_boot, system, generation)) as journal,
    ):
        entries.write_entries(system, journal)
    return journal


def _enforce_with_boot_entry(system: System, generation: Generation) -> Changes:
    """Write the boot entry in the same transaction; otherwise the next boot would restore the previous plan."""
    written: list[str] = []

    def finalise(journal: Journal) -> Journal:
        journal = _select_for_next_boot(system, generation, replace(journal, staged=None))
        if entries.write_entries(system, journal):
            written.append(BOOT_ENTRY_KEY)
        return journal

    with _restore_entries_on_failure(system):
        changes = enforce_generation(system, generation, finalise=finalise)
    return replace(changes, written=(*changes.written, *written))


def _select_for_next_boot(system: System, generation: Generation, journal: Journal) -> Journal:
    """An explicit apply also clears the record of earlier crashes and of an interrupted undo."""
    return replace(entries.offer_generation(system, journal, generation), crashed=(), undoing=False)


@contextmanager
def _restore_entries_on_failure(system: System) -> Iterator[None]:
    try:
        yield
    except BaseException as exception:
        failures: list[Finding] = []
        with collect_failure(failures, "restore the boot entries"):
            entries.write_entries(system, read_journal(system))
        raise_with_findings(exception, failures, "apply the plan")
