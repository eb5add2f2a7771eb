"""oslat's table. It times the gaps in a busy loop, and rounds each up to the end of its bucket."""

import re
from collections.abc import Sequence
from math import ceil, gcd

from partitioner.model.units import US
from partitioner.report.importers.result import Column, Result, Source, make_column
from partitioner.report.importers.text import (
    DECIMAL,
    check_ascending,
    find_command,
    find_unique_match,
    parse_integers,
    parse_summary_line,
)

MEASURES = "gap in a busy loop"
_ROW = re.compile(rf"^({DECIMAL}) \(us\):(.*?)( \(including overflows\))?$", re.MULTILINE)


def parse_output(text: str, json_result: Result | None) -> Result | None:
    """Return the oslat table in `text`, or None if there is none or it is the same run as `json_result`."""
    if not (head := find_unique_match(r"^Core:([ \t\d]+)\n+(?:CPU|Counter) Freq:", text)):
        if find_unique_match(r"^Maximum:.*\(us\)$", text):
            raise ValueError("oslat's table has no `Core:` line above it")
        return None
    cpus = parse_integers(head[1], (), "`Core:`")
    rows = list(_ROW.finditer(text, head.end()))
    if not rows or not rows[-1][3]:
        raise ValueError("the table has no last row, which includes the overflows")
    labels = [float(row[1]) for row in rows]
    check_ascending(labels)
    counts = [parse_integers(row[2], (len(cpus),), f"row {row[1]}") for row in rows]
    stated = zip(
        *(parse_summary_line(text, name, len(cpus), " (us)") for name in ("Minimum", "Average", "Maximum")), strict=True
    )
    columns = tuple(
        make_cpu_column(cpu, dict(zip(labels, values, strict=True)), statistics)
        for cpu, statistics, *values in zip(cpus, stated, *counts, strict=True)
    )
    # Max-Min is the only later line, and shows a maximum that has lost digits.
    if find_unique_match(r"^Max-Min:.*\(us\)$", text):
        for column, span in zip(columns, parse_summary_line(text, "Max-Min", len(cpus), " (us)"), strict=True):
            if column.max is not None and span is not None and span * US > column.max + US:
                raise ValueError(f"`Max-Min:` of {column.name} is above its maximum")
    if (
        json_result
        and json_result.source.tool == "oslat"
        and _list_cycles_and_maxima(json_result.columns) == _list_cycles_and_maxima(columns)
    ):
        return None
    version = re.search(r"^oslat V (\S+)", text, re.MULTILINE)
    source = Source(
        tool="oslat",
        layout="histogram",
        measures=MEASURES,
        resolution_ns=compute_resolution_ns(labels),
        version=version[1] if version else None,
        command=find_command(text, "oslat"),
    )
    return Result(source, columns)


def _list_cycles_and_maxima(columns: Sequence[Column]) -> list[tuple[str, int, int]]:
    """Return each column's name, cycles and maximum, rounded up to microseconds as the JSON may round it."""
    return [(column.name, column.cycles, ceil((column.max or 0) / US)) for column in columns]


def compute_resolution_ns(labels: Sequence[float]) -> int:
    """Return the bucket width that `labels` imply: one microsecond, unless --bucket-width divides it."""
    return gcd(US, *(round(label * US) for label in labels))


def make_cpu_column(cpu: int, buckets: dict[float, int], stated: Sequence[float | None]) -> Column:
    """Build a column from microsecond values. If the maximum exceeds the last bucket, that bucket counts overflows."""
    last = max(buckets, default=0)
    overflows = buckets.get(last, 0) if (stated[-1] or 0) > last else 0
    bounded_buckets = ((label, count) for label, count in buckets.items() if label != last or not overflows)
    return make_column(f"CPU {cpu}", US, sum(buckets.values()), stated, bounded_buckets, overflows, rounding_ns=US)
