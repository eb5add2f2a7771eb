"""Computing the statistics of run directories and imported results."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from partitioner.agent.messages import Extent
from partitioner.measure.request import LOADS
from partitioner.model.finding import Finding, has_errors, make_warning
from partitioner.report.conditions import (
    collect_run_facts,
    collect_source_facts,
    read_audited_settings,
    replace_unprintable,
)
from partitioner.report.importers import import_result
from partitioner.report.importers.result import Column, Unit
from partitioner.report.inputs import find_inputs
from partitioner.report.limits import check_completeness, evaluate_audits, evaluate_loops, evaluate_omissions
from partitioner.report.types import BusReport, Figures, Hardware, Limits, LoopReport, Report, RunReport
from partitioner.runs.fieldbus import BusResult
from partitioner.runs.format import LoopResult, Pmu, Results, Run, read_run
from partitioner.runs.histogram import Histogram
lazy from partitioner.report.fieldbus import evaluate_fieldbus


def summarise_paths(paths: Sequence[Path], limits: Limits, unit: Unit | None = None) -> Report:
    """Summarise each run in `paths` separately, and evaluate it against `limits`.

    A path is a run directory, a directory of runs, or an imported result, for which `unit` is the user's `--unit`.
    """
    inputs, findings = find_inputs(paths)
    runs: dict[object, RunReport] = {}
    for path in inputs:
        fingerprint, run = _summarise_directory(path, limits) if path.is_dir() else _summarise_file(path, limits, unit)
        if (original := runs.setdefault(fingerprint, run)) is not run:
            message = f"{run.path} is a copy of {original.path}, and is counted once"
            findings.append(make_warning("run-duplicate", message, "remove the copy, or measure again for a repeat"))
    return Report(tuple(runs.values()), (*findings, *(finding for run in runs.values() for finding in run.findings)))


def _summarise_directory(path: Path, limits: Limits) -> tuple[object, RunReport]:
    """Also return a fingerprint that only copies of the run share, anonymised ones included."""
    run, results = read_run(path)
    report = summarise_run(path, run, results, limits)
    counters = tuple(loop.counters for loop in results.loops)
    # A copy with an error must not be dropped as a duplicate of one without.
    return (run.started, run.agent.boot_id, counters, has_errors(report.findings)), report


def _compute_statistics(histogram: Histogram, extent: Extent, count: int) -> Figures:
    """Return the statistics of `count` values. `extent` covers all of them, but `histogram` may omit lost samples."""
    if not count:
        return Figures()
    percentiles = _compute_percentiles(histogram, 0, count, extent.min, extent.max)
    return Figures(extent.min, round(extent.sum / count, 1), *percentiles, extent.max)


def _compute_percentiles(
    histogram: Histogram, overflows: int, count: int, minimum: int | None, maximum: int | None
) -> tuple[int | None, int | None, int | None, int | None]:
    histogram_count = histogram.total
    observed_count = histogram_count + overflows

    def compute_percentile(tail_divisor: int) -> int | None:
        rank = observed_count - observed_count // tail_divisor
        # At least one value must lie beyond the percentile, and the lost values alone must not fill that tail.
        if observed_count < tail_divisor or (count - observed_count) * tail_divisor >= count or rank > histogram_count:
            return None
        value = histogram.get_value_at_rank(rank)
        return max(minimum or 0, value if maximum is None else min(maximum, value))

    return compute_percentile(2), compute_percentile(100), compute_percentile(1000), compute_percentile(10000)


def summarise_run(path: Path, run: Run, results: Results, limits: Limits) -> RunReport:
    loops = tuple(_summarise_loop(f"loop {index}", loop) for index, loop in enumerate(results.loops))
    fieldbus_findings = evaluate_fieldbus(results.fieldbus.tally, limits.missed) if results.fieldbus else ()
    validity = (*check_completeness(run, results), *evaluate_audits(run))
    return RunReport(
        path=replace_unprintable(str(path)),
        quoted_path=quote(os.fsencode(path)),
        representative=run.representative,
        complete=run.state == "complete" and not any(finding.code == "run-incomplete" for finding in validity),
        loops=loops,
        conditions=run,
        facts=collect_run_facts(path, run),
        settings=read_audited_settings(path),
        loads_not_tried=tuple(load for load in LOADS if load != run.load),
        findings=_prefix_findings(path, (*run.findings, *evaluate_loops(loops, limits), *fieldbus_findings, *validity)),
        fieldbus=_summarise_bus(results.fieldbus),
    )


def _summarise_file(path: Path, limits: Limits, unit: Unit | None) -> tuple[object, RunReport]:
    result = import_result(path, unit)
    loops = tuple(map(_summarise_column, result.columns))
    omissions = evaluate_omissions(result, limits)
    return result.fingerprint, RunReport(
        path=replace_unprintable(str(path)),
        quoted_path=quote(os.fsencode(path)),
        representative=result.source.representative,
        complete=not (result.failure or result.truncation),
        loops=loops,
        source=result.source,
        facts=collect_source_facts(result.source, len(loops)),
        findings=_prefix_findings(path, (*evaluate_loops(loops, limits), *omissions)),
    )


def _prefix_findings(path: Path, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(
        Finding(finding.code, finding.severity, replace_unprintable(f"{path}: {finding.message}"), finding.remedy)
        for finding in findings
    )


def _summarise_loop(name: str, loop: LoopResult) -> LoopReport:
    counters = loop.counters
    return LoopReport(
        name=name,
        cycles=counters.cycles,
        missed=counters.missed,
        skipped=counters.skipped,
        lost_samples=max(counters.cycles - loop.wakeup.total, 0),
        wakeup_ns=_compute_statistics(loop.wakeup, counters.wakeup_ns, counters.cycles),
        execution_ns=_compute_statistics(loop.execution, counters.execution_ns, counters.cycles),
        # Unlike the other two, the achieved period has no exact extremes once a sample is lost.
        period_ns=_compute_statistics(loop.period, loop.period_ns, loop.period.total)
        if loop.wakeup.total == counters.cycles
        else Figures(),
        hardware=_summarise_counters(loop.pmu) if loop.pmu else None,
        first_release_ns=counters.first_release_ns,
        worst=loop.worst,
        wakeup_histogram=loop.wakeup,
        execution_histogram=loop.execution,
    )


def _summarise_counters(pmu: Pmu) -> Hardware:
    ipc = round(pmu.instructions / pmu.cpu_cycles, 3) if pmu.cpu_cycles else None
    return Hardware(_compute_statistics(pmu.cache_miss_histogram, pmu.cache_misses, pmu.cycles), ipc)


def _summarise_column(column: Column) -> LoopReport:
    def compute_statistics(stage_column: Column) -> Figures:
        percentiles = _compute_percentiles(
            stage_column.histogram, stage_column.overflows or 0, stage_column.cycles, stage_column.min, stage_column.max
        )
        return Figures(stage_column.min, stage_column.mean, *percentiles, stage_column.max)

    return LoopReport(
        name=replace_unprintable(column.name),
        cycles=column.cycles,
        missed=column.missed,
        skipped=column.skipped,
        lost_samples=column.lost or None,
        overflows=column.overflows,
        wakeup_ns=compute_statistics(column),
        stages={stage.name: compute_statistics(stage) for stage in column.stages},
        last_stage=column.last_stage,
        wakeup_histogram=column.histogram,
    )


def _summarise_bus(bus: BusResult | None) -> BusReport | None:
    if bus is None:
        return None
    counters = bus.tally
    return BusReport(
        sensor=counters.sensor,
        exchanges=counters.exchanges,
        turnaround_ns=_compute_statistics(bus.turnaround, counters.turnaround_ns, counters.turnaround_ns.count),
        round_trip_ns=_compute_statistics(bus.round_trip, counters.round_trip_ns, counters.round_trip_ns.count),
        timed=(counters.turnaround_ns if counters.sensor else counters.round_trip_ns).count,
        hardware_stamped=counters.hardware_stamped,
        turnaround_histogram=bus.turnaround,
        round_trip_histogram=bus.round_trip,
    )
