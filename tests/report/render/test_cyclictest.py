import json

import numpy as np
import pytest

from partitioner.model.finding import Refused
from partitioner.report.render.cyclictest import render_cyclictest_json
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.data import DATA, needs_data
from tests.support.reports import compare_written_runs


def test_export_has_cyclictest_keys_and_rounds_down_to_microseconds(tmp_path):
    document = json.loads(
        render_cyclictest_json(compare_written_runs(write_run(tmp_path, make_cycles([2100, 2900, 10_999]))), "us")
    )
    thread = {"histogram": {"2": 2, "10": 1}, "cycles": 3, "min": 2, "max": 10, "avg": 5.33, "cpu": 1, "node": -1}
    assert (document["thread"], document["num_threads"], document["resolution_in_ns"]) == ({"0": thread}, 1, 0)
    assert document["start_time"] == "Thu, 01 Jan 2026 00:00:00 +0000"
    assert (document["sysinfo"]["release"], document["sysinfo"]["realtime"]) == ("6.12.0-rt", 1)


def test_imported_export_has_same_statistics_and_stays_unrepresentative(tmp_path):
    records = make_cycles(np.random.default_rng(2).lognormal(9, 1, 5000).astype(int))
    report = compare_written_runs(write_run(tmp_path / "run", records, lost=7, representative=False))
    imported = imported_results.report_text(tmp_path, render_cyclictest_json(report, "ns"))
    (loop,), (before,) = imported.loops, report.runs[0].loops
    assert (loop.wakeup_ns, loop.cycles, loop.lost_samples, loop.overflows) == (before.wakeup_ns, 5000, 7, 0)
    assert imported.representative is False


@needs_data
def test_export_of_real_histogram_matches_cyclictest_json():
    path = DATA / "results/cyclictest/v2.80-h-meteorlake-rt.hist"
    exported, reference = (
        json.loads(render_cyclictest_json(compare_written_runs(path), "us")),
        json.loads(path.with_suffix(".json").read_bytes()),
    )
    assert (set(exported) - {"rtpart"}, set(exported["sysinfo"])) == (set(reference), set(reference["sysinfo"]))
    for name, thread in reference["thread"].items():
        assert list(exported["thread"][name]) == list(thread)
        assert list(exported["thread"][name]["histogram"].items()) == list(thread["histogram"].items())
        assert all(exported["thread"][name][key] == thread[key] for key in ("cycles", "min", "max"))


def test_export_refuses_several_runs_or_other_measure(tmp_path):
    (tmp_path / "oslat").write_text(imported_results.make_oslat_text())
    for paths in ([tmp_path / "oslat"], [write_run(tmp_path / name, make_cycles([1])) for name in "ab"]):
        with pytest.raises(Refused):
            render_cyclictest_json(compare_written_runs(*paths), "us")
