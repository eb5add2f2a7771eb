import numpy as np

from partitioner.agent.messages import Counters, Extent, Samples
from partitioner.measure.recorder import Recorder, read_samples
from partitioner.model.units import MS, SECOND
from partitioner.runs.arrays import SAMPLE
from tests.support.agents import ORIGIN, make_counters, make_cycles


def record_batches(directory, batches):
    recorder = Recorder(directory, 0, MS, 10 * SECOND, raw=True)
    for batch in batches:
        recorder.add_samples(batch, ORIGIN)
    recorder.end_series()
    recorder.sync_files()
    recorder.close()
    return recorder.get_result(Counters())


def test_series_and_worst_cycles_are_independent_of_batching(tmp_path):
    records = make_cycles(np.random.default_rng(1).lognormal(10, 2, 5000).astype(int))
    result = record_batches(tmp_path, np.array_split(records, 37))
    series = np.load(tmp_path / "series-0.npy")
    seconds = (records["release_ns"] - ORIGIN) // SECOND
    assert series["second"].tolist() == np.unique(seconds).tolist()
    for row in series:
        expected = make_counters(records[seconds == row["second"]])
        assert (row["cycles"], row["missed"], row["skipped"]) == (expected.cycles, expected.missed, expected.skipped)
        assert (row["wakeup_max_ns"], row["wakeup_sum_ns"]) == (expected.wakeup_ns.max, expected.wakeup_ns.sum)
    worst = np.sort(records, order="wakeup_ns")[::-1][:20]
    assert [cycle.release_ns for cycle in result.worst] == worst["release_ns"].tolist()
    assert np.array_equal(np.load(tmp_path / "samples-0.npy"), records)


def test_worst_cycles_include_long_execution(tmp_path):
    result = record_batches(tmp_path, [make_cycles(np.arange(100), [900_000] + [1] * 99)])
    assert (result.worst[0].wakeup_ns, result.worst[0].execution_ns) == (0, 900_000)


def test_period_is_not_measured_across_lost_samples(tmp_path):
    records = make_cycles([10, 30, 0, 0, 20, 10])
    assert record_batches(tmp_path, [records[:1], records[1:2], records[4:]]).period_ns == Extent(
        MS - 10, MS + 20, 2 * MS + 10
    )


def test_recorder_limits_random_records_to_capacity(tmp_path):
    noise = np.frombuffer(np.random.default_rng(1).bytes(32 * 30_000), SAMPLE)
    assert record_batches(tmp_path, np.array_split(noise, 7)).wakeup.total == 10_000
    assert len(np.load(tmp_path / "series-0.npy")) <= 11


def test_read_samples_ignores_fields_of_newer_agent():
    records = make_cycles([1, 2, 3])
    wider = b"".join(record.tobytes() + bytes(8) for record in records)
    assert np.array_equal(read_samples(Samples(0, 40, wider)), records)
