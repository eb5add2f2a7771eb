import json

import pytest

from partitioner.model.finding import Refused
from tests.support.imported_results import make_cyclictest_json, report_text


def test_json_supplies_unit_and_conditions(tmp_path):
    run = report_text(tmp_path, make_cyclictest_json(nanoseconds=True), "us")
    assert (run.loops[1].wakeup_ns.max, run.loops[1].overflows, run.representative) == (2663, 3, None)
    assert [run.facts[name] for name in ("kernel", "PREEMPT_RT", "period")] == ["6.12.0-rt", "yes", "200 us"]


def test_run_without_histogram_has_no_percentiles(tmp_path):
    loop = report_text(tmp_path, make_cyclictest_json(size=0)).loops[0]
    assert (loop.cycles, loop.overflows, loop.wakeup_ns.p50, loop.wakeup_ns.max) == (1000, None, None, 45_000)


def test_threads_are_ordered_numerically_when_keys_are_sorted(tmp_path):
    text = json.dumps(json.loads(make_cyclictest_json([[index + 1] for index in range(11)])), sort_keys=True)
    assert [loop.wakeup_ns.max for loop in report_text(tmp_path, text).loops] == list(range(1000, 12_000, 1000))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"file_version": 1', '"file_version": 2', "file_version 2"),
        ('"num_threads": 2', '"num_threads": 3', "states 3 threads"),
        ('"cycles": 1000', '"cycles": 10', "add up to 1,000"),
        ('"max": 45', '"max": "45"', "thread"),
    ],
)
def test_inconsistent_file_is_refused(tmp_path, old, new, reason):
    with pytest.raises(Refused, match=reason):
        report_text(tmp_path, make_cyclictest_json().replace(old, new))
