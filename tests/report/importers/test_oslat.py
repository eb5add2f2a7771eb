import json

from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from tests.support.data import DATA, needs_data
from tests.support.imported_results import make_oslat_text, report_text


def test_last_bucket_is_overflow_only_when_maximum_exceeds_it(tmp_path):
    within, beyond = report_text(tmp_path, make_oslat_text([[1, 32, 32, 32], [1, 32, 32, 90]])).loops
    assert (within.overflows, within.wakeup_ns.p50) == (0, 32_000)
    assert (beyond.overflows, beyond.wakeup_ns.p50, beyond.wakeup_ns.max) == (3, None, 90_000)


def test_buckets_narrower_than_a_microsecond_and_omitted_rows_are_read(tmp_path):
    text = """Core: 3\nCounter Freq: 2400 (MHz)\n0.100 (us): 8\n...\n0.700 (us): 2\n...
    3.200 (us): 0 (including overflows)\nMinimum: 0.021 (us)\nAverage: 0.220 (us)\nMaximum: 0.655 (us)\n"""
    run = report_text(tmp_path, text)
    statistics = run.loops[0].wakeup_ns
    assert (run.source.resolution_ns, statistics.min, statistics.p50, statistics.max) == (100, 21, 100, 655)


def test_json_and_table_yield_same_loops(tmp_path):
    thread = {"cpu": 5, "freq": 2400, "min": 1, "avg": 31.0, "max": 90, "histogram": {"1": 1, "2": 1, "32": 1}}
    saved = json.dumps({"file_version": 1, "num_threads": 1, "thread": {"0": thread}})
    run = report_text(tmp_path, saved)
    assert run.loops == report_text(tmp_path, make_oslat_text([[1, 2, 90]])).loops
    assert run.facts["measures"] == "gap in a busy loop"
    assert report_text(tmp_path, make_oslat_text([[1, 2, 90]]) + saved).loops == run.loops


@needs_data
def test_real_table_yields_one_loop_per_core():
    (run,) = summarise_paths([DATA / "results/other-latency/oslat-v1.10.txt"], Limits()).runs
    assert [loop.wakeup_ns.max // 1000 for loop in run.loops] == [14, 17, 9, 17, 12, 17, 8]
    assert (run.loops[0].name, run.loops[0].cycles, run.facts["tool"]) == ("CPU 5", 426_839_052, "oslat 1.10")
