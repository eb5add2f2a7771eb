"""The data of a report's charts. plots.py draws them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from partitioner.model.units import SECOND, US, format_time
from partitioner.report.comparison import HEADLINE_STATISTICS, MEASURES, STATISTICS, Comparison, Estimate
from partitioner.report.render import tables
from partitioner.report.series import describe_frequency_source, group_seconds, read_frequencies, read_series
from partitioner.report.types import Figures, LoopReport, RunReport
from partitioner.runs.histogram import Histogram

Numbers = NDArray[Any]
Scale = Literal["latency", "share", "elapsed", "count", "frequency", "arms"]
Style = Literal["steps", "stairs", "line", "faint", "unknown", "crosses", "dots", "interval"]

_BINS_PER_DECADE = 16
_MAX_POINTS = 500
_MAX_NAMED_LOOPS = 8
_COUNTED_LABEL = "loops, counted"


class Line(Struct, frozen=True):
    colour: int
    style: Style
    x: Numbers
    y: Numbers


class Axis(Struct, frozen=True):
    label: str
    scale: Scale
    names: tuple[str, ...] = ()


_ELAPSED_AXIS = Axis("time into the run", "elapsed")


class Panel(Struct, frozen=True):
    x: Axis
    y: Axis
    lines: tuple[Line, ...]
    deadline_ns: int | None = None


class Chart(Struct, frozen=True, kw_only=True):
    name: str
    """The stem of its file names."""
    title: str
    caption: str
    panels: tuple[Panel, ...]
    """Stacked if their x axis is the elapsed time, and otherwise side by side."""
    legend: tuple[str, ...] = ()
    """One label for each colour."""
    wide: bool = False


class _Track(Struct, frozen=True):
    colour: int
    run: RunReport
    index: int

    @property
    def loop(self) -> LoopReport:
        return self.run.loops[self.index]

    @property
    def deadline_ns(self) -> int | None:
        if not (run := self.run.conditions):
            return None
        thread_deadlines = (thread.deadline_ns for thread in run.agent.threads[self.index :])
        return next(thread_deadlines, None) or run.loop.deadline_ns

    @property
    def resolution(self) -> int:
        return self.run.source.resolution_ns if self.run.source else 1


class _Distribution(Struct, frozen=True):
    track: _Track
    histogram: Histogram
    statistics: Figures
    overflows: int = 0
    with_deadline: bool = True


def build_charts(report: Comparison) -> list[Chart]:
    """Return the charts for which `report` has data. Each title has the warning, because a chart may be shown alone."""
    tracks, legend = _assign_tracks(report)
    wakeups = [
        _Distribution(track, track.loop.wakeup_histogram, track.loop.wakeup_ns, track.loop.overflows or 0)
        for track in tracks
    ]
    executions = [_Distribution(track, track.loop.execution_histogram, track.loop.execution_ns) for track in tracks]
    measure_name = " or ".join(dict.fromkeys(run.facts["measures"] for run in report.runs))
    charts = (
        *_build_comparison_charts(report),
        *_build_distribution_charts("wakeup", measure_name, wakeups, legend),
        *_build_time_series_charts(tracks, legend),
        *_build_frequency_charts(report, legend if len(report.runs) > 1 else ()),
        *_build_distribution_charts("execution", "execution time", executions, legend),
        *_build_fieldbus_charts(tracks, legend if len(report.runs) > 1 else ()),
    )
    return [replace(chart, title=chart.title + tables.format_common_warning(report)) for chart in charts]


def _assign_tracks(report: Comparison) -> tuple[list[_Track], tuple[str, ...]]:
    """Return one track per loop, and the legend. Each arm has a colour, or each loop if there is a single run."""
    if len(report.runs) == 1 and 1 < len((run := report.runs[0]).loops) <= _MAX_NAMED_LOOPS:
        return [_Track(index, run, index) for index in range(len(run.loops))], tuple(loop.name for loop in run.loops)
    tracks = [
        _Track(colour, run, index)
        for colour, arm in enumerate(report.arms)
        for run in report.get_arm_runs(arm)
        for index in range(len(run.loops))
    ]
    return tracks, tables.format_arm_names(report)


def _build_distribution_charts(
    name: str, measure_name: str, distributions: Sequence[_Distribution], legend: tuple[str, ...]
) -> Iterator[Chart]:
    if not (distributions := [distribution for distribution in distributions if distribution.histogram.counts]):
        return
    x, title = Axis(measure_name, "latency"), measure_name[0].upper() + measure_name[1:]
    edges = _compute_bin_edges(distributions)
    bins = Panel(
        x,
        Axis("share of cycles", "share"),
        tuple(_build_histogram_line(distribution, edges) for distribution in distributions),
    )
    caption = f"Bins are {_BINS_PER_DECADE} per decade, and no narrower than the data's resolution."
    yield Chart(name=f"{name}-histogram", title=f"{title}: histogram", caption=caption, panels=(bins,), legend=legend)
    lines = tuple(line for distribution in distributions for line in _build_tail_lines(distribution))
    deadlines = {
        distribution.track.deadline_ns if distribution.with_deadline else None for distribution in distributions
    }
    tail = Panel(x, Axis("share of cycles at least so long", "share"), lines, _select_deadline(deadlines, edges[-1]))
    caption = "Each curve ends at its longest cycle, and does not predict rarer ones."
    if any(distribution.overflows for distribution in distributions):
        caption += " Dotted: beyond the tool's histogram, only the count and the maximum are known."
    yield Chart(name=f"{name}-tail", title=f"{title}: tail", caption=caption, panels=(tail,), legend=legend)


def _build_fieldbus_charts(tracks: Sequence[_Track], legend: tuple[str, ...]) -> Iterator[Chart]:
    distributions: dict[str, list[_Distribution]] = defaultdict(list)
    for track in tracks:
        if track.run.fieldbus and not track.index:
            for name, (statistics, histogram) in track.run.fieldbus.measures.items():
                distributions[name].append(_Distribution(track, histogram, statistics, with_deadline=False))
    for name, measure_distributions in distributions.items():
        yield from _build_distribution_charts(name.replace(" ", "-"), name, measure_distributions, legend)


def _select_deadline(deadlines: set[int | None], max_latency_ns: float) -> int | None:
    """Return the common deadline, unless it is so far beyond `max_latency_ns` that it would compress the curves."""
    deadline = deadlines.pop() if len(deadlines) == 1 else None
    return deadline if deadline and deadline < 10 * max_latency_ns else None


def _compute_bucket_values(distribution: _Distribution) -> Numbers:
    """Return each bucket's latency. A logarithmic axis has no zero, so zero becomes half of the resolution."""
    minimum, maximum = (
        distribution.statistics.min or 0,
        math.inf if distribution.statistics.max is None else distribution.statistics.max,
    )
    values: Numbers = (
        np.array(distribution.histogram.upper_ns, float)
        .clip(minimum, maximum)
        .clip(min(distribution.track.resolution, US) / 2)
    )
    return values


def _compute_bin_edges(distributions: Sequence[_Distribution]) -> Numbers:
    """Return edges for all `distributions`, at multiples of the coarsest resolution so that rounding empties no bin."""
    step = max(distribution.track.resolution for distribution in distributions)
    ends = np.array([_compute_bucket_values(distribution)[[0, -1]] for distribution in distributions])
    low, high = ends[:, 0].min(), ends[:, 1].max()
    first, last = (math.floor(math.log10(value) * _BINS_PER_DECADE) for value in (low, high + step))
    edges = np.floor(10 ** (np.arange(first, last + 3) / _BINS_PER_DECADE) / step) * step
    return np.unique(np.append(np.where(edges, edges, min(low, step / 2)), max(edges[-1], high + step)))


def _build_histogram_line(distribution: _Distribution, edges: Numbers) -> Line:
    counts = np.histogram(
        _compute_bucket_values(distribution), edges, weights=np.array(distribution.histogram.counts, float)
    )[0]
    return Line(distribution.track.colour, "stairs", edges, counts / (counts.sum() + distribution.overflows))


def _build_tail_lines(distribution: _Distribution) -> Iterator[Line]:
    values, counts = _compute_bucket_values(distribution), np.array(distribution.histogram.counts, float)
    total = counts.sum() + distribution.overflows
    fractions = (np.cumsum(counts[::-1])[::-1] + distribution.overflows) / total
    # A histogram in nanoseconds has far more buckets than a picture has columns.
    indices = np.unique(np.round(np.log10(values) * _MAX_POINTS), return_index=True)[1]
    indices = np.union1d(indices, [len(values) - 1])
    yield Line(distribution.track.colour, "steps", values[indices], fractions[indices])
    if (maximum := distribution.statistics.max) and maximum > values[-1]:
        overflow_fraction = max(distribution.overflows, 1) / total
        x, y = [values[-1], values[-1], maximum], [fractions[-1], overflow_fraction, 1 / total]
        yield Line(distribution.track.colour, "unknown", np.array(x), np.array(y))


def _build_time_series_charts(tracks: Sequence[_Track], legend: tuple[str, ...]) -> Iterator[Chart]:
    directories = ((track, track.run.directory) for track in tracks)
    files = [(track, directory / f"series-{track.index}.npy") for track, directory in directories if directory]
    # Map one file at a time: each mapping uses a file descriptor, and an experiment's runs can exceed RLIMIT_NOFILE.
    if not (step := _compute_step_s(read_series(file) for _, file in files)):
        return
    lines: dict[str, list[Line]] = {"wakeup": [], "execution": [], "missed": []}
    for track, file in files:
        if not len(rows := read_series(file)):
            continue
        starts, x = group_seconds(rows["second"], step)
        cycles = np.maximum(np.add.reduceat(rows["cycles"], starts), 1)
        for name in ("wakeup", "execution"):
            maximum = np.maximum.reduceat(rows[f"{name}_max_ns"], starts)
            mean = np.add.reduceat(rows[f"{name}_sum_ns"], starts) / cycles
            lines[name] += [
                Line(track.colour, "line", x, maximum.clip(1)),
                Line(track.colour, "faint", x, mean.clip(1)),
            ]
        missed = np.add.reduceat(rows["missed"], starts)
        lines["missed"].append(Line(track.colour, "crosses", x[missed > 0], missed[missed > 0]))
    panels = [
        Panel(_ELAPSED_AXIS, Axis("wake-up", "latency"), tuple(lines["wakeup"])),
        Panel(_ELAPSED_AXIS, Axis("execution", "latency"), tuple(lines["execution"])),
    ]
    caption = f"The maximum (solid) and the mean (faint) of each {format_time(step * SECOND)}"
    if any(len(line.x) for line in lines["missed"]):
        panels.append(Panel(_ELAPSED_AXIS, Axis("missed", "count"), tuple(lines["missed"])))
        caption += ", and the deadlines missed in it."
    else:
        caption += ". No recorded cycle missed its deadline."
    yield Chart(name="over-time", title="Over time", caption=caption, panels=tuple(panels), legend=legend, wide=True)


def _build_frequency_charts(report: Comparison, legend: tuple[str, ...]) -> Iterator[Chart]:
    runs = [(colour, run) for colour, arm in enumerate(report.arms) for run in report.get_arm_runs(arm)]
    if not (step := _compute_step_s(read_frequencies(run) for _, run in runs)):
        return
    lines: dict[str, list[Line]] = defaultdict(list)
    for colour, run in runs:
        all_rows = read_frequencies(run)
        for source in np.unique(all_rows["source"]).tolist()[::-1]:
            rows = all_rows[all_rows["source"] == source]
            starts, x = group_seconds(rows["second"], step)
            high, low = np.maximum.reduceat(rows["high_khz"], starts), np.minimum.reduceat(rows["low_khz"], starts)
            name = describe_frequency_source(source) if source < 0 else _COUNTED_LABEL
            lines[name] += [Line(colour, "line", x, high), Line(colour, "faint", x, low)]
    panels = tuple(
        Panel(_ELAPSED_AXIS, Axis(name, "frequency"), tuple(source_lines)) for name, source_lines in lines.items()
    )
    caption = f"The highest (solid) and the lowest (faint) reading of each {format_time(step * SECOND)}."
    if _COUNTED_LABEL in lines:
        caption += " Counted: the clock cycles of a typical loop cycle over its execution time."
    if set(lines) - {_COUNTED_LABEL}:
        caption += " CPUs: the kernel's value, read once a second; that of an idle CPU is nominal."
    yield Chart(name="frequency", title="Frequency", caption=caption, panels=panels, legend=legend, wide=True)


def _compute_step_s(series: Iterable[Numbers]) -> int | None:
    """Return the number of seconds that one point covers, or None if `series` has no rows."""
    last = max((int(rows["second"].max()) for rows in series if len(rows)), default=None)
    return None if last is None else max(1, last // _MAX_POINTS + 1)


def _build_comparison_charts(report: Comparison) -> Iterator[Chart]:
    if len(report.runs) < 2:
        return
    arms = Axis("", "arms", tables.format_arm_names(report))
    caption = "A dot is one run, by its worst loop."
    if len(report.arms) < len(report.runs):
        caption += " A bar is the 95 % confidence interval of the repeats' geometric mean."
    for measure in MEASURES:
        panels = []
        for statistic in HEADLINE_STATISTICS:
            estimates = (getattr(arm, measure).get(statistic) for arm in report.arms)
            lines = tuple(
                line
                for row, estimate in enumerate(estimates)
                if estimate
                for line in _build_estimate_lines(row, estimate)
            )
            panels += [Panel(Axis(STATISTICS[statistic], "latency"), arms, lines)] if lines else []
        if panels:
            name, title = f"{measure.removesuffix('_ns')}-compared", f"{MEASURES[measure].capitalize()} compared"
            yield Chart(name=name, title=title, caption=caption, panels=tuple(panels), wide=True)


def _build_estimate_lines(row: int, estimate: Estimate) -> Iterator[Line]:
    mean = estimate.mean
    if mean.low and mean.high:
        yield Line(row, "interval", np.array([mean.low, mean.value, mean.high]), np.full(3, row))
    yield Line(row, "dots", np.array(estimate.runs).clip(1), np.full(len(estimate.runs), row))
