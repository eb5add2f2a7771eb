"""cyclictest's text: histograms (-h, -H), the summary, and every sample (-v)."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from partitioner.model.units import US
from partitioner.report.importers.result import (
    MULTIPLE_RUNS_MESSAGE,
    SCALES,
    Column,
    Result,
    Source,
    Unit,
    UnitContradicted,
    UnitUnknown,
    make_column,
)
from partitioner.report.importers.text import ROW, check_ascending, find_command, find_unique_match, parse_integers

_SUMMARY = re.compile(
    r"T: *(?P<thread>\d+) +\( *(?P<tid>\d+)\) +P: *(?P<priority>\d+) +I:(?P<interval> *\d+) +C: *(?P<cycles>\d+) +"
    r"Min:(?P<min> *-?\d+) +Act:(?P<act> *-?\d+) +Avg:(?P<mean> *-?\d+) +Max:(?P<max> *-?\d+)(?: +SMI: *\d+)?$"
)
_SAMPLE = re.compile(r"^(\d+):( *\d+):( *-?\d+)(?: +\d+)?$", re.MULTILINE)
# Starts like a sample, with its padding, but is not a complete one.
_DAMAGED_SAMPLE = re.compile(r"^\d+:(?: +\d+|\d{8,}):(?! *-?\d+(?: +\d+)?$).*", re.MULTILINE)
_FIELD_WIDTH = 8
_THREAD_COUNT = re.compile(r" (?:-[mMnNqrsuv]*t ?|--threads[ =])(\d{1,5})\b")
_THREAD_PER_CPU = re.compile(r" (?:-[mMnNqrsuv]*[SU]|--smp|--numa)")
# -N may end a cluster of the options that accept no value.
_NANOSECONDS = re.compile(r" (-[BCEfImMnPqQrRsSuUvwWxX]*N|--ns(e|ec|ecs)?\b)")
_INTERVAL = re.compile(r" (?:-[mMnNqrsSuv]*i ?|--interval[ =])(\d{1,9})\b")
# No thread wakes from a sleep faster than this.
_MIN_LATENCY_NS = 200
# No thread's minimum latency reaches the longest tick period of a kernel.
_LONGEST_TICK_US = 10_000
# The live summary and the samples are printed every 10 ms, by a thread that load may delay.
_LAG_NS = 1_000_000 * US
_DEFAULT_INTERVAL_NS = 1000 * US


class _Thread(Struct, frozen=True):
    """The statistics of one thread, in the file's unit."""

    index: int
    cycles: int
    min: int
    mean: float
    max: int
    buckets: dict[int, int] = {}
    overflows: int | None = None


def parse_output(text: str, unit_option: Unit | None, json_result: Result | None) -> Result | None:
    """Return the cyclictest result in `text`, or None if there is none or it is the same run as `json_result`."""
    summaries = _find_last_summaries(text)
    histogram, samples, summary = _read_histogram(text), _read_samples(text), list(map(_read_summary, summaries))
    if not (threads := histogram or samples or summary):
        return None
    command = find_command(text, "cyclictest")
    stated = _find_stated_unit(command, summaries)
    if stated and unit_option and stated != unit_option:
        raise UnitContradicted(f"its command line or its summary's columns show {stated}, but --unit is {unit_option}")
    intervals = {int(line["interval"]) * US for line in summaries}
    period = parse_interval_ns(command) if not intervals else min(intervals) if len(intervals) == 1 else None
    if json_result:
        scale = SCALES[stated] if stated else json_result.source.resolution_ns
    else:
        scale = SCALES[stated or unit_option or _infer_unit(threads)]
    final, sampled, summarised = (
        [_make_thread_column(thread, scale) for thread in part] for part in (histogram, samples, summary)
    )
    lag = _LAG_NS // max(min(intervals, default=period or _DEFAULT_INTERVAL_NS), US)
    if json_result:
        _check_one_run(json_result.columns, [(final, None), (sampled, lag), (summarised, lag)])
        return None
    # -v may end before it has printed the last cycles, which the summary of -q counts.
    columns = max(final or summarised, final or sampled, key=lambda part: sum(column.cycles for column in part))
    _check_one_run(columns, [(sampled, lag), (summarised, lag)])
    if sampled and not final:
        columns = [_merge_samples(*pair) for pair in zip(columns, sampled, strict=True)]
    layout: Literal["histogram", "samples", "summary"] = "histogram" if final else "samples" if sampled else "summary"
    source = Source(
        tool="cyclictest",
        layout=layout,
        resolution_ns=scale,
        command=command,
        period_ns=period,
        conditions=_read_conditions(text, summaries),
    )
    return Result(source, tuple(columns), truncation=_describe_missing_threads(text, command, threads))


def _read_conditions(text: str, summaries: Sequence[re.Match[str]]) -> dict[str, str]:
    policy = re.search(r"policy: *([a-z/]+):", text)
    priorities = sorted({int(line["priority"]) for line in summaries})
    conditions = {"policy": policy[1] if policy else "", "priority": ", ".join(map(str, priorities))}
    return {name: value for name, value in conditions.items() if value}


def _describe_missing_threads(text: str, command: str | None, threads: Sequence[_Thread]) -> str | None:
    """Return a message if `text` or `command` shows more threads than `threads`, which are numbered from 0."""
    counts = [thread.index + 1 for thread in threads]
    counts += [int(index) + 1 for index in re.findall(r"^(?:# )?Thread (\d{1,5})(?::| Interval)", text, re.MULTILINE)]
    counts += [len(ids.split()) for ids in re.findall(r"# Thread Ids:([ \d]+)", text)]
    if command and not _THREAD_PER_CPU.search(command):
        counts += map(int, _THREAD_COUNT.findall(command)[-1:])
    return f"it has results for {len(threads)} of {max(counts)} threads" if max(counts) > len(threads) else None


def _check_one_run(final_columns: Sequence[Column], parts: Sequence[tuple[Sequence[Column], int | None]]) -> None:
    """Raise ValueError unless each of `parts` is from the same run as `final_columns`.

    Each part is paired with the number of cycles by which it may lag behind the end of the run, or None if it is final.
    """
    for part, lag in parts:
        if not part:
            continue
        if [column.name for column in part] != [column.name for column in final_columns] or not all(
            map(_is_earlier_state, part, final_columns, strict=True)
        ):
            raise ValueError(MULTIPLE_RUNS_MESSAGE)
        lag_cycles = max(end.cycles - column.cycles for column, end in zip(part, final_columns, strict=True))
        # With -M the screen is drawn only for a new maximum, however long ago that was.
        has_worst = max(column.max or 0 for column in part) == max(column.max or 0 for column in final_columns)
        if lag_cycles and (lag is None or (lag_cycles > lag and not has_worst)):
            raise ValueError(MULTIPLE_RUNS_MESSAGE)


def _is_earlier_state(earlier_column: Column, end: Column) -> bool:
    """Return whether one thread can have had the statistics of `earlier_column`, and later those of `end`."""
    if earlier_column.cycles >= end.cycles:
        return (earlier_column.cycles, earlier_column.min, earlier_column.max) == (end.cycles, end.min, end.max)
    bucket_ends = end.histogram.upper_ns
    return all(
        (end.min or 0) <= value <= (end.max or 0)
        and (value in bucket_ends or value > max(bucket_ends, default=-1) or end.lost)
        for value in (earlier_column.min, earlier_column.max)
        if value is not None
    )


def _merge_samples(end: Column, sampled: Column) -> Column:
    # Only the last few can be missing, and a summary has no rows to check them against.
    if (lost := end.cycles - sampled.cycles) > sampled.cycles:
        raise ValueError(MULTIPLE_RUNS_MESSAGE)
    return replace(end, histogram=sampled.histogram, overflows=0, lost=lost) if lost else sampled


def parse_interval_ns(command: str | None) -> int | None:
    """Return the first thread's interval from `command`. With a histogram, every thread has the same interval."""
    match = _INTERVAL.search(command or "")
    return int(match[1]) * US if match else None


def _make_thread_column(thread: _Thread, scale: int) -> Column:
    stated = thread.min, thread.mean, thread.max
    return make_column(f"thread {thread.index}", scale, thread.cycles, stated, thread.buckets.items(), thread.overflows)


def _find_stated_unit(command: str | None, summaries: Sequence[re.Match[str]]) -> Unit | None:
    """Return the unit that `command` or the layout of `summaries` shows, or None.

    The summary pads two fields to 8 columns for nanoseconds, and to 5 otherwise. Forks such as Xenomai's pad every
    field to 8 columns in both units, so only the upstream layout shows nanoseconds.
    """
    # A shell's variable may contain more options.
    is_literal = command is not None and not re.search("[$`]", command)
    command_unit: Unit | None = "ns" if _NANOSECONDS.search(command or "") else "us" if is_literal else None
    for line in summaries:
        if len(line["max"]) == 8 and line["max"].startswith("  "):
            widths = len(line["act"]), len(line["mean"])
            if min(widths) < 8:
                return "us"
            is_upstream = len(line["min"]) == 7 and not line["interval"].startswith(" ")
            is_padded = line["act"].startswith(" ") or line["mean"].startswith(" ")
            if is_upstream and is_padded and int(line["cycles"]) and int(line["min"]) >= _MIN_LATENCY_NS:
                if command_unit == "us":
                    raise UnitContradicted("its summary's columns show ns, and its command line has no -N")
                return "ns"
    return command_unit


def _infer_unit(threads: Sequence[_Thread]) -> Unit:
    minimum = min((thread.min for thread in threads if thread.cycles), default=0)
    if minimum < _MIN_LATENCY_NS:
        return "us"
    if minimum >= _LONGEST_TICK_US:
        return "ns"
    raise UnitUnknown(f"its minimum latency, {minimum}, could be microseconds or nanoseconds, and it states no unit")


def _find_last_summaries(text: str) -> list[re.Match[str]]:
    """Return each thread's last summary line. Without -q, cyclictest prints the summary repeatedly."""
    last: dict[int, re.Match[str]] = {}
    is_redrawn = False
    for start in re.finditer(r"T: *\d+ +\(.*", text):
        if not (line := _SUMMARY.match(start[0])):
            raise ValueError(f"the line {start[0][:100]!r} is truncated or damaged")
        # A copy from a web page may have lost the padding of every field, but not of the maximum alone.
        is_exact = len(line["min"]) == 7 and len(line["act"]) == len(line["mean"]) in (5, _FIELD_WIDTH)
        is_last = start.end() == len(text) and line["min"].startswith("  ")
        if len(line["max"]) < _FIELD_WIDTH and (is_exact or is_last):
            raise ValueError(f"the line {start[0][:100]!r} is truncated")
        if earlier := last.get(int(line["thread"])):
            has_decreased = any(int(line[name]) < int(earlier[name]) for name in ("cycles", "max"))
            # In a container, each run has the same thread ids.
            is_other_run = int(line["min"]) > int(earlier["min"]) or any(
                line[key] != earlier[key] for key in ("tid", "interval")
            )
            if has_decreased or (is_other_run and int(earlier["cycles"])):
                raise ValueError(MULTIPLE_RUNS_MESSAGE)
            is_redrawn = True
        elif is_redrawn:
            raise ValueError(MULTIPLE_RUNS_MESSAGE)
        last[int(line["thread"])] = line
    # A live screen has the first heading, and the answer to SIGUSR1 the second. Without them, each is a run's end.
    if is_redrawn and "policy:" not in text and "current status:" not in text:
        raise ValueError(MULTIPLE_RUNS_MESSAGE)
    return [last[thread] for thread in sorted(last)]


def _read_summary(line: re.Match[str]) -> _Thread:
    # A live screen is printed without a lock, so Act may be one cycle newer than Max.
    maximum = max(int(line["max"]), int(line["act"]))
    return _Thread(int(line["thread"]), int(line["cycles"]), int(line["min"]), int(line["mean"]), maximum)


def _read_samples(text: str) -> list[_Thread]:
    latency_counts: dict[int, Counter[int]] = defaultdict(Counter)
    expected: Counter[int] = Counter()
    if damaged := _DAMAGED_SAMPLE.search(text):
        raise ValueError(f"the line {damaged[0][:100]!r} is truncated or damaged")
    for line in _SAMPLE.finditer(text):
        # A time of day has the same format, without the padding.
        if " " not in line[0] and len(line[2]) < 8:
            continue
        is_padded = len(line[2]) == _FIELD_WIDTH and line[2].startswith(" ")
        # Without padding, only a newline shows that the last value has all its digits.
        is_unterminated = line.end() == len(text) and not (len(line[3]) == _FIELD_WIDTH and line[3].startswith(" "))
        if is_unterminated or (is_padded and len(line[3]) < _FIELD_WIDTH):
            raise ValueError(f"the line {line[0]!r} is truncated")
        thread, cycle = int(line[1]), int(line[2])
        if cycle != expected[thread]:
            raise ValueError(f"thread {thread} has cycle {cycle} where cycle {expected[thread]} is expected")
        expected[thread] += 1
        latency_counts[thread][int(line[3])] += 1
    threads = []
    for thread, values in sorted(latency_counts.items()):
        mean = sum(value * count for value, count in values.items()) / expected[thread]
        threads.append(_Thread(thread, expected[thread], min(values), mean, max(values), values, 0))
    return threads


def _read_histogram(text: str) -> list[_Thread]:
    """Parse the histogram. Versions up to 2.5 print every row and a total; later ones omit empty rows and the total."""
    head = find_unique_match(r"# Histogram$", text)
    names = ("Total", "Min Latencies", "Avg Latencies", "Max Latencies", "Histogram Overflows")
    lines = {name: find_unique_match(rf"^# {name}:(.*)", text) for name in names}
    if not head and not any(lines[name] for name in names[1:]):
        return []

    def parse_footer(name: str, widths: Sequence[int]) -> list[int]:
        if not (line := lines[name]):
            raise ValueError(f"the histogram has no `# {name}:` line below it")
        return parse_integers(line[1], widths, f"`# {name}:`")

    minimum = parse_footer("Min Latencies", ())
    # -H adds a column for all threads together, to every line but the minimum and the mean.
    widths = len(minimum), len(minimum) + 1
    means, maximum, overflows = (
        parse_footer(names[2], widths[:1]),
        parse_footer(names[3], widths),
        parse_footer(names[4], widths),
    )
    end = min(line.start() for line in lines.values() if line)
    rows = [
        (int(row[1]), parse_integers(row[2], (len(maximum),), f"row {row[1]}") if row[2].strip("0 \t") else None)
        for row in ROW.finditer(text, head.end() if head else 0, end)
    ]
    check_ascending([value for value, _ in rows])
    nonempty_rows = [(value, counts) for value, counts in rows if counts]
    totals = parse_footer("Total", widths) if lines["Total"] else None
    if max(maximum[len(minimum) :], default=0) > max(maximum[: len(minimum)], default=0):
        raise ValueError("the maximum of all threads is above the maximum of each")
    threads = []
    for index in range(len(minimum)):
        buckets = {value: counts[index] for value, counts in nonempty_rows if counts[index]}
        counted = sum(buckets.values())
        if totals and totals[index] != counted:
            raise ValueError(f"the rows of thread {index} add up to {counted:,}, but its total is {totals[index]:,}")
        if (buckets and min(buckets) != minimum[index]) or (
            not overflows[index] and max(buckets, default=0) != maximum[index]
        ):
            raise ValueError(f"the rows of thread {index} do not span its minimum and its maximum")
        if overflows[index] and rows and maximum[index] <= rows[-1][0]:
            raise ValueError(f"thread {index} has overflows, but its maximum lies within the histogram")
        cycles = counted + overflows[index]
        threads.append(_Thread(index, cycles, minimum[index], means[index], maximum[index], buckets, overflows[index]))
    return threads
