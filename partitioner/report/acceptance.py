"""The acceptance verdict of one machine, from its audit and its current runs, with a list of what is untested."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus
from partitioner.measure.request import LOADS
from partitioner.model.finding import Finding, Refused, has_errors, make_error, make_note, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.inventory import Inventory, Share
from partitioner.model.plan import Loop, Plan
from partitioner.model.plan_hash import is_same_plan
from partitioner.model.setting import Audit
from partitioner.model.units import format_time
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits, RunReport
from partitioner.runs.format import Run, read_inventory
from partitioner.system.inputs import MAX_RESULT_BYTES, read_bytes

RunStatus = Literal["current", "stale", "other-box", "other-loop", "flawed"]
Verdict = Literal["passed", "incomplete", "failed"]
_PLAN_FILE = "plan.json"


class Criteria(Struct, frozen=True):
    """What the current runs of each real-time VM must cover."""

    min_duration_ns: int
    """The minimum total duration."""
    load_required: bool
    """If true, only runs with a proven load count towards `min_duration_ns`."""


class WorstCase(Struct, frozen=True):
    """The totals and maxima over all loops of one VM."""

    cycles: int
    missed: int
    wakeup_ns: int
    execution_ns: int


class ClassifiedRun(Struct, frozen=True):
    """A run, and whether it is evidence for this machine."""

    path: str
    vm: str | None
    started: str
    duration_ns: int
    load: str | None
    status: RunStatus = field(name="standing")
    reason: str | None
    worst: WorstCase | None


class _Evidence(Struct, frozen=True):
    """A run, with what is needed to compare it with others."""

    report: RunReport
    run: Run
    inventory: Inventory | None
    classified: ClassifiedRun

    @property
    def failures(self) -> list[Finding]:
        """The missed deadlines and frames, if the run measured this machine's planned loop, now or before a change."""
        if (
            self.classified.status in ("other-box", "other-loop")
            or not self.inventory
            or _explain_other_loop(self.run, self.inventory)
        ):
            return []
        return [finding for finding in self.report.findings if finding.code in ("deadline-missed", "frames-missed")]

    @property
    def test_key(self) -> tuple[object, ...]:
        return self.run.vm, self.run.load, self.run.load_command, self.run.fieldbus is not None

    @property
    def has_proven_load(self) -> bool:
        has_load_finding = any(finding.code.startswith("load-") for finding in self.run.findings)
        return bool(self.run.load and self.run.load_proof) and not has_load_finding


class VmAcceptance(Struct, frozen=True):
    measured: WorstCase | None
    """The worst case of its current runs."""
    duration_ns: int
    loads: tuple[str, ...]
    running: WorstCase | None
    """The worst case since its agent started, under unknown load."""


class Acceptance(Struct, frozen=True):
    verdict: Verdict
    created_at: str = field(name="made")
    criteria: Criteria
    unmet: tuple[str, ...]
    """The reasons why the machine cannot pass, other than failures."""
    vms: dict[str, VmAcceptance]
    evidence: tuple[ClassifiedRun, ...]
    not_tested: tuple[str, ...]
    findings: tuple[Finding, ...]


def assess_machine(
    audit: Audit,
    inventory: Inventory,
    plan: Plan,
    agents: dict[str, AgentStatus],
    paths: Sequence[Path],
    criteria: Criteria,
) -> Acceptance:
    """Evaluate `audit` and the runs in `paths` against `criteria`. `agents` has the status of each responding agent.

    Only current runs count towards a pass, but flawed and stale runs can cause a failure.
    """
    report = summarise_paths(paths, Limits(missed=0))
    evidence = [_read_evidence(run, inventory, plan) for run in report.runs]
    current = [item for item in evidence if item.classified.status == "current"]
    vms = {
        name: _summarise_vm([item.classified for item in current if item.run.vm == name], agents.get(name))
        for name, vm in plan.vms.items()
        if vm.role == "realtime"
    }
    run_findings = (*_evaluate_evidence(evidence, vms), *_evaluate_agent_counters(vms))
    input_findings = report.input_findings
    unmet = tuple(_find_unmet_criteria(inventory, vms, current, criteria, has_errors(input_findings)))
    verdict: Verdict = "failed" if not audit.ok or has_errors(run_findings) else "incomplete" if unmet else "passed"
    not_tested = (
        *_list_untested_loops(plan, vms, [item.run for item in current]),
        *_list_untested_platform(audit, inventory, [item.inventory for item in current if item.inventory]),
    )
    return Acceptance(
        verdict=verdict,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        criteria=criteria,
        unmet=unmet,
        vms=vms,
        evidence=tuple(item.classified for item in evidence),
        not_tested=not_tested,
        findings=(*input_findings, *run_findings),
    )


def _find_unmet_criteria(
    inventory: Inventory,
    vms: dict[str, VmAcceptance],
    current: Sequence[_Evidence],
    criteria: Criteria,
    has_missing_runs: bool,
) -> Iterator[str]:
    if not inventory.representative:
        yield "This host is not a physical machine, so its timing is not representative."
    if has_missing_runs:
        yield "Some of the specified runs are missing or could not be read, and may have failed."
    if not vms:
        yield "The plan has no real-time VM."
    for name, vm in vms.items():
        counted = (item for item in current if item.has_proven_load or not criteria.load_required)
        duration_ns = sum(item.run.duration_ns for item in counted if item.run.vm == name)
        if not vm.measured:
            yield f"{name} has no current run."
        elif not duration_ns:
            yield f"{name} has no current run under a proven load."
        elif duration_ns < criteria.min_duration_ns:
            runs = "current runs under load" if criteria.load_required else "current runs"
            yield f"{name} has {format_time(duration_ns)} of {runs}, and needs {format_time(criteria.min_duration_ns)}."
        if vm.running and vm.running.missed:
            yield f"{name} has missed deadlines outside these runs."


def _read_evidence(report: RunReport, current_inventory: Inventory, plan: Plan) -> _Evidence:
    if (run := report.conditions) is None:
        message = f"{report.path} is another tool's output, which does not identify its machine"
        raise Refused(make_error("run-invalid", message, "pass a directory written by `rtpart measure --out`"))
    run_inventory = read_inventory(report.exact_path, run)
    loops = [loop for loop in report.loops if loop.cycles]
    worst = _combine_worst_cases(
        [
            WorstCase(loop.cycles, loop.missed or 0, loop.wakeup_ns.max or 0, loop.execution_ns.max or 0)
            for loop in loops
        ]
    )
    status, reason = _classify_run(report, run, run_inventory, current_inventory, plan)
    classified = ClassifiedRun(report.path, run.vm, run.started, run.duration_ns, run.load, status, reason, worst)
    return _Evidence(report, run, run_inventory, classified)


def _classify_run(
    report: RunReport, run: Run, run_inventory: Inventory | None, current_inventory: Inventory, plan: Plan
) -> tuple[RunStatus, str | None]:
    if run_inventory is None or run.vm is None:
        return "other-loop", "it did not run in a VM of a plan"
    # Machines that were cloned from one disk may share a machine id.
    if (run_inventory.identity, run_inventory.serial) != (current_inventory.identity, current_inventory.serial):
        return "other-box", f"it was measured on {run_inventory.hostname or 'another machine'}"
    changes = [
        f"{name} changed from {old_version} to {current_inventory.platform[name]}"
        for name, old_version in run_inventory.platform.items()
        if old_version and current_inventory.platform.get(name) not in (old_version, None)
    ]
    stored_plan = (
        read_bytes(report.exact_path / _PLAN_FILE, "run-invalid", MAX_RESULT_BYTES) if _PLAN_FILE in run.files else None
    )
    if not is_same_plan(run_inventory.plan_hash, plan, stored_plan):
        changes.append(f"the plan changed from {run_inventory.plan_hash} to {current_inventory.plan_hash}")
    if changes:
        return "stale", "; ".join(changes)
    if reason := _explain_other_loop(run, current_inventory):
        return "other-loop", reason
    if reason := _explain_flaw(report, run):
        return "flawed", reason
    return "current", None


def _explain_other_loop(run: Run, inventory: Inventory) -> str | None:
    """Return why `run` did not measure the loop that `inventory` plans, or None if it did."""
    if run.stall_ns or run.intrusive:
        return "a stall was injected" if run.stall_ns else "the kernel was traced, which delays the loop"
    if run.vm not in inventory.vms or not _is_planned_loop(run, inventory.vms[run.vm]):
        return "its period, deadline, workload or wake mode differs from the plan"
    return None


def _explain_flaw(report: RunReport, run: Run) -> str | None:
    """Return why `run` proves nothing although it measured the right loop, or None."""
    if not report.complete or not report.loops or not all(loop.cycles for loop in report.loops):
        return "it is void" if run.state == "void" else "it is incomplete"
    if has_errors(run.findings):
        return "it recorded an error"
    if (bus := report.fieldbus) and not (bus.sensor or bus.exchanges).received:
        return "its fieldbus received no frame"
    if not (run.audit_before and run.audit_before.ok and run.audit_after and run.audit_after.ok):
        return "the audit did not pass both before and after it"
    return None


def _is_planned_loop(run: Run, allocation: Share) -> bool:
    loop = run.loop
    return loop == run.agent.loop and allocation.loop == Loop(
        loop.period_ns, loop.deadline_ns, loop.working_set_bytes, loop.wake
    )


def _combine_worst_cases(cases: Sequence[WorstCase]) -> WorstCase | None:
    if not cases:
        return None
    return WorstCase(
        sum(case.cycles for case in cases),
        sum(case.missed for case in cases),
        max(case.wakeup_ns for case in cases),
        max(case.execution_ns for case in cases),
    )


def _summarise_vm(current: Sequence[ClassifiedRun], agent: AgentStatus | None) -> VmAcceptance:
    loops = [loop for loop in agent.loops if loop.cycles] if agent else []
    return VmAcceptance(
        measured=_combine_worst_cases([run.worst for run in current if run.worst]),
        duration_ns=sum(run.duration_ns for run in current),
        loads=tuple(sorted({run.load or "none" for run in current})),
        running=_combine_worst_cases(
            [WorstCase(loop.cycles, loop.missed, loop.wakeup_ns.max, loop.execution_ns.max) for loop in loops]
        ),
    )


def _evaluate_evidence(evidence: Sequence[_Evidence], vms: dict[str, VmAcceptance]) -> Iterator[Finding]:
    for item in evidence:
        classified = item.classified
        failures = item.failures if item.run.vm in vms else []
        remedy = "find the causes with `rtpart report`, change the spec or firmware, and repeat the same measurement"
        if failures and (later := next((other for other in evidence if _is_superseded_by(item, other)), None)):
            message = f"{classified.path} failed, and {later.classified.path} passed the same test after a change"
            yield make_note("failure-superseded", message, "keep both runs with the report")
        else:
            yield from (replace(finding, remedy=remedy) for finding in failures)
        if classified.status != "current":
            code: FindingCode = "evidence-stale" if classified.status == "stale" else "evidence-unfit"
            message = f"{classified.path} does not count towards a pass: {classified.reason}"
            yield make_warning(code, message, "measure this machine again in its current configuration")


def _is_superseded_by(failed: _Evidence, later: _Evidence) -> bool:
    """Return whether `later` passed the test of `failed`, for at least as long, after a change. A retry does not."""
    if (
        failed.classified.status != "stale"
        or later.classified.status not in ("current", "stale")
        or not later.inventory
    ):
        return False
    start_times = [datetime.fromisoformat(item.run.started).timestamp() for item in (failed, later)]
    loops = zip(failed.report.loops, failed.run.periods_ns, strict=False)
    measured_ns = max(((loop.cycles + (loop.skipped or 0)) * period_ns for loop, period_ns in loops), default=0)
    return (
        later.test_key == failed.test_key
        and start_times[1] > start_times[0]
        and later.classified.reason != failed.classified.reason
        and later.run.duration_ns >= min(measured_ns, failed.run.duration_ns)
        and later.has_proven_load >= failed.has_proven_load
        and not (
            later.failures or _explain_other_loop(later.run, later.inventory) or _explain_flaw(later.report, later.run)
        )
    )


def _evaluate_agent_counters(vms: dict[str, VmAcceptance]) -> Iterator[Finding]:
    """Warn of misses since each agent's start. They include other periods and injected stalls, so are not errors."""
    for name, vm in vms.items():
        if vm.running and vm.running.missed:
            message = f"{name} has missed {vm.running.missed:,} deadlines since its agent started, runs included"
            yield make_warning(
                "deadline-missed", message, "restart the VM when that is safe, and watch `rtpart monitor`"
            )


def _list_untested_loops(plan: Plan, vms: dict[str, VmAcceptance], current: Sequence[Run]) -> Iterator[str]:
    for name, vm in vms.items():
        if not vm.measured:
            reason = "no current run was specified" if plan.vms[name].agent else "it has no agent"
            yield f"The latency of {name}: {reason}."
            continue
        if untried := [load for load in LOADS if load not in vm.loads]:
            yield f"{name} under these loads: {', '.join(untried)}."
        if not any(run.fieldbus for run in current if run.vm == name):
            yield f"The fieldbus of {name}: its runs timed the loop alone."


def _list_untested_platform(audit: Audit, inventory: Inventory, run_inventories: Sequence[Inventory]) -> Iterator[str]:
    if not inventory.representative:
        yield "Timing on real hardware: this host is not a physical machine, so no result here is representative."
    for setting in audit.settings:
        if setting.state in ("not-enforced", "unknown"):
            yield f"{setting.key}: {'not enforced' if setting.state == 'not-enforced' else 'it could not be read'}."
    if hidden := [line.setting for line in audit.firmware if line.state == "not-visible"]:
        yield f"Firmware settings that Linux cannot read: {', '.join(hidden)}."
    unknown = {
        name: None
        for run_inventory in run_inventories
        for name in (*run_inventory.platform, *inventory.platform)
        if not (run_inventory.platform.get(name) and inventory.platform.get(name))
    }
    if unknown:
        yield f"Whether these changed since the runs, because a version could not be read: {', '.join(unknown)}."
