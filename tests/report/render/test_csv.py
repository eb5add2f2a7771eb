import csv

from partitioner.report.render.csv import CSV_TABLES, encode_csv
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs, write_experiment


def read_table(report, name):
    return list(csv.DictReader(encode_csv(CSV_TABLES[name](report)).decode().splitlines()))


def test_csv_tables_contain_run_statistics_and_escape_formula_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = compare_written_runs(write_run(tmp_path / '=1+1,"a"', make_cycles([100, 100, 200])).relative_to(tmp_path))
    wakeup = read_table(report, "figures")[0]
    assert [wakeup[key] for key in ("run", "cycles", "p50_ns", "p99_ns")] == ['\'=1+1,"a"', "3", "100", ""]
    assert [(row["upper_ns"], row["count"]) for row in read_table(report, "histograms")[:2]] == [
        ("100", "2"),
        ("200", "1"),
    ]
    assert [(row["second"], row["wakeup_max_ns"]) for row in read_table(report, "seconds")] == [("0", "200")]
    assert {row["condition"]: row["value"] for row in read_table(report, "conditions")}["period"] == "1 ms"


def test_comparison_table_contains_intervals_and_ratios(tmp_path):
    rows = {
        (row["arm"], row["measure"], row["figure"]): row
        for row in read_table(compare_written_runs(write_experiment(tmp_path)), "comparison")
    }
    row = rows["partitioned", "wake-up", "p50"]
    assert [round(float(row[key]), 1) for key in ("value_ns", "low_ns", "ratio", "ratio_high")] == [220, 173.6, 2, 2.5]


def test_negative_number_is_not_escaped_but_formula_is():
    assert encode_csv([["-1", "-0.5", -2, "-1+1", "-"]]) == b"-1,-0.5,-2,'-1+1,'-\r\n"
