import numpy as np
from msgspec.structs import replace

from partitioner import api
from partitioner.agent.messages import Extent, Samples
from partitioner.measure.pmu import COUNTED
from partitioner.measure.writer import Writer
from partitioner.runs.arrays import SAMPLE
from tests.support.agents import HELLO, make_counters, make_cycles, make_manifest


def test_writer_records_cache_misses_and_ipc_of_counted_cycles(tmp_path):
    plain = make_cycles([1, 2, 3])
    plain["flags"] = [COUNTED, 0, COUNTED]
    counts = np.array([[1000, 250, 40], [9, 9, 9], [3000, 6000, 2]], "<u8")
    records = np.hstack([plain.view(np.uint8).reshape(3, SAMPLE.itemsize), counts.view(np.uint8)])
    run = make_manifest(agent=replace(HELLO, threads=(replace(HELLO.threads[0], pmu=True),)), state="complete")
    writer = Writer(tmp_path, run, raw=True)
    writer.add_samples(Samples(0, records.shape[1], records.tobytes()))
    writer.update_counters((make_counters(plain),))
    writer.finish_run(run)

    stored = api.read_run(tmp_path)
    pmu = stored.results[0].pmu
    assert (pmu.cycles, pmu.cpu_cycles, pmu.instructions, pmu.cache_misses) == (2, 4000, 6250, Extent(2, 40, 42))
    assert pmu.ipc_histogram.upper_ns == (250, 2007)
    assert stored.pmu()["cache_misses"].tolist() == [40, 2]
    assert stored.pmu()["release_ns"].tolist() == stored.samples()["release_ns"][::2].tolist()
