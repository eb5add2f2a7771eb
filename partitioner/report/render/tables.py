"""A report's tables as plain text, which the terminal and the HTML page lay out."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from partitioner.model.cpus import format_cpus
from partitioner.model.units import SECOND, format_size, format_time
from partitioner.report.comparison import MEASURES, STATISTICS, Arm, Comparison, Estimate
from partitioner.report.conditions import replace_unprintable
from partitioner.report.intervals import Interval
from partitioner.report.published import Pair, Published
from partitioner.report.types import BusReport, Figures, LoopReport, RunReport
from partitioner.runs.format import Cycle, LoadProof, Run
lazy from partitioner.report.fieldbus import get_counts_by_direction

NOT_REPRESENTATIVE = "not representative"
NO_GUARANTEE = "An observed maximum is no guarantee."
METHOD = (
    "Each run counts once, with its worst loop. Across repeats: the geometric mean, and in brackets its 95 % "
    "confidence interval. Mean of max averages the repeats' maxima; worst is the longest cycle of any repeat."
)
_COLUMNS = ("min", "mean", "p50", "p99", "p99.9", "p99.99", "max")
_ABSENT = "-"

Row = tuple[str, ...]


class Table(Struct, frozen=True):
    """A table whose first column labels the rows."""

    head: Row
    rows: tuple[Row, ...]
    text_columns: tuple[int, ...] = (0,)
    """The indices of the text columns. The others contain numbers."""


def format_warning(representative: bool | None) -> str:
    return f" ({NOT_REPRESENTATIVE})" if representative is False else ""


def format_title(report: RunReport) -> str:
    if not (run := report.conditions):
        return f"{report.path}: {report.facts['tool']}, {report.facts['measures']}"
    state = "" if run.state == "complete" else f" ({report.facts['state']})"
    location = f"{replace_unprintable(run.vm or 'bare metal')} on host CPU {format_cpus(run.host_cpus)}"
    return f"{report.path}: {location}, {format_time(run.duration_ns)}{state}"


def describe_conditions(report: RunReport) -> list[tuple[str, str]]:
    pairs = _describe_run(report, report.conditions) if report.conditions else _describe_import(report)
    return [(name, replace_unprintable(text)) for name, text in pairs]


def format_counts(loop: LoopReport) -> str:
    missed = f"{loop.missed:,} missed ({loop.skipped:,} skipped)"
    caution = "; the mean and the percentiles omit the skipped releases" if loop.skipped else ""
    return f"{loop.name}: {loop.cycles:,} cycles, {missed}, {loop.lost_samples:,} samples lost{caution}"


def build_loop_table(loop: LoopReport, representative: bool | None) -> Table:
    measures = ("wake-up", loop.wakeup_ns), ("execution", loop.execution_ns), ("period", loop.period_ns)
    rows = [(name, *_format_statistics(statistics)) for name, statistics in measures]
    if loop.hardware:
        rows.append(("cache misses", *map(_format_number, astuple(loop.hardware.cache_misses))))
        rows.append(
            ("IPC", _ABSENT, _ABSENT if loop.hardware.ipc is None else f"{loop.hardware.ipc:.2f}", *[_ABSENT] * 5)
        )
    return Table((format_warning(representative).strip(), *_COLUMNS), tuple(rows))


def build_fieldbus_table(bus: BusReport, representative: bool | None) -> Table:
    rows = tuple((name, *_format_statistics(statistics)) for name, (statistics, _) in bus.measures.items())
    return Table((f"fieldbus{format_warning(representative)}", *_COLUMNS), rows)


def build_thread_table(report: RunReport) -> Table:
    """Return the table of an imported result, which has one measure and often many threads."""
    rows: list[Row] = []
    for loop in report.loops:
        rows.append(
            (loop.name, f"{loop.cycles:,}", _format_number(loop.overflows), *_format_statistics(loop.wakeup_ns))
        )
        rows += [(f"  at {name}", "", "", *_format_statistics(statistics)) for name, statistics in loop.stages.items()]
    return Table((format_warning(report.representative).strip(), "cycles", "overflows", *_COLUMNS), tuple(rows))


def build_worst_cycle_table(loop: LoopReport, max_rows: int) -> Table:
    rows = (
        (
            format_release_time(loop, cycle),
            _format_optional_time(cycle.wakeup_ns),
            _format_optional_time(cycle.execution_ns),
            f"{cycle.skipped:,}",
            describe_cause(cycle),
        )
        for cycle in loop.worst[:max_rows]
    )
    return Table(("worst cycles", "woke late by", "ran for", "skipped", "cause"), tuple(rows), (0, 4))


def format_release_time(loop: LoopReport, cycle: Cycle) -> str:
    return f"at {(cycle.release_ns - loop.first_release_ns) / SECOND:.3f} s{' (injected)' if cycle.injected else ''}"


def describe_cause(cycle: Cycle) -> str:
    if not cycle.cause:
        return "not examined"
    method = " (from an intrusive trace)" if cycle.cause.method == "trace" else ""
    return replace_unprintable(f"{cycle.cause.kind}: {cycle.cause.detail}{method}")


def format_common_warning(report: Comparison) -> str:
    return format_warning(any(arm.representative is not False for arm in report.arms))


def format_arm_names(report: Comparison) -> tuple[str, ...]:
    """Return each arm's name with its state, and with its warning unless all arms share it."""
    common_warning = format_common_warning(report)

    def format_name(arm: Arm) -> str:
        state = report.runs[arm.runs[0]].facts.get("state", "complete")
        arm_warning = "" if common_warning else format_warning(arm.representative)
        return arm.name + ("" if state == "complete" else f" ({state})") + arm_warning

    return tuple(map(format_name, report.arms))


def build_arm_table(report: Comparison, measure: str, statistics: Sequence[str]) -> Table:
    rows = []
    for label, arm in zip(format_arm_names(report), report.arms, strict=True):
        estimates: dict[str, Estimate] = getattr(arm, measure)
        cells = (_format_interval(estimates[name].mean) if name in estimates else _ABSENT for name in statistics)
        # A mean of maxima must not hide the worst of them.
        worst = _format_optional_time(max(estimates["max"].runs)) if "max" in estimates else _ABSENT
        rows.append((label, str(len(arm.runs)), _format_number(arm.missed), *cells, worst))
    has_repeats = len(report.arms) < len(report.runs)
    titles = ("mean of max" if has_repeats and name == "max" else STATISTICS[name] for name in statistics)
    head = (MEASURES[measure] + format_common_warning(report), "runs", "missed", *titles, "worst")
    width = len(head) if has_repeats else -1
    return Table(head[:width], tuple(row[:width] for row in rows))


def build_ratio_table(report: Comparison, measure: str, statistics: Sequence[str]) -> Table:
    """Return the ratios of `measure`. A baseline that all rows share is in the header, otherwise in a column."""
    labels = dict(zip((arm.name for arm in report.arms), format_arm_names(report), strict=True))
    pairs = [pair for pair in report.ratios if getattr(pair, measure)]
    baselines = {labels[pair.baseline] for pair in pairs}
    cells = [tuple(_format_ratio(getattr(pair, measure).get(name)) for name in statistics) for pair in pairs]
    titles = tuple(STATISTICS[name] for name in statistics)
    if len(baselines) == 1:
        head = f"{MEASURES[measure]} against {baselines.pop()}{format_common_warning(report)}"
        return Table((head, *titles), tuple((labels[pair.arm], *row) for pair, row in zip(pairs, cells, strict=True)))
    rows = tuple((labels[pair.arm], labels[pair.baseline], *row) for pair, row in zip(pairs, cells, strict=True))
    return Table((MEASURES[measure] + format_common_warning(report), "against", *titles), rows, (0, 1))


def build_difference_table(report: Comparison, differing: dict[str, tuple[str, ...]]) -> Table:
    """Return `differing` with a column for each arm, or transposed if there are many arms."""
    head = ("", *(arm.name for arm in report.arms))
    grid = [head, *((name, *values) for name, values in differing.items())]
    if len(report.arms) > max(len(differing), 4):
        grid = list(zip(*grid, strict=True))
    return Table(grid[0], tuple(grid[1:]) if differing else (), tuple(range(len(grid[0]))))


def build_published_table(results: Sequence[Published]) -> Table:
    def format_pair(statistics: Pair) -> str:
        return f"{_format_optional_time(statistics.mean)} / {_format_optional_time(statistics.max)}"

    rows = (
        (
            result.processor,
            format_pair(result.cyclictest),
            format_pair(result.rtcp_af_xdp),
            format_pair(result.rtcp_dpdk),
        )
        for result in results
    )
    return Table(("mean / max", "cyclictest at 250 us", "RTCP at 125 us, AF_XDP", "RTCP at 100 us, DPDK"), tuple(rows))


def find_published_results(report: Comparison) -> list[Published]:
    """Return the published results for the processors that the runs of `report` used."""
    brands = {run.facts.get("processor") for run in report.runs}
    return [result for result in report.published.results if any(map(result.matches_brand, brands))]


def _describe_run(report: RunReport, run: Run) -> Iterator[tuple[str, str]]:
    loop, agent = run.loop, run.agent
    if run.trial:
        yield "experiment", f"{run.trial.experiment}, arm {run.trial.arm}, repeat {run.trial.repeat}"
    timing = f"period {format_time(loop.period_ns)}, deadline {format_time(loop.deadline_ns)}, wake {loop.wake}"
    span = f" over {format_size(loop.span_bytes)}" if loop.span_bytes else ""
    built_in = f"{timing}, working set {format_size(loop.working_set_bytes)}{span}"
    yield "loop", f"user task: {report.facts['own loops']}" if "own loops" in report.facts else built_in
    if run.stall_ns:
        yield "stall", f"{format_time(run.stall_ns)}, injected"
    if run.intrusive:
        yield "trace", "intrusive: tracing the host's kernel itself delays the loop"
    if "processor" in report.facts:
        yield "machine", report.facts["processor"]
    preemption = "PREEMPT_RT" if agent.preempt_rt else "not PREEMPT_RT"
    isolation = f"isolated CPUs {agent.isolated or 'none'}"
    yield "kernel", f"{agent.kernel}, {preemption}, clocksource {agent.clocksource or 'unknown'}, {isolation}"
    yield "load", f"{_describe_load(run)}; not tried: {', '.join(report.loads_not_tried)}"
    yield "audit", report.facts["audit"] if run.audit_before else "none: no plan was applied"
    yield "fieldbus", run.fieldbus or "not tested: this run measures the timer alone"
    if bus := report.fieldbus:
        yield from (
            (name, counts.describe()) for name, counts in get_counts_by_direction(bus.sensor, bus.exchanges).items()
        )
        yield "timestamps", f"{bus.hardware_stamped:,} of {bus.timed:,} local timestamps come from the port's PHC"
    for phase, audit in (("before", run.audit_before), ("after", run.audit_after)):
        for name, clock in audit.clocks.items() if audit else ():
            yield f"{name} {phase}", clock.describe()


def _describe_import(report: RunReport) -> Iterator[tuple[str, str]]:
    assert report.source
    yield "read as", f"{report.source.layout}, in steps of {report.facts['resolution']}"
    if report.source.command:
        yield "command", report.source.command
    names = ("state", "period", "kernel", "PREEMPT_RT", "load")
    yield from ((name, report.facts[name]) for name in names if name in report.facts)
    is_export = "load" in report.facts
    yield "unknown", "execution time" if is_export else "the machine, its load and tuning, deadlines and execution time"


def _describe_load(run: Run) -> str:
    if not run.load:
        return "none"
    used = (f"{_describe_work(proof)} in {proof.where}" for proof in run.load_proof)
    return f"{replace_unprintable(run.load_command or run.load)} ({', '.join(used) or 'unproven'})"


def _describe_work(proof: LoadProof) -> str:
    if proof.reboots is not None:
        return f"reboots: {proof.reboots:,}"
    return f"{proof.cpu_ns / SECOND:.1f} s of CPU" if proof.bytes is None else format_size(proof.bytes)


def _format_optional_time(nanoseconds: float | None) -> str:
    return _ABSENT if nanoseconds is None else format_time(nanoseconds)


def _format_statistics(statistics: Figures) -> Iterator[str]:
    return map(_format_optional_time, astuple(statistics))


def _format_number(count: float | None) -> str:
    return _ABSENT if count is None else f"{count:,}"


def _format_interval(interval: Interval) -> str:
    if interval.low is None or interval.high is None:
        return _format_optional_time(interval.value)
    value, low, high = (
        _format_optional_time(float(f"{number:.3g}")) for number in (interval.value, interval.low, interval.high)
    )
    return f"{value}\n[{low}, {high}]"


def _format_ratio(ratio: Interval | None) -> str:
    if ratio is None:
        return _ABSENT
    return f"×{ratio.value:.3g}" + ("" if ratio.low is None else f"\n[{ratio.low:.3g}, {ratio.high:.3g}]")
