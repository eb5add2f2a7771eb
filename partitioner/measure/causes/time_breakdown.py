"""The breakdown of a traced CPU's time during one late cycle."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from partitioner.measure.causes.classify import Baseline, find_largest, is_interrupt_thread
from partitioner.measure.causes.counters import format_task_name
from partitioner.measure.causes.trace import Event
from partitioner.model.units import format_time
from partitioner.runs.format import Cause

_SWITCHED = re.compile(r"(?:prev|next)_comm=(.*?) \w+_pid=(\d+) \w+_prio=(-?\d+)")
_IRQ = re.compile(r"irq=(\d+) name=(.*)")
_REASON = re.compile(r"reason (\S+)")
_HALTS = ("hlt", "idle-halt", "mwait", "mwait_instruction")


class TimeBreakdown(Struct, frozen=True):
    """Times in nanoseconds. Time on an idle CPU or a halted vCPU is excluded."""

    tasks: dict[str, int]
    interrupts: dict[str, int]
    exits: dict[str, int]
    guest_ns: int


def compute_breakdown(events: Sequence[Event], start_ns: int, end_ns: int, tid: int | None) -> TimeBreakdown:
    tasks: Counter[int] = Counter()
    names: dict[int, str] = {}
    interrupts: Counter[str] = Counter()
    exits: Counter[str] = Counter()
    guest, interrupt, mode = 0, None, None
    for event, until in zip(events, (*(event.at_ns for event in events[1:]), end_ns), strict=True):
        running = event.tid
        names.setdefault(running, format_task_name(event.task, running, None))
        # The previous task, whose priority may have changed while it ran, and then the next task.
        for name, number, level in _SWITCHED.findall(event.fields) if event.name == "sched_switch" else ():
            running, priority = int(number), 99 - int(level)
            names[running] = format_task_name(name, running, priority if 0 < priority < 100 else None)
        if event.name == "kvm_entry":
            mode = "guest" if running == tid else mode
        elif event.name == "kvm_exit":
            mode = reason[1] if running == tid and (reason := _REASON.search(event.fields)) else mode
        elif event.name.endswith("_entry"):
            irq = _IRQ.match(event.fields)
            interrupt = f"IRQ {irq[1]} ({irq[2]})" if irq else event.name.removesuffix("_entry")
        elif event.name.endswith("_exit") or event.name == "sched_switch":
            interrupt = None
        if (time := min(until, end_ns) - max(event.at_ns, start_ns)) <= 0:
            continue
        if interrupt:
            interrupts[interrupt] += time
        elif running and running != tid:
            tasks[running] += time
        elif running and mode == "guest":
            guest += time
        elif running and mode and mode.lower() not in _HALTS:
            exits[mode] += time
    return TimeBreakdown({names[task]: time for task, time in tasks.items()}, dict(interrupts), dict(exits), guest)


def classify_trace(
    breakdown: TimeBreakdown, counter_cause: Cause, waited_ns: int | None, response_ns: int, baseline: Baseline
) -> Cause:
    """Return the cause that `breakdown` shows, or `counter_cause` for events that a trace cannot record.

    The baseline response time is added to the threshold, because normal cycles have VM exits and interrupts too.
    """
    threshold_ns = (response_ns - baseline.response_ns) / 2 + baseline.response_ns
    # Another task on the CPU is harmless while the loop's thread sleeps.
    tasks = breakdown.tasks if waited_ns is None or waited_ns >= sum(breakdown.tasks.values()) / 2 else {}
    handlers = {name: time for name, time in tasks.items() if is_interrupt_thread(name)}
    categories = (
        (Cause(kind="preemption", detail="other tasks"), {n: t for n, t in tasks.items() if n not in handlers}),
        (Cause(kind="interrupts", detail="interrupts"), breakdown.interrupts | handlers),
        (Cause(kind="vm-exits", detail="the host's handling of VM exits"), breakdown.exits),
    )
    cause, durations = max(categories, key=lambda pair: sum(pair[1].values()))
    total_text = f"of its {format_time(response_ns)}"
    if durations and (time := sum(durations.values())) >= threshold_ns:
        detail = f"{cause.detail} took {format_time(time)} {total_text}; most went to {find_largest(durations)}"
        return Cause(kind=cause.kind, detail=detail, method="trace")
    if counter_cause.kind in ("smi", "throttling"):
        # Neither appears in a trace.
        return counter_cause
    if breakdown.guest_ns >= threshold_ns:
        return Cause(
            kind="guest",
            detail=f"the vCPU was in the guest for {format_time(breakdown.guest_ns)} {total_text}",
            method="trace",
        )
    return Cause(kind="unexplained", detail="nothing that the host did on its CPU accounts for it", method="trace")
