"""Single latencies that the tools print outside their tables, typically when a threshold stops them."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from partitioner.model.units import US, format_time
from partitioner.report.importers.result import MULTIPLE_RUNS_MESSAGE, Column, Result
from partitioner.report.importers.text import DECIMAL

_BREAK_VALUE = re.compile(r"(?:# Break thread: *(\d+)\s+)?# Break value: *(\d{1,20})")
_SPIKE = re.compile(r"T: *(\d+) Spike: *(\d{1,20})")
_OSLAT_THRESHOLD = re.compile(rf"triggered on cpu (\d+) with ({DECIMAL}) us")
_TIMERLAT_ANALYSIS = re.compile(
    rf"CPU (?P<stopped>\d+) hit stop tracing|(?:IRQ|Thread|User) latency(?: from idle)?:\s+(?P<us>{DECIMAL}) us"
    r"(?: in cpu (?P<cpu>\d+))?"
)
_THRESHOLD_STOP = re.compile(r"# Break (?:thread|value)|hit stop tracing|Trace threshold \(.*\) triggered")


class _Event(Struct, frozen=True):
    tool: str
    column_name: str | None
    latency_ns: int


def merge_events(result: Result, text: str) -> Result:
    """Raise the maxima in `result` to the events in `text`. A table may have been printed before the last event."""
    columns = list(result.columns)
    for event in _read_events(text, result.source.resolution_ns):
        if event.tool != result.source.tool:
            raise ValueError(MULTIPLE_RUNS_MESSAGE)
        indices = [index for index, column in enumerate(columns) if event.column_name in (None, column.name)]
        if any(_is_latency_covered(columns[index], event.latency_ns) for index in indices):
            continue
        if len(indices) != 1:
            raise ValueError(f"it states a latency of {format_time(event.latency_ns)} that is in none of its threads")
        columns[indices[0]] = _add_cycle(columns[indices[0]], event.latency_ns)
    truncation = f"{result.source.tool} stopped at its latency threshold" if _THRESHOLD_STOP.search(text) else None
    return replace(result, columns=tuple(columns), truncation=truncation or result.truncation)


def _read_events(text: str, cyclictest_scale: int) -> Iterator[_Event]:
    for thread_id, value in _BREAK_VALUE.findall(text):
        yield _Event("cyclictest", _find_thread_name(text, thread_id), int(value) * cyclictest_scale)
    for index, value in _SPIKE.findall(text):
        yield _Event("cyclictest", f"thread {int(index)}", int(value) * cyclictest_scale)
    # These two print more decimals here than in their tables.
    for cpu, value in _OSLAT_THRESHOLD.findall(text):
        yield _Event("oslat", f"CPU {int(cpu)}", int(float(value)) * US)
    stopped_cpu = None
    for match in _TIMERLAT_ANALYSIS.finditer(text) if " latency" in text else ():
        stopped_cpu = match["stopped"] or stopped_cpu
        if match["us"]:
            cpu = match["cpu"] or stopped_cpu
            yield _Event("timerlat", f"CPU {int(cpu)}" if cpu else None, int(float(match["us"])) * US)


def _find_thread_name(text: str, thread_id: str) -> str | None:
    ids = re.search(r"# Thread Ids:([ \d]+)", text)
    known = list(map(int, ids[1].split())) if ids else []
    return f"thread {known.index(int(thread_id))}" if thread_id and int(thread_id) in known else None


def _is_latency_covered(column: Column, latency_ns: int) -> bool:
    # A column without a stated maximum passes no limit, and the event need not be its worst cycle.
    if column.cycles and column.max is None:
        return True
    return any((stage.max or 0) >= latency_ns for stage in (column, *column.stages))


def _add_cycle(column: Column, latency_ns: int) -> Column:
    return replace(
        column,
        cycles=column.cycles + 1,
        min=latency_ns if column.min is None else column.min,
        mean=round(((column.mean or 0) * column.cycles + latency_ns) / (column.cycles + 1), 1),
        max=latency_ns,
        lost=column.lost + (column.overflows is not None),
    )
