import json
import resource
from types import SimpleNamespace

import numpy as np
import pytest

from partitioner.agent.messages import Samples
from partitioner.measure import writer
from partitioner.measure.outcome import WriteFailed
from partitioner.model.finding import Refused
from partitioner.runs.format import read_run
from tests.support.agents import make_counters, make_cycles, make_manifest


def test_unfinished_run_keeps_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_S", 0)
    records = make_cycles(np.full(3500, 7))
    writing = writer.Writer(tmp_path, make_manifest(), raw=True)
    writing.add_samples(Samples(0, 32, records[:2500].tobytes()))
    writing.update_counters((make_counters(records[:2500]),))
    writing.add_samples(Samples(0, 32, records[2500:].tobytes()))
    run, results = read_run(tmp_path)
    assert run.state == "running"
    assert results.loops[0].counters.cycles == results.loops[0].wakeup.total == 2500
    assert len(np.load(tmp_path / "samples-0.npy")) == 2500
    assert np.load(tmp_path / "series-0.npy")["cycles"].tolist() == [1000, 1000]
    writing.finish_run(run)


@pytest.mark.parametrize(
    ("out", "code"), [(".", "out-exists"), ("file", "out-exists"), ("link", "out-exists"), ("file/a", "out-unwritable")]
)
def test_writer_does_not_overwrite_existing_files(tmp_path, out, code):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(Refused) as refusal:
        writer.Writer(tmp_path / out, make_manifest(), raw=False)
    assert refusal.value.findings[0].code == code
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "link"]


def test_checkpoint_interval_grows_after_first_seconds(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(writer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    run_writer, records = writer.Writer(tmp_path, make_manifest(), raw=False), make_cycles(np.full(42, 7))
    saved_times = {}
    for count in range(1, len(records)):
        clock.now = count / 2 if count < 20 else count / 2 + 0.5
        run_writer.add_samples(Samples(0, 32, records[count - 1 : count].tobytes()))
        run_writer.update_counters((make_counters(records[:count]),))
        saved_times.setdefault(
            json.loads((tmp_path / "results.json").read_bytes())["loops"][0]["counters"]["cycles"], clock.now
        )
    run_writer.close()
    assert list(saved_times.values()) == [second + 0.5 for second in (*range(11), 20)]


def test_statistics_stay_consistent_when_raw_samples_cannot_be_written(tmp_path):
    run_writer, records = writer.Writer(tmp_path, make_manifest(), raw=True), make_cycles(np.full(100_000, 7))
    run_writer.add_samples(Samples(0, 32, records.tobytes()))
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, original_limits[1]))
    try:
        with pytest.raises(WriteFailed, match=f"{tmp_path}: File too large"):
            run_writer.update_counters((make_counters(records),))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    (loop,) = run_writer.get_results().loops
    assert loop.counters.cycles == loop.wakeup.total == 100_000
    # The array has a gap, so it never gets a checksum.
    with pytest.raises(WriteFailed):
        run_writer.finish_run(make_manifest())
    run_writer.close()
