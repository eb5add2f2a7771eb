"""Unattended operation: at boot, after an event, after a kernel installation, and at shutdown."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from partitioner.collector import unit
from partitioner.enforce.apply import is_blocking_resource, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.boot import entries
from partitioner.enforce.check import find_booted_generation
from partitioner.enforce.journal import (
    NOT_APPLIED,
    Generation,
    Journal,
    has_journal,
    lock_host,
    read_journal,
    write_journal,
)
from partitioner.enforce.transaction import recover_journal
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed, Failure, Finding, Refused, has_errors, make_error, make_note
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.model.setting import Audit
from partitioner.operate.clocks import settle_clocks
from partitioner.operate.dependencies import find_missing_dependencies, wait_for_dependencies
from partitioner.operate.lifecycle import start_vms, stop_vms
from partitioner.operate.managed_vms import find_managed_vms
from partitioner.resources.kernel.kinds import read_entry_generation
from partitioner.system.host import System
from partitioner.system.vms import vm_state
from partitioner.system.vms.hypervisor import list_running_domains
from partitioner.system.waiting import wait_until

_AUDIT_INTERVAL_S = 2.0
_FORCE_TIMEOUT_S = 10.0


def start_partition(system: System, timeout_s: float, progress: Progress) -> list[Finding]:
    """Reconcile, audit, start real-time VMs and then the others, and audit again. Each VM starts once per boot."""
    _require_journal(system)
    with lock_host(system):
        findings = recover_journal(system)
        journal = read_journal(system)
    if (journal.current is None and journal.staged is None) or (journal.undoing and not read_entry_generation(system)):
        # The power failed during an undo, or during the first apply.
        return [
            *findings,
            *undo_plan(system).findings,
            make_note("not-applied", "no plan is applied", NOT_APPLIED.remedy),
        ]
    booted = find_booted_generation(system, journal)
    # A VM that does not start is marked as failed, so later audits report it even after the cause is fixed.
    with vm_state.expect_start(system, booted.plan.vms if booted.autostart else ()):
        generation, reconcile_findings = _reconcile_host(system)
        if not generation.autostart:
            message = f"generation {generation.number} was applied by an experiment, so no VM was started"
            return [
                *findings,
                make_error("start-blocked", message, "finish the experiment, or apply your spec"),
            ]
        # These failures may be transient during boot. The final audit reports any that remain.
        findings += (
            replace(finding, severity="warning") if finding.severity == "error" else finding
            for finding in reconcile_findings
        )
        findings += _start_pending_vms(system, generation.plan, timeout_s, progress)
    result = audit_host(system)
    progress(f"audit of generation {result.generation} {'passed' if result.ok else 'FAILED'}")
    if not result.ok and not has_errors(result.findings):
        findings.append(make_error("drift", "the audit fails", "rtpart audit"))
    promotion_notes = _promote_trial_entry(system, generation, result)
    findings += (finding for finding in result.findings if not (promotion_notes and finding.code == "boot-on-trial"))
    return list(dict.fromkeys([*findings, *promotion_notes]))


def handle_event(system: System) -> list[Finding]:
    """Reconcile the partition. No VM is started: a link event must not set a controlled machine in motion."""
    _require_journal(system)
    generation, findings = _reconcile_host(system)
    if entries.is_awaiting_audit(system, read_journal(system)):
        findings += _promote_trial_entry(system, generation, audit_host(system))
    return findings


def handle_kernel_change(system: System) -> list[Finding]:
    _require_journal(system)
    with lock_host(system):
        journal = _update_entries(system, entries.offer_newest_kernel)
    if journal.trial and entries.is_armed(system, journal):
        message = f"the next boot tries generation {journal.trial.generation} on Linux {journal.trial.kernel}"
        return [make_note("boot-on-trial", message, "reboot when it is safe")]
    return []


def stop_vms_at_shutdown(system: System, timeout_s: float, progress: Progress) -> None:
    """Stop all VMs. A best-effort VM that exceeds `timeout_s` is powered off, so that the PLC still shuts down."""
    vms, findings = find_managed_vms(system).vms, list[Finding]()
    for role in ("best-effort", "realtime"):
        if group := [name for name in sorted(list_running_domains(system) & vms.keys()) if vms[name].role == role]:
            try:
                stop_vms(system, group, timeout_s, False, progress)
            except (Failure, OSError) as exception:
                progress(f"{exception}; powering it off")
                try:
                    # The real-time VMs must still be stopped within the unit's TimeoutStopSec.
                    stop_vms(system, group, min(timeout_s, _FORCE_TIMEOUT_S), True, progress)
                except (Failure, OSError) as exception:
                    findings.append(make_error("vm-stop-timeout", str(exception), "see `journalctl -b -1 -u libvirtd`"))
    vm_state.clear_marks(system)
    if findings:
        raise CheckFailed(*findings)


def _require_journal(system: System) -> None:
    if not has_journal(system):
        raise Refused(NOT_APPLIED)
    system.require_root("reconcile the partition")


def _reconcile_host(system: System) -> tuple[Generation, list[Finding]]:
    with lock_host(system):
        generation, changes = reconcile_partition(system, unattended=True)
        plan = generation.plan
        # A VM may have been started directly through libvirt.
        for name in sorted(list_running_domains(system) & plan.vms.keys()):
            vm_state.mark_started(system, name)
            if plan.vms[name].agent:
                unit.start_collector(system, name, plan.host.cpus)
    repaired = (
        [make_note("put-back", f"set {', '.join(changes.written)}", "no action is needed")] if changes.written else []
    )
    return generation, [*repaired, *changes.findings]


def _start_pending_vms(system: System, plan: Plan, timeout_s: float, progress: Progress) -> Iterator[Finding]:
    pending = [name for name in plan.vms if vm_state.is_untouched(system, name)]
    realtime = [name for name in pending if plan.vms[name].role == "realtime"]
    wait_for_dependencies(system, plan, realtime, timeout_s, progress)
    if realtime and (failing := _wait_for_audit(system, plan, timeout_s, progress)):
        message = f"{', '.join(realtime)} was not started, because the audit fails at {', '.join(failing)}"
        yield make_error("start-blocked", message, "see `rtpart audit`; `rtpart up` starts it regardless")
        pending = [name for name in pending if name not in realtime]
    # A best-effort VM's late disk or bridge delays only that VM.
    delayed = [name for name in pending if name not in realtime and find_missing_dependencies(system, plan, [name])]
    if ready := [name for name in pending if name not in delayed]:
        yield from start_vms(system, ready, timeout_s, progress)
    if delayed:
        wait_for_dependencies(system, plan, delayed, timeout_s, progress)
        # The operator may have started or stopped one during the wait.
        if untouched := [name for name in delayed if vm_state.is_untouched(system, name)]:
            yield from start_vms(system, untouched, timeout_s, progress)


def _wait_for_audit(system: System, plan: Plan, timeout_s: float, progress: Progress) -> list[str]:
    """Return the keys of the settings that still block real-time VMs after `timeout_s`.

    Links and clocks need time after boot, so each retry reconciles first.
    """
    if is_blocking_resource(plan, "time"):
        with lock_host(system):
            settle_clocks(system, plan, list(plan.vms), progress)
    failing_keys: list[str] = []

    def is_audit_passing() -> bool:
        if failing_keys:
            progress(f"waiting for {', '.join(failing_keys)}")
            _reconcile_host(system)
        rows = audit_host(system).settings
        failing_keys[:] = [row.key for row in rows if row.fails and is_blocking_resource(plan, row.resource)]
        return not failing_keys

    wait_until(is_audit_passing, timeout_s, _AUDIT_INTERVAL_S)
    return failing_keys


def _promote_trial_entry(system: System, generation: Generation, result: Audit) -> list[Finding]:
    """Make the trial entry the default if `result` passed with every VM running. Audits skip unstarted VMs."""
    with lock_host(system):
        journal = read_journal(system)
        is_complete = (
            journal.current == result.generation and list_running_domains(system) >= generation.plan.vms.keys()
        )
        if not (result.ok and is_complete and generation.autostart and entries.is_awaiting_audit(system, journal)):
            return []
        _update_entries(system, entries.promote_running_entry)
    return [make_note("boot-entry-kept", f"generation {result.generation} is now the default", "no action is needed")]


def _update_entries(system: System, change: Callable[[System, Journal], Journal]) -> Journal:
    before = read_journal(system)
    if (after := change(system, before)) != before:
        write_journal(system, after)
    entries.write_entries(system, after)
    return after
