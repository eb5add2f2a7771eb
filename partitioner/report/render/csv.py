"""A report's numbers as CSV: a row for each observation, nanoseconds throughout, and an empty cell for null."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import astuple

from partitioner.measure.frequencies import FREQUENCY_ROW
from partitioner.report.comparison import MEASURES, Comparison
from partitioner.report.series import describe_frequency_source, read_frequencies, read_series
from partitioner.report.types import Figures, RunReport
from partitioner.runs.arrays import SECOND_ROW, Records

Rows = Iterator[Sequence[object]]

_RUN_COLUMNS = ("run", "arm", "representative")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_ROWS_PER_CHUNK = 4096


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    with io.TextIOWrapper(data := io.BytesIO(), newline="") as text:
        csv.writer(text).writerows(
            [_escape_formula(cell) if type(cell) is str else cell for cell in row] for row in rows
        )
        text.flush()
        return data.getvalue()


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with a quote if a spreadsheet would evaluate it. A negative number remains a number."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and not _NEGATIVE.fullmatch(cell) else cell


def generate_statistics_rows(report: Comparison) -> Rows:
    counts = ("cycles", "missed", "skipped", "lost_samples", "overflows")
    yield (*_RUN_COLUMNS, "loop", *counts, "measure", *(f"{name}_ns" for name in Figures.__struct_fields__))
    for run, run_cells in _iterate_runs(report):
        for loop in run.loops:
            measures = {run.facts["measures"]: loop.wakeup_ns}
            measures |= {f"latency at {name}": statistics for name, statistics in loop.stages.items()}
            measures |= {"execution time": loop.execution_ns, "period": loop.period_ns} if run.conditions else {}
            for name, statistics in measures.items():
                yield (*run_cells, loop.name, *(getattr(loop, field) for field in counts), name, *astuple(statistics))
        for name, (statistics, _) in run.fieldbus.measures.items() if run.fieldbus else ():
            yield (*run_cells, "fieldbus", *(None for _ in counts), name, *astuple(statistics))


def _generate_comparison_rows(report: Comparison) -> Rows:
    ends = ("value", "low", "high")
    yield (
        "arm",
        "representative",
        "runs",
        "measure",
        "figure",
        *(f"{end}_ns" for end in ends),
        "ratio",
        *(f"ratio_{end}" for end in ends[1:]),
        "baseline",
    )
    for arm in report.arms:
        for measure, name in MEASURES.items():
            for statistic, estimate in getattr(arm, measure).items():
                ratio = astuple(estimate.ratio) if estimate.ratio else (None,) * 3
                subject = arm.name, arm.representative, len(arm.runs), name, statistic
                yield (*subject, *astuple(estimate.mean), *ratio, arm.baseline)


def _generate_histogram_rows(report: Comparison) -> Rows:
    yield (*_RUN_COLUMNS, "loop", "measure", "upper_ns", "count")
    for run, run_cells in _iterate_runs(report):
        for loop in run.loops:
            measures = (run.facts["measures"], loop.wakeup_histogram), ("execution time", loop.execution_histogram)
            for name, histogram in measures:
                for bucket in zip(histogram.upper_ns, histogram.counts, strict=True):
                    yield (*run_cells, loop.name, name, *bucket)
        for name, (_, histogram) in run.fieldbus.measures.items() if run.fieldbus else ():
            for bucket in zip(histogram.upper_ns, histogram.counts, strict=True):
                yield (*run_cells, "fieldbus", name, *bucket)


def _generate_second_rows(report: Comparison) -> Rows:
    yield (*_RUN_COLUMNS, "loop", *(SECOND_ROW.names or ()))
    for run, run_cells in _iterate_runs(report):
        for index, loop in enumerate(run.loops):
            for row in _iterate_records(read_series(run.directory / f"series-{index}.npy")) if run.directory else ():
                yield (*run_cells, loop.name, *row)


def _generate_frequency_rows(report: Comparison) -> Rows:
    yield (*_RUN_COLUMNS, *(FREQUENCY_ROW.names or ()))
    for run, run_cells in _iterate_runs(report):
        for second, source, *ends in _iterate_records(read_frequencies(run)):
            yield (*run_cells, second, describe_frequency_source(source), *ends)


def _generate_condition_rows(report: Comparison) -> Rows:
    yield (*_RUN_COLUMNS, "condition", "value")
    for run, run_cells in _iterate_runs(report):
        yield from ((*run_cells, *pair) for pair in (*run.facts.items(), *run.settings.items()))


def _iterate_records(records: Records) -> Iterator[tuple[int, ...]]:
    """Yield `records` as tuples, in chunks: a week's rows as Python objects would need six times the memory."""
    for start in range(0, len(records), _ROWS_PER_CHUNK):
        yield from records[start : start + _ROWS_PER_CHUNK].tolist()


def _iterate_runs(report: Comparison) -> Iterator[tuple[RunReport, tuple[object, ...]]]:
    return ((run, (run.path, arm.name, run.representative)) for arm in report.arms for run in report.get_arm_runs(arm))


CSV_TABLES: Mapping[str, Callable[[Comparison], Rows]] = frozendict(
    {
        "figures": generate_statistics_rows,
        "comparison": _generate_comparison_rows,
        "histograms": _generate_histogram_rows,
        "seconds": _generate_second_rows,
        "frequency": _generate_frequency_rows,
        "conditions": _generate_condition_rows,
    }
)
