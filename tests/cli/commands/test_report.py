import os
import subprocess
import sys

import pytest

from partitioner.model.units import MS
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.reports import write_experiment

RECORDS = make_cycles([20_000] * 999 + [3 * MS])


def test_json_has_documented_keys(rtpart, tmp_path):
    result = rtpart("report", write_run(tmp_path / "a", RECORDS), "--json")
    (run,) = result.json["runs"]
    (loop,) = run["loops"]
    assert (result.code, run["representative"]) == (0, True)
    assert [loop[key] for key in ("cycles", "missed", "skipped", "lost_samples")] == [1000, 4, 3, 0]
    assert [loop["execution_ns"][key] for key in ("min", "mean", "p50", "p99", "max")] == [5000] * 5
    assert (loop["wakeup_ns"]["mean"], loop["wakeup_ns"]["max"]) == (22_980, 3 * MS)


def test_text_shows_statistics_and_untested_conditions(rtpart, tmp_path):
    output = rtpart("report", write_run(tmp_path / "a", RECORDS)).out
    assert "1,000 cycles, 4 missed (3 skipped)" in output
    assert "worst cycle: at 0.999 s, woke 3 ms late" in output
    assert ["<", "50", "us", "999", "█" * 40] in [line.split() for line in output.splitlines()]
    assert "fieldbus  not tested" in output
    assert "not tried: cpu, cpu-pulsed, cache, memory, disk" in output
    assert "not representative" not in output


def test_unrepresentative_run_is_labelled_in_every_table_and_path_stays_text(rtpart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "[red]a", RECORDS, representative=False)
    output = rtpart("report", "[red]a", write_run(tmp_path / "b", RECORDS).name).out
    # The notice, the statistics, the histogram, and the four tables of the comparison.
    assert output.count("not representative") == 7
    assert output.count("[red]a (not representative)") == 4


@pytest.mark.parametrize(
    ("options", "code"),
    [("--max-missed 4", 0), ("--max-missed 3", 1), ("--max-latency 2ms", 1), ("--max-missed -1", 2)],
)
def test_limits_determine_exit_code(rtpart, tmp_path, options, code):
    assert rtpart("report", write_run(tmp_path / "a", RECORDS), *options.split()).code == code


def test_run_without_cycles_fails(rtpart, tmp_path):
    result = rtpart("report", write_run(tmp_path / "a", RECORDS[:0]))
    assert result.code == 1
    assert "no-data" in result.out


def test_missing_run_is_refused(rtpart, tmp_path):
    result = rtpart("report", tmp_path / "absent", "--json")
    assert (result.code, result.codes) == (2, ["run-invalid"])


def test_experiment_report_shows_intervals_and_worst_repeat_of_each_arm(rtpart, tmp_path):
    lines = [line.split() for line in rtpart("report", write_experiment(tmp_path)).out.splitlines()]
    row = lines.index(["partitioned", "3", "0", "220", "ns", "220", "ns", "2.2", "us", "2.42", "us"])
    assert lines[row + 1][:4] == ["[174", "ns,", "279", "ns]"]
    assert [line[2:] for line in lines if line[:1] == ["experiment"]] == [
        ["arm", f"{arm},", "repeat", "3"] for arm in ("bare-metal", "partitioned")
    ]
    assert ["placement", "bare-metal", "partitioned"] in lines


@pytest.mark.parametrize(
    ("options", "code", "expected_codes"),
    [
        ("--max-latency 45us", 0, []),
        ("--max-latency 44us", 1, ["latency-exceeded"]),
        ("--max-missed 0", 1, ["limit-unchecked"]),
        ("--unit ns --max-latency 45ns", 0, []),
    ],
)
def test_limits_apply_to_imported_results_and_fail_when_uncheckable(rtpart, tmp_path, options, code, expected_codes):
    (tmp_path / "saved").write_text(imported_results.make_histogram_text(imported_results.THREADS[:1]))
    result = rtpart("report", tmp_path / "saved", "--json", *options.split())
    assert (result.code, result.codes) == (code, expected_codes)


def test_imported_result_shows_row_per_thread_and_worst_histogram(rtpart, tmp_path):
    (tmp_path / "saved").write_text(imported_results.make_histogram_text())
    lines = [" ".join(line.split()) for line in rtpart("report", tmp_path / "saved").out.splitlines()]
    assert "thread 1 1,000 3 1 us 5 us 1 us 4 us - - 2.66 ms" in lines
    assert "wake-up latency of the worst, thread 1, cycles on a log scale" in lines
    assert "overflows 3 " + "█" * 9 in lines


def test_html_is_written_and_shows_failure_when_limit_is_exceeded(rtpart, tmp_path):
    (tmp_path / "saved").write_text(imported_results.make_summary_text())
    for _ in range(2):
        result = rtpart("report", tmp_path / "saved", "--html", tmp_path / "a.html", "--max-latency", "1ms", "--json")
        assert (result.code, result.codes) == (1, ["latency-exceeded"])
        assert "over the limit of 1 ms" in (tmp_path / "a.html").read_text()


def test_intel_reference_is_printed_only_for_matching_processor(rtpart, tmp_path):
    directory = write_run(tmp_path / "a", RECORDS)
    assert "Intel" not in rtpart("report", directory).out
    machine = {"processor": {"brand": "Intel(R) Atom(TM) x7425E"}, "virtual": False}
    directory = write_run(tmp_path / "b", RECORDS, attached={"machine.json": machine})
    output = " ".join(rtpart("report", directory).out.split())
    assert "not measured by rtpart" in output
    assert "Atom x7425E 3 us / 12 us" in output


@pytest.mark.slow
def test_report_prints_on_ascii_terminal(tmp_path):
    command = [sys.executable, "-m", "partitioner", "report", write_run(tmp_path, RECORDS)]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert b"999  " + b"?" * 40 in process.stdout
