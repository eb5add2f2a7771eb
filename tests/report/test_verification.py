"""Only a complete run whose manifest agrees with its files can pass, and no run is skipped without a finding."""

import json
import shutil

import pytest
from msgspec.structs import replace

from partitioner.model.finding import make_error
from partitioner.model.units import MIB, MS
from partitioner.runs.format import Audited, describe_file
from tests.support import imported_results
from tests.support.agents import HELLO, THREAD, make_cycles, write_run

PASSED = Audited(True, 1, (), ())


def edit_manifest(directory, without_conditions=False, **changes):
    """`without_conditions` makes the run one that an earlier release wrote."""
    manifest = json.loads((directory / "run.json").read_bytes())
    if without_conditions:
        (directory / "conditions.json").unlink()
        del manifest["files"]["conditions.json"]
    (directory / "run.json").write_text(json.dumps(manifest | changes))


@pytest.fixture
def directory(tmp_path):
    attached = {"machine.json": {"virtual": True}}
    return write_run(tmp_path / "runs/good", make_cycles([100, 200]), attached=attached, representative=False)


@pytest.mark.parametrize(
    ("changes", "code_without_conditions"),
    [
        ({"representative": True}, "run-corrupt"),
        ({"duration_ns": 86_400_000 * MS}, "run-incomplete"),
        ({"duration_ns": MS}, "run-incomplete"),
        ({"state": "void"}, "run-void"),
        ({"state": "incomplete"}, "run-incomplete"),
        ({"files": {}}, "run-corrupt"),
    ],
)
def test_edited_manifest_does_not_pass(rtpart, directory, changes, code_without_conditions):
    older = shutil.copytree(directory, directory.with_name("older"))
    edit_manifest(directory, **changes)
    edit_manifest(older, without_conditions=True, **changes)
    results = [rtpart("report", path, "--json") for path in (directory, older)]
    assert [result.codes for result in results] == [["run-corrupt"], [code_without_conditions]]
    assert all(result.code for result in results)


@pytest.mark.parametrize(("without_conditions", "code"), [(False, "run-corrupt"), (True, "run-incomplete")])
def test_interrupted_run_edited_to_complete_does_not_pass(rtpart, tmp_path, without_conditions, code):
    findings = (make_error("run-incomplete", "interrupted", ""),)
    write_run(tmp_path, make_cycles([1, 2]), state="incomplete", findings=findings, duration_ns=9 * MS)
    edit_manifest(tmp_path, without_conditions, state="complete", findings=[])
    assert rtpart("report", tmp_path, "--json").codes == [code]


@pytest.mark.parametrize(("duration_ns", "expected"), [(2 * MS, 0), (4 * MS, 1)])
def test_user_task_may_have_more_cycles_than_its_duration_but_not_fewer(rtpart, tmp_path, duration_ns, expected):
    agent = replace(HELLO, threads=(replace(THREAD, period_ns=MS),))
    write_run(tmp_path, make_cycles([1, 2, 3]), agent=agent, duration_ns=duration_ns)
    assert rtpart("report", tmp_path).code == expected


def test_audit_verdict_must_match_the_stored_audit(rtpart, tmp_path):
    write_run(tmp_path, make_cycles([1]), attached={"audit-after.json": {"ok": False}}, audit_after=PASSED)
    assert rtpart("report", tmp_path, "--json").codes == ["run-corrupt"]


@pytest.mark.parametrize("started", ["yesterday", "", "9999-12-31T23:59:59+00:00"])
def test_invalid_start_time_is_refused(rtpart, directory, tmp_path, started):
    edit_manifest(directory, started=started)
    result = rtpart("report", directory, "--cyclictest-json", tmp_path / "out.json", "--json")
    assert (result.code, result.codes) == (2, ["run-invalid"])


@pytest.mark.slow
def test_file_over_256_mib_is_verified_by_its_checksum(rtpart, directory):
    with (directory / "samples-0.npy").open("r+b") as file:
        file.truncate(257 * MIB)
        stored = describe_file(directory / "samples-0.npy")
        file.write(b"x")
    files = json.loads((directory / "run.json").read_bytes())["files"]
    edit_manifest(directory, files=files | {"samples-0.npy": {"bytes": stored.bytes, "sha256": stored.sha256}})
    assert rtpart("report", directory, "--json").codes == ["run-corrupt"]


@pytest.mark.parametrize("name", ["no-manifest", ".hidden", "a/b/c/d/e/deep"])
def test_skipped_run_is_an_error_that_names_it(rtpart, directory, name):
    skipped = write_run(directory.parent / name, make_cycles([5 * MS]))
    if name == "no-manifest":
        (skipped / "run.json").unlink()
    result = rtpart("report", directory.parent, "--max-missed", "0", "--json")
    assert (result.code, result.codes) == (1, ["run-skipped"])
    assert str(skipped) in result.json["findings"][0]["message"]


def test_broken_link_and_unread_import_are_reported(rtpart, directory):
    (directory.parent / "link").symlink_to("absent")
    (directory.parent / "summary.txt").write_text(imported_results.make_summary_text())
    (directory.parent / "notes.txt").write_text("no result")
    findings = rtpart("report", directory.parent, "--json").json["findings"]
    assert [(finding["code"], finding["severity"]) for finding in findings] == [
        ("run-skipped", "error"),
        ("run-skipped", "warning"),
    ]


def test_run_inside_a_run_is_read_by_a_search_and_reported_otherwise(rtpart, directory):
    write_run(directory / "retry", make_cycles([5 * MS]))
    assert "deadline-missed" in rtpart("report", directory.parent, "--json").codes
    assert rtpart("report", directory, "--json").codes == ["run-skipped"]


def test_copies_of_a_run_or_of_a_file_count_once(rtpart, directory, tmp_path):
    shutil.copytree(directory, directory.with_name("copy"))
    assert rtpart("anonymise", directory, "--out", directory.with_name("public")).code == 0
    (tmp_path / "a").write_text(imported_results.make_summary_text())
    (tmp_path / "b").write_text(imported_results.make_summary_text(), newline="\r\n")
    result = rtpart("report", directory.parent, tmp_path / "a", tmp_path / "b", "--repeats", "--json")
    assert (result.codes, [arm["cycles"] for arm in result.json["arms"]]) == (["run-duplicate"] * 3, [2, 2000])


@pytest.mark.parametrize(
    "conditions",
    [
        {"state": "incomplete"},
        {"duration_ns": 9 * MS},
        {"audit_before": PASSED, "audit_after": Audited(False, 1, ("irqs",), ())},
    ],
)
def test_export_of_a_run_that_cannot_pass_cannot_pass(rtpart, tmp_path, conditions):
    rtpart(
        "report", write_run(tmp_path / "run", make_cycles([1]), **conditions), "--cyclictest-json", tmp_path / "a.json"
    )
    result = rtpart("report", tmp_path / "a.json", "--max-latency", "1s", "--json")
    assert (result.code, result.codes) == (1, ["run-incomplete"])


def test_export_keeps_missed_deadlines_and_the_load(rtpart, tmp_path):
    for name, load in (("idle", None), ("loaded", "cpu")):
        run = write_run(tmp_path / name, make_cycles([10, 2 * MS]), load=load)
        rtpart("report", run, "--cyclictest-json", tmp_path / f"{name}.json")
    result = rtpart(
        "report", tmp_path / "idle.json", tmp_path / "loaded.json", "--repeats", "--max-missed", "0", "--json"
    )
    assert (result.code, [arm["missed"] for arm in result.json["arms"]]) == (1, [3, 3])
    assert result.json["differing_conditions"] == {"load": ["none", "cpu"]}
