"""A run as `cyclictest --json` would have written it, for tools that read that."""

from collections import Counter
from datetime import datetime, timedelta
from email.utils import format_datetime

import msgspec

from partitioner import __version__
from partitioner.model.finding import Refused, make_error
from partitioner.report.importers.result import SCALES, Unit
from partitioner.report.importers.rt_json import Document, Origin, Sysinfo, Thread
from partitioner.report.limits import get_worst_stage
from partitioner.report.types import LoopReport, Report


def render_cyclictest_json(report: Report, unit: Unit) -> bytes:
    """Return the single run of `report` as JSON, rounded down to `unit` as cyclictest does."""
    if len(report.runs) != 1:
        message = f"cyclictest's JSON contains one run, but the report has {len(report.runs)}"
        raise Refused(make_error("export-invalid", message, "pass one run with --cyclictest-json"))
    (run,) = report.runs
    if run.facts["measures"] != "wake-up latency" or any(loop.wakeup_ns.max is None for loop in run.loops):
        message = f"{run.path} does not have the minimum and maximum wake-up latency that cyclictest's JSON needs"
        raise Refused(make_error("export-invalid", message, "use --csv"))
    started = ended = ""
    cpus = [-1] * len(run.loops)
    if conditions := run.conditions:
        start = datetime.fromisoformat(conditions.started)
        spans = (
            (loop.cycles + (loop.skipped or 0)) * period_ns
            for loop, period_ns in zip(run.loops, conditions.periods_ns, strict=False)
        )
        end = start + timedelta(microseconds=min(max(spans, default=0), conditions.duration_ns) // 1000)
        started, ended = format_datetime(start), format_datetime(end)
        cpus = [thread.cpu for thread in conditions.agent.threads]
    threads = (_make_thread(loop, cpu, SCALES[unit]) for loop, cpu in zip(run.loops, cpus, strict=False))
    missed, skipped = tuple(loop.missed for loop in run.loops), tuple(loop.skipped for loop in run.loops)
    document = Document(
        file_version=1,
        command=(run.source and run.source.command) or "",
        start_time=started,
        end_time=ended,
        return_code=int(not run.complete),
        sysinfo=Sysinfo(
            sysname="Linux",
            release=run.facts.get("kernel", ""),
            realtime={"yes": 1, "no": 0}.get(run.facts.get("PREEMPT_RT", "")),
        ),
        num_threads=len(run.loops),
        resolution_in_ns=int(unit == "ns"),
        rtpart=Origin(f"rtpart {__version__}", run.representative, run.facts, missed, skipped),
        thread={str(index): thread for index, thread in enumerate(threads)},
    )
    # Unsorted: the buckets keep their numeric order.
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def _make_thread(loop: LoopReport, cpu: int, scale: int) -> Thread:
    minimum, mean, maximum = loop.wakeup_ns.min or 0, loop.wakeup_ns.mean or 0, get_worst_stage(loop)[1]
    buckets: Counter[str] = Counter()
    for upper, count in zip(loop.wakeup_histogram.upper_ns, loop.wakeup_histogram.counts, strict=True):
        buckets[str(int(min(upper, maximum)) // scale)] += count
    return Thread(
        histogram=dict(buckets),
        cycles=loop.cycles,
        min=int(minimum) // scale,
        max=int(maximum) // scale,
        avg=round(mean / scale, 2),
        cpu=cpu,
        node=-1,
        lost_samples=loop.lost_samples or 0,
    )
