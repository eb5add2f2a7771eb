"""Snapshots of a running partition. All counters are the agent's, so sampling keeps no history and sends no command."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from partitioner.agent.client import read_agent_status
from partitioner.agent.messages import AgentStatus
from partitioner.enforce.journal import read_generation, read_journal
from partitioner.model.failures import collect_failure, make_findings
from partitioner.model.finding import Finding
from partitioner.model.plan import Plan, Role
from partitioner.model.ptp import Clock, convert_clock
from partitioner.model.setting import Audit
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid
lazy from partitioner.enforce.audit import audit_host
lazy from partitioner.machine.processor import is_bare_metal
lazy from partitioner.model.plan_hash import hash_plan
lazy from partitioner.operate.clocks import read_clocks

# A collector that hangs must not block the other metrics; Prometheus waits 10 s.
_COLLECTOR_TIMEOUT_S = 2.0
CLOCK_INTERVAL_S = 5.0
_CLOCKS_VALID_S = 60.0
_JOIN_TIMEOUT_S = 3.0


class VmSample(Struct, frozen=True):
    role: Role
    running: bool
    measured: bool
    """A real-time VM that should have an agent."""
    agent: AgentStatus | None
    """None unless the agent is reporting: stale counters would look like a healthy loop."""


class Snapshot(Struct, frozen=True, kw_only=True):
    name: str | None = None
    generation: int | None = None
    plan_hash: str | None = None
    staged: int | None = None
    representative: bool
    vms: dict[str, VmSample] = {}
    clocks: dict[str, Clock] = {}
    audit: Audit | None = None
    audit_age_s: float | None = None
    findings: tuple[Finding, ...] = ()
    """The monitor's failures to read a clock or an agent."""


class _CachedPlan(Struct, frozen=True):
    number: int
    plan: Plan
    plan_hash: str


class Sampler:
    def __init__(self, system: System) -> None:
        system.require_root("query the collectors and audit")
        self._system = system
        self._representative = is_bare_metal(system)
        self._cached_plan: _CachedPlan | None = None
        self._clocks: tuple[dict[str, Clock], float] = {}, 0.0
        self._clock_findings: list[Finding] = []
        self._audited: tuple[Audit, float] | None = None

    def take_snapshot(self) -> Snapshot:
        journal, audited, (clocks, read_at) = read_journal(self._system), self._audited, self._clocks
        cached = self._load_plan(journal.current)
        plan = cached.plan if cached else None
        findings = list(self._clock_findings)
        vms = {name: self._sample_vm(plan, name, findings) for name in plan.vms} if plan else {}
        return Snapshot(
            name=plan.name if plan else None,
            generation=journal.current,
            plan_hash=cached.plan_hash if cached else None,
            staged=journal.staged.generation if journal.staged else None,
            representative=self._representative,
            vms=vms,
            clocks=clocks
            if time.monotonic() - read_at < _CLOCKS_VALID_S
            else dict.fromkeys(clocks, convert_clock(None)),
            audit=audited[0] if audited else None,
            audit_age_s=round(time.monotonic() - audited[1], 3) if audited else None,
            findings=tuple(findings),
        )

    def run_audit(self) -> Audit:
        """Run an audit and record its result. An exception counts as a failed audit."""
        try:
            result = audit_host(self._system)
        except Exception as exception:
            result = Audit(False, 0, (), make_findings(exception, "audit the partition"))
        self._audited = result, time.monotonic()
        return result

    def read_clocks(self) -> None:
        """After a failure every known clock is reported as not locked."""
        findings: list[Finding] = []
        clocks = dict.fromkeys(self._clocks[0], convert_clock(None))
        with collect_failure(findings, "read the clocks"):
            cached = self._load_plan(read_journal(self._system).current)
            clocks = read_clocks(self._system, cached.plan) if cached else {}
        self._clocks, self._clock_findings = (clocks, time.monotonic()), findings

    @contextmanager
    def audit_periodically(
        self, interval_s: float, on_change: Callable[[str], None] = lambda _: None
    ) -> Iterator[None]:
        """Audit every `interval_s` and read the clocks, each in a thread: both can block on libvirt or ptp4l."""
        stop_event, last_verdict = threading.Event(), None

        def audit_and_report() -> None:
            nonlocal last_verdict
            if (summary := describe_audit(self.run_audit())) != last_verdict:
                # If the log cannot be written, the audits continue, and the next one retries.
                with suppress(Exception):
                    on_change(summary)
                    last_verdict = summary

        def repeat_action(action: Callable[[], None], period_s: float) -> None:
            action()
            while not stop_event.wait(period_s):
                action()

        jobs = ((audit_and_report, interval_s), (self.read_clocks, CLOCK_INTERVAL_S))
        threads = [threading.Thread(target=repeat_action, args=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            # A running audit may finish, but one that waits for an apply must not delay the exit.
            for thread in threads:
                thread.join(_JOIN_TIMEOUT_S)

    def _load_plan(self, number: int | None) -> _CachedPlan | None:
        known = self._cached_plan
        if number and (not known or known.number != number):
            plan = read_generation(self._system, number).plan
            known = self._cached_plan = _CachedPlan(number, plan, hash_plan(plan))
        return known if number else None

    def _sample_vm(self, plan: Plan, name: str, findings: list[Finding]) -> VmSample:
        vm, running = plan.vms[name], read_qemu_pid(self._system, name) is not None
        measured = vm.role == "realtime" and vm.agent
        status = None
        with collect_failure(findings, f"read the agent status of {name}"):
            status = read_agent_status(self._system, name, _COLLECTOR_TIMEOUT_S) if running and measured else None
        return VmSample(vm.role, running, measured, status if status and status.is_live else None)


def describe_audit(result: Audit) -> str:
    codes = sorted({finding.code for finding in result.findings if finding.severity == "error"})
    return "the audit passes" if result.ok else f"the audit fails: {', '.join(codes) or 'see `rtpart audit`'}"
