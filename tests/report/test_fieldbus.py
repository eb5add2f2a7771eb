import json

import pytest
from msgspec.structs import replace

from partitioner.model.ptp import Clock
from partitioner.report.render.charts import build_charts
from partitioner.report.render.csv import CSV_TABLES
from partitioner.runs.fieldbus import describe_bus
from partitioner.runs.format import Audited
from tests.support.agents import HELLO, make_cycles, write_run
from tests.support.fieldbus import PORT, make_bus_counters
from tests.support.reports import compare_written_runs


def write_fieldbus_run(directory, **counts):
    audited = Audited(True, 1, (), (), {"nic.field": Clock(locked=True, state="SLAVE", offset_ns=-12)})
    conditions = {"agent": replace(HELLO, fieldbus=PORT), "fieldbus": describe_bus(PORT)}
    audits = {"audit_before": audited, "audit_after": audited}
    return write_run(directory, make_cycles([9] * 100), bus=make_bus_counters(**counts), **audits, **conditions)


def test_report_shows_frame_counts_times_socket_and_clocks(tmp_path, rtpart):
    directory = write_fieldbus_run(tmp_path / "run", lost=2)
    output = " ".join(rtpart("report", directory).out.split())
    for text in (
        "102 sent = 100 received + 2 lost",
        "AF_XDP (zero-copy)",
        "locked (SLAVE), offset -12 ns",
        "round trip",
    ):
        assert text in output
    bus = rtpart("report", directory, "--json").json["runs"][0]["fieldbus"]
    assert (bus["turnaround_ns"]["p99"], bus["round_trip_ns"]["max"]) == (40_000, None)


def test_charts_and_csv_include_fieldbus(tmp_path):
    report = compare_written_runs(write_fieldbus_run(tmp_path))
    (tail,) = (chart.panels[0] for chart in build_charts(report) if chart.name == "arrival-to-departure-tail")
    assert (tail.lines[0].x.tolist(), tail.deadline_ns) == ([40_000], None)
    assert [row[-1] for row in CSV_TABLES["figures"](report) if row[3] == "fieldbus"] == [40_000, None]
    assert [row[-1] for row in CSV_TABLES["histograms"](report) if row[3] == "fieldbus"] == [100]


@pytest.mark.slow
def test_html_includes_fieldbus(tmp_path, rtpart):
    rtpart("report", write_fieldbus_run(tmp_path / "run"), "--html", tmp_path / "page.html")
    assert all(text in (tmp_path / "page.html").read_text() for text in ("Arrival to departure: tail", "100 received"))


@pytest.mark.parametrize(
    ("counts", "code", "expected_codes"),
    [
        ({}, 0, []),
        ({"lost": 1}, 1, ["frames-missed"]),
        ({"late": 1}, 1, ["frames-missed"]),
        ({"answers_lost": 1, "unsent": 1}, 1, ["frames-missed", "frames-unsent"]),
        ({"duplicate": 1}, 0, ["frames-duplicated"]),
        ({"received": 0, "lost": 100}, 1, ["no-data"]),
    ],
)
def test_frame_errors_are_reported_when_loop_misses_no_deadline(tmp_path, rtpart, counts, code, expected_codes):
    result = rtpart("report", write_fieldbus_run(tmp_path / "run", **counts), "--max-missed", "0", "--json")
    assert (result.code, result.codes) == (code, expected_codes)


def test_inconsistent_frame_counts_are_refused(tmp_path, rtpart):
    directory = write_fieldbus_run(tmp_path / "run")
    for name, change in (
        ("results", lambda data: data["fieldbus"]["tally"]["sensor"].update(sent=101)),
        ("run", lambda data: data.update(state="running", files={})),
    ):
        data = json.loads((directory / f"{name}.json").read_text())
        change(data)
        (directory / f"{name}.json").write_text(json.dumps(data))
    assert rtpart("report", directory, "--json").codes == ["run-invalid"]
