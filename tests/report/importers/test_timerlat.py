import pytest

from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from tests.support.data import DATA, needs_data
from tests.support.imported_results import make_timerlat_text, report_text


def test_cpu_is_one_loop_timed_at_last_stage_with_samples(tmp_path):
    names = [f"{stage}-{cpu:03d}" for cpu in (2, 3) for stage in ("IRQ", "Thr", "Usr")]
    first, second = report_text(tmp_path, make_timerlat_text([[1], [5], [9], [2], [6], []], names=names)).loops
    assert (first.name, first.wakeup_ns.max, second.wakeup_ns.max) == ("CPU 2", 9000, 6000)
    assert {name: stage.max for name, stage in first.stages.items()} == {"interrupt": 1000, "thread": 5000}


def test_irq_only_histogram_measures_interrupt_latency(tmp_path):
    assert (
        report_text(tmp_path, make_timerlat_text([[1]], names=["IRQ-000"])).facts["measures"]
        == "timer interrupt latency"
    )


def test_percentile_of_wide_bucket_is_bucket_end(tmp_path):
    run = report_text(tmp_path, make_timerlat_text([[1234, 1350, 1399, 2711]], width=100, unit="nanoseconds (ns)"))
    assert (run.source.resolution_ns, run.loops[0].wakeup_ns.p50, run.loops[0].wakeup_ns.max) == (100, 1399, 2711)


def test_histogram_without_summary_has_no_extremes_and_passes_no_limit(tmp_path):
    (loop,) = report_text(tmp_path, make_timerlat_text().partition("count:")[0]).loops[1:]
    assert (loop.cycles, loop.wakeup_ns.p50, loop.wakeup_ns.max) == (1000, 1000, None)
    assert "limit-unchecked" in [
        finding.code for finding in summarise_paths([tmp_path / "saved"], Limits(wakeup_ns=10**9)).findings
    ]


@pytest.mark.parametrize(("stages", "worst"), [([[1, 200], [5]], "interrupt"), ([[1, 60], [5, 200]], "thread")])
def test_limit_applies_to_all_stages_and_names_worst(tmp_path, stages, worst):
    (path := tmp_path / "saved").write_text(make_timerlat_text(stages, names=["IRQ-001", "Thr-001"]))
    (finding,) = summarise_paths([path], Limits(wakeup_ns=50_000)).findings
    assert (finding.code, f"200 us late at the {worst} stage" in finding.message) == ("latency-exceeded", True)
    assert not summarise_paths([path], Limits(wakeup_ns=200_000)).findings


@needs_data
def test_real_histogram_yields_stated_values():
    (run,) = summarise_paths([DATA / "results/other-latency/rtla-timerlat-hist.txt"], Limits()).runs
    assert [loop.wakeup_ns.max // 1000 for loop in run.loops] == [36, 58, 44, 46, 50]
    assert [loop.stages["interrupt"].max // 1000 for loop in run.loops] == [16, 15, 24, 21, 13]
    assert ({loop.cycles for loop in run.loops}, run.findings) == ({600_002}, ())
