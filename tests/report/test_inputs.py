import pytest

from partitioner.model.finding import Refused
from partitioner.report.inputs import find_inputs


def test_search_finds_runs_once_in_natural_order_and_skips_hidden_ones(tmp_path):
    for name in ("runs/vm-10", "runs/vm-9", ".warm-up"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "run.json").write_text("{}")
    (tmp_path / "latest").symlink_to("runs/vm-9")
    found, _ = find_inputs([tmp_path / "runs", tmp_path / "runs/vm-10/run.json", tmp_path])
    assert found == [tmp_path / "runs/vm-9", tmp_path / "runs/vm-10"]


def test_directory_without_run_is_refused(tmp_path):
    with pytest.raises(Refused, match="contains none"):
        find_inputs([tmp_path])


def test_incomplete_experiment_yields_accepted_runs_and_missing_count(tmp_path):
    for name in ("runs/vm-1", "attempts/vm-2.1"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "run.json").write_text("{}")
    (tmp_path / "experiment.json").write_text('{"order": ["vm-2", "vm-1"]}')
    found, (finding, attempt) = find_inputs([tmp_path / "experiment.json"])
    assert (found, finding.code, finding.severity) == ([tmp_path / "runs/vm-1"], "experiment-incomplete", "error")
    assert "1 of the experiment's 2 runs" in finding.message
    assert (attempt.code, attempt.severity, "vm-2.1" in attempt.message) == ("run-skipped", "note", True)
