import os
import subprocess
from pathlib import Path
from threading import Thread

import pytest

from partitioner.model.finding import Refused
from partitioner.system import inputs
from partitioner.system.inputs import MAX_DOCUMENT_BYTES, Capture, read_text


def get_refusal_message(path):
    with pytest.raises(Refused) as caught:
        read_text(Path(path), "bad")
    return str(caught.value)


def test_file_is_read_only_up_to_limit(tmp_path):
    (path := tmp_path / "file").write_bytes(b"x" * MAX_DOCUMENT_BYTES)
    assert len(read_text(path, "bad")) == MAX_DOCUMENT_BYTES
    for size in (MAX_DOCUMENT_BYTES + 1, 1 << 40):
        os.truncate(path, size)
        assert get_refusal_message(path) == f"{path} is larger than the limit of 1 MiB"


def test_endless_pipe_is_refused():
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert "larger than the limit" in get_refusal_message(f"/dev/fd/{endless.stdout.fileno()}")


def test_pipe_is_read_to_eof(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = Thread(target=pipe.write_bytes, args=[b"line\r\n" * 50_000], daemon=True)
    writer.start()
    assert read_text(pipe, "bad") == "line\n" * 50_000


def test_pipe_without_writer_does_not_block(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "WRITER_WAIT_S", 0)
    os.mkfifo(pipe := tmp_path / "pipe")
    assert get_refusal_message(pipe) == f"{pipe} is empty"


@pytest.mark.parametrize(
    ("path", "cause"), [("/dev/zero", "is a device"), ("/", "Is a directory"), ("a\0b", "cannot be a file's name")]
)
def test_path_that_is_not_a_file_is_refused(path, cause):
    assert cause in get_refusal_message(path)


def test_capture_ignores_pipes_and_devices_and_limits_size(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "zeros").symlink_to("/dev/zero")
    (tmp_path / "online").write_text("0-3\n")
    assert [Capture(tmp_path).read_text(f"/{name}") for name in ("pipe", "zeros", "online")] == [None, None, "0-3"]
    os.truncate(tmp_path / "online", 1 << 40)
    with pytest.raises(Refused, match="limit of 16 MiB"):
        Capture(tmp_path).read_text("/online")


def test_non_utf8_file_name_is_reported_in_json(rtpart, tmp_path):
    result = rtpart("plan", tmp_path / "s\udcfcd.toml", "--json")
    assert (result.code, result.codes) == (2, ["spec-invalid"])
