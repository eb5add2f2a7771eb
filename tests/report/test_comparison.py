import pytest
from msgspec.structs import replace

from partitioner.model.setting import Audit, Checked
from partitioner.runs.format import Audited
from tests.support.agents import HELLO, LOOP, make_cycles, write_run
from tests.support.imported_results import make_histogram_text, make_oslat_text
from tests.support.reports import compare_written_runs, write_experiment, write_repeat
from tests.support.specs import get_codes


@pytest.fixture(scope="module")
def experiment(module_path):
    return write_experiment(module_path)


def test_experiment_repeats_yield_interval_and_ratio_to_first_arm(experiment):
    report = compare_written_runs(experiment)
    bare, vm = report.arms
    assert (bare.name, bare.runs, vm.name, vm.runs) == ("bare-metal", (0, 1, 2), "partitioned", (3, 4, 5))
    assert (bare.wakeup_ns["max"].runs, bare.wakeup_ns["max"].ratio) == ((1000, 1100, 1210), None)
    mean, ratio = vm.wakeup_ns["p50"].mean, vm.wakeup_ns["p50"].ratio
    assert (mean.value, mean.low, mean.high) == pytest.approx((220, 173.6, 278.8), rel=0.001)
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((2, 1.611, 2.482), rel=0.001)
    assert "p99_9" not in vm.wakeup_ns
    assert (report.differing_conditions, get_codes(report)) == ({"placement": ("bare-metal", "partitioned")}, [])


def test_baseline_is_bare_metal_in_any_input_order(tmp_path):
    arms = {"100 us": "plc", "on the host": None, "20 us": "plc"}
    report = compare_written_runs(*(write_repeat(tmp_path, arm, 1, 100, vm=vm) for arm, vm in arms.items()))
    assert [arm.name for arm in report.arms] == ["on the host", "20 us", "100 us"]


def test_experiment_run_twice_forms_separate_arms(experiment, tmp_path):
    report = compare_written_runs(experiment, write_experiment(tmp_path / "again"))
    assert [len(arm.runs) for arm in report.arms] == [3, 3, 3, 3]
    assert len({arm.name for arm in report.arms}) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"host_kernel": "6.13.0-rt"},
        {"state": "void"},
        {"intrusive": True},
        {"agent": replace(HELLO, threads=(replace(HELLO.threads[0], period_ns=2 * 10**6),))},
        {"loop": replace(LOOP, wake="spin")},
    ],
)
def test_repeat_with_other_conditions_is_never_pooled(tmp_path, change):
    for repeat, conditions in enumerate([{}, change, {}], 1):
        write_repeat(tmp_path, "vm", repeat, 100, **conditions)
    for repeats in (False, True):
        report = compare_written_runs(tmp_path, repeats=repeats)
        assert [arm.runs for arm in report.arms] == [(0, 2), (1,)]
        assert get_codes(report) == (["run-void"] if "state" in change else []) + ["unlike-repeats"]


def test_plain_runs_are_repeats_only_with_option_and_equal_conditions(tmp_path):
    for name, period in (("a", 10**6), ("b", 10**6), ("c", 10**6 + 1)):
        write_run(tmp_path / name, make_cycles([10, 20]), loop=replace(LOOP, period_ns=period))
    apart, together = compare_written_runs(tmp_path), compare_written_runs(tmp_path, repeats=True)
    assert ([arm.name for arm in apart.arms], get_codes(apart)) == (["a", "b", "c"], ["maybe-repeats"])
    assert ([arm.name for arm in together.arms], get_codes(together)) == (["a and 1 more", "c"], [])


def test_differing_or_unenforced_settings_are_listed(tmp_path):
    for name, state in (("a", "ok"), ("b", "not-enforced")):
        settings = Checked("cache", state, "0x3f", None, "", "cache", True), Checked("irq", "ok", 0, 0, "", "irq", True)
        attached, passed = {"audit-before.json": Audit(True, 1, settings, ())}, Audited(True, 1, (), ())
        write_run(tmp_path / name, make_cycles([10]), attached=attached, audit_before=passed, audit_after=passed)
    assert compare_written_runs(tmp_path, repeats=True).differing_settings == {"cache": ("0x3f", "0x3f (not-enforced)")}


def test_run_uses_worst_thread_and_other_measure_gets_no_ratio(tmp_path):
    for name, text in (("a/out", make_histogram_text()), ("b/out", make_oslat_text())):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    report = compare_written_runs(tmp_path / "a/out", tmp_path / "b/out")
    assert [(arm.name, arm.missed) for arm in report.arms] == [("a/out", None), ("b/out", None)]
    assert [report.arms[0].wakeup_ns[name].runs for name in ("p50", "max")] == [(2000,), (2_663_000,)]
    assert report.arms[1].wakeup_ns["max"].ratio is None
    assert "unlike-measures" in get_codes(report)
