"""A snapshot in Prometheus's text format. An unknown value is omitted, never shown as zero."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args, override

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from partitioner import __version__
from partitioner.agent.messages import BIN_BOUNDS_NS, AgentStatus
from partitioner.model.setting import Audit, State
from partitioner.model.units import SECOND
from partitioner.monitor.sampler import Snapshot

# docs/monitoring.md lists these, which a test verifies.
METRICS = frozendict(
    {
        "info": (
            "gauge",
            "1, labelled with the version, the plan's name and hash, and whether timing is representative",
        ),
        "generation": ("gauge", "The applied generation; 0 if no plan is applied"),
        "reboot_pending": ("gauge", "1 where a staged generation awaits a reboot"),
        "audit_ok": ("gauge", "1 where the last audit passed"),
        "audit_age_seconds": ("gauge", "Time since the last audit ended"),
        "audit_findings": ("gauge", "Findings of the last audit, by code and severity"),
        "settings": ("gauge", "Settings in each state of the audit"),
        "setting_failing": ("gauge", "1 where a required setting has drifted or cannot be read"),
        "ptp_locked": ("gauge", "1 where a port's or a guest's clock is locked"),
        "ptp_offset_seconds": ("gauge", "From the grandmaster, where the clock follows one"),
        "ptp_system_offset_seconds": (
            "gauge",
            "Of the system clock: from the port's clock, or a guest's from the host's",
        ),
        "vm_running": ("gauge", "1 where the VM's QEMU runs"),
        "agent_up": ("gauge", "1 where the agent of a real-time VM is being heard"),
        "agent_measuring": ("gauge", "1 while a run of `measure` has taken the place of the planned loop"),
        "agent_rejected_bytes": ("counter", "Bytes from the guest that were no valid frame"),
        "loop_period_seconds": ("gauge", "The planned period"),
        "loop_deadline_seconds": ("gauge", "The planned deadline"),
        "loop_cycles": ("counter", "Cycles executed"),
        "loop_missed": ("counter", "Releases not finished by their deadline, skipped ones included"),
        "loop_skipped": ("counter", "Releases that passed while an earlier cycle was unfinished"),
        "loop_wakeup_seconds": ("histogram", "From the release time to the start of a cycle"),
        "loop_execution_seconds": ("histogram", "From the start of a cycle to its end"),
        "loop_wakeup_max_seconds": ("gauge", "The latest wake-up since the agent started"),
        "loop_execution_max_seconds": ("gauge", "The longest execution since the agent started"),
        "loop_counted_cycles": ("counter", "Cycles that had hardware counters, which needs `pmu = true`"),
        "loop_cache_misses": ("counter", "Last-level cache misses in those cycles"),
    }
)
_BOUNDS = (*(floatToGoString(bound / SECOND) for bound in BIN_BOUNDS_NS), "+Inf")  # type: ignore[no-untyped-call]


class _Families(Collector):
    def __init__(self) -> None:
        self._families = {name: Metric(f"rtpart_{name}", text, kind) for name, (kind, text) in METRICS.items()}

    @override
    def collect(self) -> Iterator[Metric]:
        return (family for family in self._families.values() if family.samples)

    def add_value(self, name: str, value: float, /, **labels: str) -> None:
        family = self._families[name]
        family.add_sample(family.name + ("_total" if family.type == "counter" else ""), labels, value)

    def add_histogram(self, name: str, bins: Sequence[int], sum_ns: int, /, **labels: str) -> None:
        family = self._families[name]
        for bound, count in zip(_BOUNDS, accumulate(bins), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{family.name}_count", labels, sum(bins))
        family.add_sample(f"{family.name}_sum", labels, sum_ns / SECOND)


def render_metrics(snapshot: Snapshot) -> bytes:
    families, representative = _Families(), str(snapshot.representative).lower()
    plan = {"name": snapshot.name or "", "plan": snapshot.plan_hash or ""}
    families.add_value("info", 1, version=__version__, representative=representative, **plan)
    families.add_value("generation", snapshot.generation or 0)
    families.add_value("reboot_pending", snapshot.staged is not None)
    if snapshot.audit and snapshot.audit_age_s is not None:
        families.add_value("audit_age_seconds", snapshot.audit_age_s)
        _add_audit(families, snapshot.audit)
    for name, clock in snapshot.clocks.items():
        families.add_value("ptp_locked", clock.locked, clock=name)
        for metric, offset in (("offset", clock.offset_ns), ("system_offset", clock.system_offset_ns)):
            if offset is not None:
                families.add_value(f"ptp_{metric}_seconds", offset / SECOND, clock=name, representative=representative)
    for name, vm in snapshot.vms.items():
        families.add_value("vm_running", vm.running, vm=name, role=vm.role)
        if vm.measured:
            families.add_value("agent_up", vm.agent is not None, vm=name)
        if vm.agent:
            _add_agent(families, name, vm.agent, representative)
    return generate_latest(families)


def _add_audit(families: _Families, audit: Audit) -> None:
    families.add_value("audit_ok", audit.ok)
    for (code, severity), count in Counter((finding.code, finding.severity) for finding in audit.findings).items():
        families.add_value("audit_findings", count, code=code, severity=severity)
    states = Counter(setting.state for setting in audit.settings)
    for state in get_args(State) if audit.settings else ():
        families.add_value("settings", states[state], state=state)
    for setting in audit.settings:
        failing = setting.fails and setting.state != "reboot-pending"
        families.add_value("setting_failing", failing, key=setting.key, resource=setting.resource)


def _add_agent(families: _Families, vm: str, agent: AgentStatus, representative: str) -> None:
    families.add_value("agent_measuring", agent.measuring, vm=vm)
    families.add_value("agent_rejected_bytes", agent.rejected_bytes, vm=vm)
    planned, threads = (agent.hello.loop, agent.hello.threads) if agent.hello else (None, ())
    for index, loop in enumerate(agent.loops):
        labels = {"vm": vm, "loop": str(index), "representative": representative}
        if planned and index < len(threads):
            # A user's task reports its period and deadline itself.
            thread = threads[index]
            families.add_value("loop_period_seconds", (thread.period_ns or planned.period_ns) / SECOND, **labels)
            families.add_value("loop_deadline_seconds", (thread.deadline_ns or planned.deadline_ns) / SECOND, **labels)
        families.add_value("loop_cycles", loop.cycles, **labels)
        families.add_value("loop_missed", loop.missed, **labels)
        families.add_value("loop_skipped", loop.skipped, **labels)
        if loop.cycles:
            families.add_value("loop_wakeup_max_seconds", loop.wakeup_ns.max / SECOND, **labels)
            families.add_value("loop_execution_max_seconds", loop.execution_ns.max / SECOND, **labels)
        if index < len(agent.spreads):
            bins = agent.spreads[index]
            families.add_histogram("loop_wakeup_seconds", bins.wakeup, loop.wakeup_ns.sum, **labels)
            families.add_histogram("loop_execution_seconds", bins.execution, loop.execution_ns.sum, **labels)
            if bins.counted:
                families.add_value("loop_counted_cycles", bins.counted, **labels)
                families.add_value("loop_cache_misses", bins.cache_misses, **labels)
