import pytest

from partitioner.report.render import tables
from partitioner.runs.format import Trial
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs, write_repeat
from tests.support.specs import get_codes

WAKEUPS = {("bare-metal", "none"): 10, ("bare-metal", "cpu"): 100, ("vm", "none"): 50, ("vm", "cpu"): 200}


def write_matrix(directory, order):
    """Write one run for each arm. `order` is the arms' order in the experiment file, or None if it is not recorded."""
    for (placement, load), wakeup_ns in WAKEUPS.items():
        # `irq` follows from the placement, and so is not an independent factor.
        factors = {"load": load, "placement": placement, "irq": "on" if placement == "vm" else "off"}
        arm_index = order.index((placement, load)) if order else None
        trial = Trial(
            experiment="e", arm=f"{placement}, load={load}", repeat=1, factors=factors, seed=1, arm_index=arm_index
        )
        conditions = {"vm": "plc" if placement == "vm" else None, "load": None if load == "none" else load}
        write_run(directory / f"{load}-{placement}", make_cycles([wakeup_ns] * 2), trial=trial, **conditions)
    return directory


@pytest.mark.parametrize("order", [None, list(WAKEUPS)])
def test_ratios_are_between_arms_that_differ_in_one_factor(tmp_path, order):
    report = compare_written_runs(write_matrix(tmp_path, order))
    assert tables.build_ratio_table(report, "wakeup_ns", ["max"]).rows == (
        ("bare-metal, load=cpu", "bare-metal, load=none", "×10"),
        ("vm, load=none", "bare-metal, load=none", "×5"),
        ("vm, load=cpu", "bare-metal, load=cpu", "×2"),
        ("vm, load=cpu", "vm, load=none", "×4"),
    )
    assert (report.arms[3].baseline, report.arms[3].wakeup_ns["max"].ratio.value) == ("bare-metal, load=cpu", 2)


def test_arms_are_in_the_order_of_the_experiment_file(tmp_path):
    order = list(WAKEUPS)[::-1]
    report = compare_written_runs(write_matrix(tmp_path, order))
    assert [arm.name for arm in report.arms] == [f"{placement}, load={load}" for placement, load in order]


def test_baseline_option_takes_an_arm_or_a_path_and_refuses_others(rtpart, tmp_path):
    write_matrix(tmp_path, None)
    for baseline in ("vm, load=none", tmp_path / "none-vm"):
        arms = rtpart("report", tmp_path, "--baseline", baseline, "--json").json["arms"]
        ratios = [arm["wakeup_ns"]["max"]["ratio"] for arm in arms]
        assert [ratio and ratio["value"] for ratio in ratios] == [0.2, 2, None, 4]
    assert rtpart("report", tmp_path, "--baseline", "absent", "--json").codes == ["usage"]


def test_two_scattered_repeats_get_a_warning_and_no_interval(tmp_path):
    for repeat, wakeup_ns in enumerate((100, 9000), 1):
        write_repeat(tmp_path, "vm", repeat, wakeup_ns)
    report = compare_written_runs(tmp_path)
    assert (get_codes(report), report.arms[0].wakeup_ns["max"].mean.high) == (["interval-too-wide"], None)
    assert tables.build_arm_table(report, "wakeup_ns", ["max"]).head[-2:] == ("mean of max", "worst")
