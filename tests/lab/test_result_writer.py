import pytest

from partitioner.lab.result_writer import open_results_directory
from partitioner.model.finding import Refused


def test_earlier_results_are_never_written_over(tmp_path):
    (tmp_path / "result.json").touch()
    with pytest.raises(Refused, match="already exists"), open_results_directory("case", tmp_path):
        pass


def test_concurrent_runs_get_separate_directories_that_are_removed_if_unused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_results_directory("case", None) as first, open_results_directory("case", None) as second:
        (first / "log").touch()
    assert first.is_dir() and not second.exists()
