import csv
import errno
import os

import pytest
from lxml import etree

from partitioner.model.finding import Refused
from partitioner.report.redaction import redact_report
from partitioner.report.render.export import Targets, write_files
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs


@pytest.fixture
def imported_report(tmp_path):
    (tmp_path / "saved.json").write_text(imported_results.make_cyclictest_json([[2, 3, 3]]))
    return compare_written_runs(tmp_path / "saved.json")


@pytest.mark.slow
def test_export_writes_all_charts_and_tables(tmp_path):
    report = compare_written_runs(write_run(tmp_path / "run", make_cycles([100, 200]), representative=False))
    written = write_files(report, Targets(export=tmp_path / "paper"))
    charts = ("wakeup-histogram", "wakeup-tail", "over-time", "execution-histogram", "execution-tail")
    tables = ("figures", "comparison", "histograms", "seconds", "frequency", "conditions")
    names = {*(f"{name}.{kind}" for name in charts for kind in ("svg", "pdf")), *(f"{name}.csv" for name in tables)}
    assert {path.name for path in written} == {path.name for path in (tmp_path / "paper").iterdir()} == names
    assert write_files(report, Targets(export=tmp_path / "paper")) == written
    (tmp_path / "saved").write_text(imported_results.make_summary_text())
    with pytest.raises(Refused) as refusal:
        write_files(compare_written_runs(tmp_path / "saved"), Targets(export=tmp_path / "paper"))
    assert all(f"{name}.svg" in refusal.value.findings[0].message for name in charts)
    for name in charts:
        assert "not representative" in "".join(etree.parse(tmp_path / f"paper/{name}.svg").getroot().itertext())


def test_formats_are_rewritten_with_identical_bytes(imported_report, tmp_path):
    targets = Targets(**{kind: tmp_path / f"new/{kind}" for kind in ("svg", "pdf", "csv", "cyclictest_json")})
    first = {path.name: path.read_bytes() for path in write_files(imported_report, targets)}
    assert {path.name: path.read_bytes() for path in write_files(imported_report, targets)} == first
    assert "Wake-up latency: tail" in "".join(etree.fromstring(first["svg"]).itertext())
    assert first["pdf"].startswith(b"%PDF") and b"/FontFile2" in first["pdf"] and b"/Type3" not in first["pdf"]
    assert next(csv.DictReader(first["csv"].decode().splitlines()))["max_ns"] == "3000"


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("saved.json", "out-exists"),
        ("notes", "out-exists"),
        (".", "export-invalid"),
        ("first", "export-invalid"),
        ("notes/a", "out-unwritable"),
    ],
)
def test_destructive_target_is_refused_and_nothing_is_written(imported_report, tmp_path, name, code):
    (tmp_path / "notes").write_text("user data")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(Refused) as refusal:
        write_files(imported_report, Targets(cyclictest_json=tmp_path / "first", csv=tmp_path / name))
    assert refusal.value.findings[0].code == code
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_svg_is_refused_for_summary_without_histogram(tmp_path):
    (tmp_path / "saved").write_text(imported_results.make_summary_text())
    with pytest.raises(Refused, match="no histogram"):
        write_files(compare_written_runs(tmp_path / "saved"), Targets(svg=tmp_path / "a.svg"))


def test_export_is_refused_when_stale_chart_would_remain(tmp_path):
    (tmp_path / "saved").write_text(imported_results.make_summary_text())
    (output_directory := tmp_path / "paper").mkdir()
    (output_directory / "wakeup-tail.svg").write_text("<dc:title>rtpart 1</dc:title>")
    with pytest.raises(Refused, match=r"does not replace: wakeup-tail\.svg"):
        write_files(compare_written_runs(tmp_path / "saved"), Targets(export=output_directory))
    (output_directory / "wakeup-tail.svg").rename(output_directory / "saved.svg")
    assert write_files(compare_written_runs(tmp_path / "saved"), Targets(export=output_directory))


@pytest.mark.parametrize("has_xattrs", [True, False])
@pytest.mark.parametrize("kind", ["csv", "cyclictest_json"])
def test_earlier_report_is_replaced_unless_it_was_edited(imported_report, tmp_path, monkeypatch, kind, has_xattrs):
    def reject_xattr(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    if not has_xattrs:
        monkeypatch.setattr(os, "setxattr", reject_xattr)
    targets = Targets(**{kind: (path := tmp_path / "out")})
    write_files(compare_written_runs(write_run(tmp_path / "run", make_cycles([1]))), targets)
    assert write_files(imported_report, targets) == [path]
    path.write_bytes(edited := path.read_bytes() + b"checked\n")
    with pytest.raises(Refused, match="not an unedited report"):
        write_files(imported_report, targets)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("kind", ["html", "cyclictest-json"])
def test_identity_and_load_command_are_written_only_on_request(rtpart, tmp_path, kind):
    machine = {"machine.json": {"identity": "f00dfeed", "virtual": False}}
    run = write_run(
        tmp_path / "run", make_cycles([1]), attached=machine, load="command", load_command="replay opensesame"
    )
    for options in ([], ["--with-identity"]):
        assert rtpart("report", run, f"--{kind}", tmp_path / "out", *options).code == 0
        text = (tmp_path / "out").read_text()
        assert ("f00dfeed" in text, "opensesame" in text) == (bool(options), bool(options))


def test_redacted_runs_still_differ_in_their_load(tmp_path):
    for name in ("a", "b"):
        write_run(tmp_path / name, make_cycles([1]), load="command", load_command=f"replay {name}")
    assert redact_report(compare_written_runs(tmp_path)).differing_conditions == {
        "load": ("command 1 (omitted)", "command 2 (omitted)")
    }


def test_pdf_has_no_placeholder_font_and_missing_glyphs_are_reported(rtpart, tmp_path):
    (tmp_path / "試験").write_text(imported_results.make_histogram_text([[2, 3]]))
    result = rtpart("report", tmp_path / "試験", "--pdf", tmp_path / "a.pdf", "--json")
    assert (result.codes, "<U+8A66><U+9A13>" in result.json["findings"][0]["message"]) == (["glyphs-missing"], True)
    assert b"LastResort" not in (tmp_path / "a.pdf").read_bytes()
