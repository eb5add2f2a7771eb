"""No importer reports less latency than its file shows, or skips a part of it without a finding."""

import json

import pytest

from partitioner.model.finding import Refused
from partitioner.report.comparison import compare_runs, get_worst_statistic
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from tests.support.imported_results import (
    make_cyclictest_json,
    make_histogram_text,
    make_oslat_text,
    make_summary_text,
    make_timerlat_text,
    make_verbose_text,
    report_text,
)
from tests.support.specs import get_codes

THREADS = [[4, 5, 6], [3, 8, 21]]
BREAK = "# Thread Ids: 01700 01701\n# Break thread: 1701\n# Break value: 640\n"
ANALYSIS = "rtla timerlat hit stop tracing\n## CPU 1 hit stop tracing, analyzing it ##\nIRQ latency: \t640.31 us\n"


def get_maxima_us(run):
    return [loop.wakeup_ns.max // 1000 for loop in run.loops]


def get_errors(tmp_path):
    report = summarise_paths([tmp_path / "saved"], Limits(wakeup_ns=10**9))
    return [finding.code for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize(
    "text",
    [
        make_summary_text(THREADS) + BREAK,
        make_verbose_text(THREADS) + BREAK,
        make_cyclictest_json(THREADS) + BREAK,
        make_summary_text([THREADS[0], [3, 640]]) + BREAK,
        make_timerlat_text(THREADS) + ANALYSIS,
        make_oslat_text(THREADS) + "oslat: Trace threshold (100 us) triggered on cpu 6 with 640 us!\n",
    ],
)
def test_latency_that_stopped_the_tool_is_the_maximum_and_the_run_passes_no_limit(tmp_path, text):
    run = report_text(tmp_path, text)
    assert (get_maxima_us(run), run.complete, get_errors(tmp_path)) == ([6, 640], False, ["run-incomplete"])


def test_spike_after_the_last_screen_is_the_maximum(tmp_path):
    run = report_text(tmp_path, make_summary_text(THREADS) + "T: 0 Spike:     640: TS:   1234567890\nspikes = 1\n")
    assert (get_maxima_us(run), get_codes(run)) == ([640, 21], [])


def test_break_value_has_the_unit_of_its_file(tmp_path):
    text = make_summary_text([[1500, 2900]], nanoseconds=True) + "# Break thread: 1700\n# Break value: 64000\n"
    assert get_maxima_us(report_text(tmp_path, text)) == [64]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (make_verbose_text([[5, 640]])[:-3], "truncated"),
        (make_verbose_text([[5, 640]])[:-3] + "\n", "truncated"),
        (make_verbose_text([[5, 640]])[:-9], "truncated"),
        ("0: 0: 5\n0: 1: 6", "truncated"),
        (make_summary_text([[5, 640, 5]])[:-3] + "\n", "truncated"),
        (make_cyclictest_json(THREADS).replace('"max": 21', '"max": 11'), "bucket above its maximum"),
        (make_cyclictest_json(THREADS, size=0).replace('"max": 21', '"max": 5'), "mean of thread 1"),
        (make_cyclictest_json(THREADS).replace('"max": 21', '"max": 640, "max": 21'), "repeated key"),
        (make_histogram_text([[2, 640]]).replace("00640", "00064"), "within the histogram"),
        (make_histogram_text(THREADS, all_column=True).replace("00021 00021", "00021 00640"), "all threads"),
        (make_oslat_text(THREADS).replace("6 21 (us)", "6 12 (us)"), "bucket above its maximum"),
        (make_timerlat_text(THREADS).replace("6        21 ", "6        12 "), "bucket above its maximum"),
        (make_timerlat_text(THREADS).replace("max:          1", "max:        640"), "ALL"),
        (make_summary_text(THREADS) + "# Break value: 640\n", "none of its threads"),
        (make_timerlat_text(THREADS) + BREAK, "several runs"),
        (make_summary_text(THREADS) + "Max Latency: 640us\n", "line 3 .* states a maximum of 640 us"),
        (make_summary_text(THREADS) + json.dumps({"cpu": {"max": 640}}), "states a maximum"),
        (make_oslat_text(THREADS) + "#1 -> #0, Min 1, Cur 2, Avg 3, Max  640\n", "states a maximum"),
    ],
)
def test_file_that_shows_more_than_its_maximum_is_refused(tmp_path, text, reason):
    with pytest.raises(Refused, match=reason):
        report_text(tmp_path, text)


@pytest.mark.parametrize("line", ["000640 000001", "latency: 17 us", "host      0:      12:     640"])
@pytest.mark.parametrize(
    "layout", [make_summary_text, make_histogram_text, make_timerlat_text, make_oslat_text, make_cyclictest_json]
)
def test_unread_line_that_resembles_a_result_is_reported(tmp_path, layout, line):
    text = layout(THREADS)
    (finding,) = report_text(tmp_path, f"{text}{line}\n").findings
    assert (finding.code, f"line {len(text.splitlines()) + 1} " in finding.message) == ("lines-skipped", True)


@pytest.mark.parametrize(
    "text",
    [
        make_summary_text(THREADS).partition("\n")[2],
        "$ cyclictest -t3 -q\n" + make_summary_text(THREADS),
        "Thread 2 Interval: 200\n" + make_verbose_text(THREADS),
        make_summary_text(THREADS) + "# Thread Ids: 01700 01701 01702\n",
    ],
)
def test_file_without_one_of_its_threads_passes_no_limit(tmp_path, text):
    assert (get_codes(report_text(tmp_path, text)), get_errors(tmp_path)) == (["run-incomplete"], ["run-incomplete"])


@pytest.mark.parametrize("prefix", ["2026-03-01T08:00:{:02}Z ", "[{:5}.120] ", "rt-host  | ", "# ", "{:6}\t"])
@pytest.mark.parametrize(
    "layout",
    [
        make_summary_text,
        make_histogram_text,
        make_verbose_text,
        make_timerlat_text,
        make_oslat_text,
        make_cyclictest_json,
    ],
)
def test_log_prefix_on_every_line_does_not_change_the_result(tmp_path, layout, prefix):
    text = layout(THREADS)
    prefixed = "".join(prefix.format(number % 60) + line for number, line in enumerate(text.splitlines(True)))
    assert report_text(tmp_path, prefixed) == report_text(tmp_path, text)


@pytest.mark.parametrize("unit", [None, "us"])
def test_columns_that_a_fork_pads_to_eight_do_not_mean_nanoseconds(tmp_path, unit):
    text = "T: 0 (  901) P:99 I:     500 C:   70000 Min:       7 Act:       9 Avg:      12 Max:     640\n"
    assert get_maxima_us(report_text(tmp_path, text, unit)) == [640]


def test_option_of_another_program_in_the_pipeline_does_not_mean_nanoseconds(tmp_path):
    assert get_maxima_us(
        report_text(tmp_path, f"$ cyclictest -q -h 100 | less -N\n{make_histogram_text(THREADS)}")
    ) == [6, 21]


@pytest.mark.parametrize("command", ["", "$ rtla timerlat hist -b 50\n"])
@pytest.mark.parametrize(("values", "p50_us"), [([2, 30, 31, 44], 44), ([0, 40, 45, 50], 49)])
def test_percentile_of_a_wide_bucket_is_its_end_even_if_the_labels_hide_the_width(tmp_path, command, values, p50_us):
    assert (
        report_text(tmp_path, command + make_timerlat_text([values], width=50)).loops[0].wakeup_ns.p50 == p50_us * 1000
    )


def test_single_bucket_without_a_summary_gives_no_percentile(tmp_path):
    (loop,) = report_text(tmp_path, make_timerlat_text([[2, 30, 44]], width=50).partition("count:")[0]).loops
    assert (loop.cycles, loop.wakeup_ns.p50) == (3, None)


def test_maximum_of_a_run_includes_every_stage(tmp_path):
    run = report_text(tmp_path, make_timerlat_text([[1, 200], [5]], names=["IRQ-001", "Thr-001"]))
    assert get_worst_statistic(run, "wakeup_ns", "max") == 200_000


@pytest.mark.parametrize(
    ("options", "node_name", "differing"),
    [
        ("-m --policy=fifo --json=b.json", "a", []),
        ("--policy=other -m", "a", ["options"]),
        ("--policy=fifo -m", "b", ["host name"]),
    ],
)
def test_json_files_are_repeats_only_with_the_same_options_and_host(tmp_path, options, node_name, differing):
    for name, arguments, node in (("a", "--policy=fifo -m --json=a.json", "a"), ("b", options, node_name)):
        document = json.loads(make_cyclictest_json(THREADS)) | {"cmdline:": f"cyclictest {arguments}"}
        (tmp_path / name).write_text(json.dumps(document | {"sysinfo": {"nodename": node}}))
    report = compare_runs(summarise_paths([tmp_path / "a", tmp_path / "b"], Limits()), repeats=True)
    assert (len(report.arms), list(report.differing_conditions)) == (1 + len(differing), differing)
