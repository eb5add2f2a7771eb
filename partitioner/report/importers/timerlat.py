"""`rtla timerlat hist`. Each wake-up is timed in the interrupt, in the thread and, with -u, back in user space."""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import gcd

from msgspec.structs import replace

from partitioner.report.importers.result import SCALES, Column, Result, Source, make_column
from partitioner.report.importers.text import (
    DECIMAL,
    ROW,
    check_ascending,
    find_command,
    find_unique_match,
    parse_integers,
    parse_summary_line,
)
from partitioner.runs.histogram import Histogram

_STAGES = frozendict({"IRQ": "interrupt", "Thr": "thread", "Usr": "user space"})
_Statistics = tuple[float | None, float | None, float | None]
_BUCKET_SIZE = re.compile(r" (?:-b ?|--bucket-size[ =])(\d{1,9})\b")


def parse_output(text: str) -> Result | None:
    """Return the histogram in `text`, or None. Each CPU is one loop, timed at the last stage that has samples."""
    # No rtla option omits this line.
    has_table = find_unique_match(r"^over:[ \t]+\d", text)
    if not (head := find_unique_match(r"^Index((?:[ \t]+(?:IRQ|Thr|Usr)-\d+)+)$", text)):
        if has_table:
            raise ValueError("rtla's histogram has no `Index` line of timerlat's above it")
        return None
    if not (unit := re.search(r"^# Time unit is \w+ \((us|ns)\)", text, re.MULTILINE)):
        raise ValueError("the line `# Time unit is ...` is missing")
    scale = SCALES["us" if unit[1] == "us" else "ns"]
    names = head[1].split()
    # What follows `ALL:` is for all CPUs together.
    per_cpu, _, all_cpus = text[head.end() :].partition("\nALL:")
    table, over, summary = per_cpu.partition("\nover:")
    if not over:
        raise ValueError("the histogram has no `over:` line below it")
    rows = [(int(row[1]), parse_integers(row[2], (len(names),), f"row {row[1]}")) for row in ROW.finditer(table)]
    labels = [label for label, _ in rows]
    check_ascending(labels)
    overflows = parse_integers(summary.partition("\n")[0], (len(names),), "`over:`")
    counts, minimum, means, maximum = _parse_summary(summary, len(names))
    for line in re.findall(r"^max:(.*)", all_cpus, re.MULTILINE):
        if any(maximum) and max(map(float, re.findall(DECIMAL, line)), default=0) > max(filter(None, maximum)):
            raise ValueError("the maximum under `ALL:` is above the maximum of each CPU")
    command = find_command(text, "timerlat hist")
    known_width = _infer_bucket_width(command, rows, list(zip(minimum, means, maximum, strict=True)), overflows)
    width = known_width or 1
    stages: dict[int, list[Column]] = defaultdict(list)
    for index, name in enumerate(names):
        buckets = [(label + width - 1, values[index]) for label, values in rows]
        count, stated = counts[index], (minimum[index], means[index], maximum[index])
        cycles = sum(bucket_count for _, bucket_count in buckets) + overflows[index] if count is None else int(count)
        column = make_column(
            _STAGES[name[:3]], scale, cycles, stated, buckets, overflows[index], 0, (width - 1) * scale
        )
        if overflows[index] and column.max is not None and labels and column.max <= labels[-1] * scale:
            raise ValueError(f"{name} has overflows, but its maximum lies within the histogram")
        if not known_width:
            column = replace(column, histogram=Histogram(), overflows=None)
        stages[int(name[4:])].append(column)
    columns, last_stages = [], set()
    for cpu, cpu_stages in stages.items():
        *earlier, last = [stage for stage in cpu_stages if stage.cycles] or cpu_stages
        columns.append(replace(last, name=f"CPU {cpu}", stages=tuple(earlier), last_stage=last.name))
        last_stages.add(last.name)
    source = Source(
        tool="timerlat",
        layout="histogram",
        measures="timer interrupt latency" if "interrupt" in last_stages else "wake-up latency",
        resolution_ns=width * scale,
        command=command,
    )
    return Result(source, tuple(columns))


def _infer_bucket_width(
    command: str | None, rows: Sequence[tuple[int, list[int]]], statistics: Sequence[_Statistics], overflows: list[int]
) -> int | None:
    """Return an upper bound on the width of a bucket, or None if the file implies none.

    -b widens the buckets, and the output shows it only in the labels, which are their lower ends.
    """
    label_step = gcd(*(label for label, _ in rows))
    columns = [[(label, counts[index]) for label, counts in rows if counts[index]] for index in range(len(overflows))]
    bounded = [
        (buckets, stated) for buckets, stated, over in zip(columns, statistics, overflows, strict=True) if not over
    ]
    bounded = [(buckets, stated) for buckets, stated in bounded if buckets and stated[2] is not None]
    # The distance from a maximum to its bucket's label is less than the width.
    minimum_width = max((int(stated[2] or 0) - buckets[-1][0] + 1 for buckets, stated in bounded), default=1)
    option = _BUCKET_SIZE.search(command or "")
    if option and (width := int(option[1])) >= max(minimum_width, 1) and label_step % width == 0:
        return width
    if label_step and minimum_width > label_step:
        raise ValueError("its rows end below its maximum")
    if bounded and all(_has_exact_labels(*pair) for pair in bounded):
        return 1
    if label_step:
        return label_step
    # The only row is bucket 0.
    maxima = [int(maximum) for _, _, maximum in statistics if maximum is not None]
    return max(maxima) + 1 if maxima else None


def _has_exact_labels(buckets: Sequence[tuple[int, int]], stated: _Statistics) -> bool:
    """Return whether the labels alone reproduce the stated minimum, mean and maximum, as they do for a width of 1."""
    mean = sum(label * count for label, count in buckets) // sum(count for _, count in buckets)
    return stated == (buckets[0][0], mean, buckets[-1][0])


def _parse_summary(text: str, width: int) -> list[list[float | None]]:
    """Parse the count, min, avg and max lines, all of which --no-summary omits."""
    lines = {name: find_unique_match(rf"^{name}:(.*)", text) for name in ("count", "min", "avg", "max")}
    if not any(lines.values()):
        return [[None] * width] * len(lines)
    values = [parse_summary_line(text, name, width) for name in lines]
    # The columns are padded alike, and no maximum has fewer digits than its minimum.
    if (
        (maximum := lines["max"])
        and (minimum := lines["min"])
        and maximum.end() == len(text)
        and len(maximum[0]) < len(minimum[0])
    ):
        raise ValueError("its last line is truncated")
    return values
