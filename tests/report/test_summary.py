import numpy as np
import pytest

from partitioner.model.units import MS
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Figures, Limits
from partitioner.runs.format import Audited
from tests.support.agents import make_cycles, write_run
from tests.support.specs import get_codes


@pytest.fixture
def report(tmp_path):
    def summarise_wakeups(wakeups, limits=None, **conditions):
        return summarise_paths([write_run(tmp_path, make_cycles(wakeups), **conditions)], limits or Limits()).runs[0]

    return summarise_wakeups


def test_percentiles_agree_with_numpy_to_one_percent_and_extremes_exactly(report):
    wakeups = np.random.default_rng(1).lognormal(9, 1.5, 54_321).astype(int)
    statistics = report(wakeups).loops[0].wakeup_ns
    expected = np.percentile(wakeups, [50, 99, 99.9, 99.99], method="inverted_cdf")
    assert [statistics.p50, statistics.p99, statistics.p99_9, statistics.p99_99] == pytest.approx(expected, rel=0.01)
    assert (statistics.min, statistics.max, statistics.mean) == (wakeups.min(), wakeups.max(), round(wakeups.mean(), 1))


@pytest.mark.parametrize(("count", "p50", "p99"), [(1, None, None), (99, 50, None), (100, 50, 99), (101, 51, 100)])
def test_percentile_is_nearest_rank_and_needs_cycle_beyond_it(report, count, p50, p99):
    statistics = report(np.arange(count) + 1).loops[0].wakeup_ns
    assert (statistics.p50, statistics.p99, statistics.p99_9) == (p50, p99, None)


def test_lost_samples_retain_maximum_and_omit_affected_percentiles(report):
    run = report([10] * 999 + [9000], lost=10)
    (loop,) = run.loops
    assert (loop.cycles, loop.lost_samples, loop.period_ns) == (1000, 10, Figures())
    assert (loop.wakeup_ns.p50, loop.wakeup_ns.p99, loop.wakeup_ns.max) == (10, None, 9000)
    assert get_codes(run) == ["samples-lost"]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [(Limits(3, 2 * MS), []), (Limits(missed=2), ["deadline-missed"]), (Limits(wakeup_ns=MS), ["latency-exceeded"])],
)
def test_limits_fail_only_when_exceeded(report, limits, expected):
    findings = report([10, 2 * MS, 10], limits).findings
    assert [finding.code for finding in findings if finding.severity == "error"] == expected


@pytest.mark.parametrize(
    ("wakeup_ns", "expected"),
    [(10, []), (500 * MS, ["deadline-missed", "releases-skipped"])],
)
def test_missed_deadlines_and_skipped_releases_are_reported_without_a_limit(report, wakeup_ns, expected):
    findings = report([10] * 500 + [wakeup_ns]).findings
    assert [(finding.code, finding.severity) for finding in findings] == [(code, "warning") for code in expected]


def test_run_without_cycles_is_no_data(report):
    run = report([])
    assert (get_codes(run), run.loops[0].wakeup_ns) == (["no-data"], Figures())


def test_killed_run_is_incomplete(report):
    assert get_codes(report([1], state="running")) == ["run-incomplete"]


def test_failed_audit_and_unenforced_settings_are_reported(report):
    run = report([1], audit_before=Audited(True, 1, (), ("cache",)), audit_after=Audited(False, 1, ("irq",), ()))
    assert [(finding.code, finding.severity) for finding in run.findings] == [
        ("audit-failed", "error"),
        ("not-enforced", "note"),
    ]
