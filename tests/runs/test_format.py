import json

import pytest

from partitioner.model.codec import encode_json
from partitioner.model.finding import Refused
from partitioner.runs.format import build_schema, read_run
from partitioner.system.documents import check_document
from partitioner.system.paths import get_shipped_path
from tests.support.agents import make_cycles, write_run
from tests.support.golden import assert_golden


@pytest.fixture
def run_directory(tmp_path):
    return write_run(tmp_path / "run", make_cycles([1, 2, 3]))


def get_read_error(path):
    with pytest.raises(Refused) as raised:
        read_run(path)
    return raised.value.findings[0]


def test_shipped_schema_matches_types_and_accepts_run(run_directory):
    assert_golden(get_shipped_path("schemas/run.json"), encode_json(build_schema()))
    assert (
        check_document(json.loads((run_directory / "run.json").read_bytes()), "run", run_directory, "run-invalid") == []
    )


def test_read_run_accepts_manifest_path(run_directory):
    assert read_run(run_directory / "run.json") == read_run(run_directory)


@pytest.mark.parametrize("name", ["results.json", "series-0.npy", "samples-0.npy"])
def test_read_run_detects_changed_or_missing_file(run_directory, name):
    (run_directory / name).write_bytes((run_directory / name).read_bytes()[:-1] + b"x")
    assert get_read_error(run_directory).code == "run-corrupt"
    (run_directory / name).unlink()
    assert name in get_read_error(run_directory).message


@pytest.mark.parametrize(
    ("text", "reason"),
    [(b"", "is empty"), (b"\xff", "malformed"), (b"[]", "object"), (b'{"version": 2}', "version 2")],
)
def test_read_run_refuses_invalid_manifest(run_directory, text, reason):
    (run_directory / "run.json").write_bytes(text)
    assert reason in get_read_error(run_directory).message
