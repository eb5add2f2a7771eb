"""A report for the terminal. rich receives only Text objects, so that users' text is never parsed as markup."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from partitioner.model.units import format_time
from partitioner.report.comparison import HEADLINE_STATISTICS, MEASURES, Comparison, get_worst_statistic
from partitioner.report.render import tables
from partitioner.report.types import LoopReport, RunReport

_BIN_EDGES_NS = (0, *(step * 10**power for power in range(1, 17) for step in (1, 2, 5)))
_MAX_BAR_WIDTH = 40
_GAP = 2
# A longer token is a hash or a path and not a quantity, so it may be folded.
_MAX_TOKEN_WIDTH = 14


def render_report(report: Comparison) -> Iterator[RenderableType]:
    for arm in report.arms:
        if len(arm.runs) > 1:
            yield Text(f"{arm.name}: the worst of {len(arm.runs)} repeats", "dim")
        yield from _render_run(
            max(report.get_arm_runs(arm), key=lambda run: get_worst_statistic(run, "wakeup_ns", "max") or 0)
        )
    if len(report.runs) > 1:
        yield from _render_comparison(report)
    if results := tables.find_published_results(report):
        yield Text(f"For context, from {report.published.source}: {report.published.conditions}.", "dim")
        yield from _render_table(tables.build_published_table(results))
    yield Text(tables.NO_GUARANTEE, "dim")
    yield Text()


def _render_run(report: RunReport) -> Iterator[RenderableType]:
    yield Text(tables.format_title(report), "bold")
    if report.representative is False:
        yield Text(f"Timing is {tables.NOT_REPRESENTATIVE}: the host is not known to be a physical machine.", "yellow")
    conditions = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, _GAP))
    for name, text in tables.describe_conditions(report):
        conditions.add_row(Text(name, "dim"), Text(text))
    yield conditions
    yield Text()
    if report.source:
        yield from _render_table(tables.build_thread_table(report))
        histogram_loops = [loop for loop in report.loops if loop.wakeup_histogram.counts]
        for loop in sorted(histogram_loops, key=lambda loop: -(loop.wakeup_ns.max or 0))[:1]:
            yield from _render_histogram(
                report, loop, f" of the worst, {loop.name}" if len(histogram_loops) > 1 else ""
            )
        return
    for loop in report.loops:
        yield Text(tables.format_counts(loop), "bold red" if loop.missed else "bold")
        if loop.cycles:
            yield from _render_table(tables.build_loop_table(loop, report.representative))
            yield from _render_worst_cycles(loop)
            yield from _render_histogram(report, loop, "")
    if report.fieldbus:
        yield from _render_table(tables.build_fieldbus_table(report.fieldbus, report.representative))


def _render_comparison(report: Comparison) -> Iterator[RenderableType]:
    yield Text("Comparison", "bold")
    if len(report.arms) < len(report.runs):
        yield Text(tables.METHOD, "dim")
    for measure in MEASURES:
        if any(getattr(arm, measure) for arm in report.arms):
            yield from _render_table(tables.build_arm_table(report, measure, HEADLINE_STATISTICS))
            yield from _render_table(tables.build_ratio_table(report, measure, HEADLINE_STATISTICS))
    if report.differing_conditions:
        yield Text("Conditions that differ", "bold")
        yield from _render_table(tables.build_difference_table(report, report.differing_conditions))
    if report.differing_settings:
        yield Text(f"Settings of the plans that differ: {len(report.differing_settings)}; --html lists them.", "dim")


def _render_table(content: tables.Table) -> Iterator[RenderableType]:
    if content.rows:
        yield _FittedTable(content)


class _FittedTable:
    """Splits a table that is wider than the terminal into several, so that no number wraps."""

    def __init__(self, content: tables.Table) -> None:
        self._content = content
        self._columns = list(zip(content.head, *content.rows, strict=True))
        self._minimum_widths = list(map(self._get_minimum_width, range(len(self._columns))))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        groups = [[0]]
        for index in range(1, len(self._columns)):
            if len(groups[-1]) > 1 and self._get_spare_width([*groups[-1], index], options.max_width) < 0:
                groups.append([0])
            groups[-1].append(index)
        for indices in groups:
            yield self._build_table(indices, options.max_width)
            yield Text()

    def _get_minimum_width(self, index: int) -> int:
        if index not in self._content.text_columns:
            return self._get_natural_width(index)
        longest_token = max((cell_len(token) for cell in self._columns[index] for token in cell.split()), default=1)
        return min(longest_token, _MAX_TOKEN_WIDTH)

    def _get_natural_width(self, index: int) -> int:
        return max(1, *(cell_len(line) for cell in self._columns[index] for line in cell.split("\n")))

    def _get_spare_width(self, indices: list[int], width: int) -> int:
        return width - sum(self._minimum_widths[index] + _GAP for index in indices) + _GAP

    def _build_table(self, indices: list[int], width: int) -> Table:
        """Build the columns `indices`. Numbers get full width; text shares the rest of `width`, narrowest first."""
        widths = {index: self._minimum_widths[index] for index in indices}
        spare_width = max(self._get_spare_width(indices, width), 0)
        text_indices = sorted(set(indices) & set(self._content.text_columns), key=self._get_natural_width)
        for position, index in enumerate(text_indices):
            allotted_width = spare_width // (len(text_indices) - position)
            extra_width = min(self._get_natural_width(index) - widths[index], allotted_width)
            widths[index] += extra_width
            spare_width -= extra_width
        table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, _GAP, 0, 0))
        for index in indices:
            title = Text(self._content.head[index])
            if index in text_indices:
                table.add_column(title, max_width=widths[index], overflow="fold")
            else:
                table.add_column(title, justify="right", no_wrap=True)
        for row in self._content.rows:
            table.add_row(*(Text(row[index]) for index in indices))
        return table


def _render_worst_cycles(loop: LoopReport) -> Iterator[RenderableType]:
    if any(cycle.cause for cycle in loop.worst):
        yield from _render_table(tables.build_worst_cycle_table(loop, 5))
        return
    for cycle in loop.worst[:1]:
        delays = f"woke {format_time(cycle.wakeup_ns)} late and ran for {format_time(cycle.execution_ns)}"
        yield Text(f"worst cycle: {tables.format_release_time(loop, cycle)}, {delays}")
        yield Text()


def _render_histogram(report: RunReport, loop: LoopReport, title_suffix: str) -> Iterator[RenderableType]:
    rows: Counter[int] = Counter()
    for upper, count in zip(loop.wakeup_histogram.upper_ns, loop.wakeup_histogram.counts, strict=True):
        # An imported latency of 0 stands for any latency below the tool's resolution.
        rows[bisect_right(_BIN_EDGES_NS, max(upper, report.source.resolution_ns - 1 if report.source else 0))] += count
    span = range(min(rows, default=0), max(rows, default=-1) + 1)
    bars = [(f"< {format_time(_BIN_EDGES_NS[row])}", rows[row]) for row in span]
    bars += [("overflows", loop.overflows)] if loop.overflows else []
    warning = tables.format_warning(report.representative)
    yield Text(f"{report.facts['measures']}{title_suffix}, cycles on a log scale{warning}", "dim")
    yield _Bars(bars)
    yield Text()


class _Bars:
    """A label, a count and a bar in each row. Only the bars shrink to fit the terminal."""

    def __init__(self, bars: list[tuple[str, int]]) -> None:
        self._bars = bars

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        max_count = max((count for _, count in self._bars), default=0)
        label_width, count_width = max((len(label) for label, _ in self._bars), default=0), len(f"{max_count:,}")
        bar_width = min(_MAX_BAR_WIDTH, options.max_width - label_width - count_width - 2 * _GAP)
        for label, count in self._bars:
            bar = "█" * math.ceil(bar_width * math.log1p(count) / (math.log1p(max_count) or 1))
            yield Text.assemble(f"{label:>{label_width}}  {count:>{count_width},}  ", (bar, "cyan"))
