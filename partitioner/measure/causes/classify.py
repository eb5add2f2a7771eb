"""Classifying counter evidence. A cause must exceed the baseline and account for at least half of the delay."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from partitioner.model.units import MS, SECOND, US, format_time
from partitioner.runs.format import Cause, Evidence

# Counters have no durations, so each event is assumed to take its plausible maximum.
_INTERRUPT_NS, _SMI_NS, _THROTTLED_SLOWDOWN = 50 * US, 5 * MS, 10
_MIN_BURST_COUNT = 20
_INTERRUPT_THREAD = re.compile(r"irq/\d+-|ksoftirqd/|ktimers/|rcuc/")


class Baseline(Struct, frozen=True):
    """The median response time, and the median rates per nanosecond."""

    response_ns: int
    waiting: float = 0
    interrupts: float = 0
    vm_exits: float = 0


def compute_baseline(history: Sequence[Evidence], wakeup_ns: int, execution_ns: int, period_ns: int) -> Baseline:
    """Compute the baseline from `history`.

    Each rate is capped at what the loop itself can cause, so that a persistent disturbance is not part of the baseline.
    """

    def compute_median_rate(counts: Iterable[int | None]) -> float:
        rates = sorted(
            (count or 0) / max(evidence.window_ns, 1) for count, evidence in zip(counts, history, strict=True)
        )
        return rates[len(rates) // 2] if rates else 0

    return Baseline(
        response_ns=wakeup_ns + execution_ns,
        waiting=min(compute_median_rate(evidence.waited_ns for evidence in history), 2 * wakeup_ns / period_ns),
        interrupts=min(
            compute_median_rate(sum(evidence.interrupts.values()) for evidence in history),
            2 / period_ns + 1000 / SECOND,
        ),
        vm_exits=compute_median_rate(evidence.vm_exits for evidence in history),
    )


def sum_evidence(intervals: Sequence[Evidence]) -> Evidence:
    def sum_known(values: Iterable[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return sum(known) if known else None

    return Evidence(
        window_ns=sum(evidence.window_ns for evidence in intervals),
        waited_ns=sum_known(evidence.waited_ns for evidence in intervals),
        tasks=dict(sum((Counter(evidence.tasks) for evidence in intervals), Counter()).most_common(5)),
        interrupts=dict(sum((Counter(evidence.interrupts) for evidence in intervals), Counter())),
        vm_exits=sum_known(evidence.vm_exits for evidence in intervals),
        smis=sum_known(evidence.smis for evidence in intervals),
        throttlings=sum_known(evidence.throttlings for evidence in intervals),
    )


def is_interrupt_thread(task: str) -> bool:
    return bool(_INTERRUPT_THREAD.match(task))


def find_largest(counts: dict[str, int]) -> str:
    return max(counts, key=counts.__getitem__)


def classify_evidence(evidence: Evidence, response_ns: int, baseline: Baseline, claimed_ns: int = 0) -> Cause:
    """Return the cause of a cycle that took `response_ns`.

    `claimed_ns` is the delay of worse cycles in the same window. It is subtracted from the run queue wait.
    """
    threshold_ns, window = max(response_ns - baseline.response_ns, 1) / 2, evidence.window_ns
    window_text = f"in the {format_time(window)} around it"
    count, baseline_count = sum(evidence.interrupts.values()), baseline.interrupts * window
    is_storm = count >= 3 * baseline_count + _MIN_BURST_COUNT
    burst = f"{count:,} interrupts {window_text}, against {baseline_count:,.0f} usually" + (
        f"; most were {find_largest(evidence.interrupts)}" if count else ""
    )
    baseline_wait_ns = baseline.waiting * window
    if evidence.waited_ns and evidence.waited_ns - claimed_ns - baseline_wait_ns >= max(threshold_ns, baseline_wait_ns):
        waited = f"it waited {format_time(evidence.waited_ns)} for its CPU {window_text}"
        handlers = {name: time for name, time in evidence.tasks.items() if is_interrupt_thread(name)}
        others = {name: time for name, time in evidence.tasks.items() if name not in handlers}
        # A task is named only if its runtime could account for a significant part of the wait.
        if sum(handlers.values()) >= max(threshold_ns / 2, sum(others.values())):
            return Cause(kind="interrupts", detail=f"{waited}, behind {find_largest(handlers)}; {burst}")
        task_name = (
            find_largest(others) if sum(others.values()) >= threshold_ns / 2 else "a task that has ended or moved"
        )
        return Cause(kind="preemption", detail=f"{waited}, behind {task_name}")
    if evidence.smis and evidence.smis * _SMI_NS >= threshold_ns:
        return Cause(kind="smi", detail=f"{evidence.smis:,} SMIs {window_text}")
    if is_storm and (count - baseline_count) * _INTERRUPT_NS >= threshold_ns:
        return Cause(kind="interrupts", detail=burst)
    if evidence.throttlings and response_ns <= _THROTTLED_SLOWDOWN * baseline.response_ns:
        return Cause(kind="throttling", detail=f"the CPU was throttled {evidence.throttlings:,} times {window_text}")
    detail = "no counter of the host's accounts for it"
    if evidence.vm_exits and evidence.vm_exits >= 3 * baseline.vm_exits * window + _MIN_BURST_COUNT:
        # The kernel reports only the sum over all vCPUs, which cannot be attributed to the loop's vCPU.
        detail += (
            f"; the whole VM made {evidence.vm_exits:,} exits {window_text}, against {baseline.vm_exits * window:,.0f}"
        )
    return Cause(kind="unexplained", detail=detail)
