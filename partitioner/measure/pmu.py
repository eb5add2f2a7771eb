"""Cache misses and instructions per cycle of one loop, from the hardware counters in its samples."""

from pathlib import Path

import numpy as np

from partitioner.agent.messages import Extent, Samples
from partitioner.runs.arrays import SAMPLE, GrowingArray
from partitioner.runs.buckets import BUCKETS, count_buckets, make_histogram
from partitioner.runs.format import Pmu

COUNTED = 4
_COUNTS = ("cpu_cycles", "instructions", "cache_misses")
# The agent's complete record: guest/probe/sample.h.
_RECORD = np.dtype(SAMPLE.descr + [(name, "<u8") for name in _COUNTS])
ROW = np.dtype([(name, "<i8") for name in ("release_ns", *_COUNTS)])
_MAX_COUNT = 2**40  # far more than a cycle of 10 s can count, and small enough to sum


class PmuRecorder:
    def __init__(self, directory: Path, index: int, capacity: int, raw: bool) -> None:
        self._capacity = capacity
        self._totals = dict.fromkeys(("cycles", *_COUNTS), 0)
        self._min_misses, self._max_misses = _MAX_COUNT, 0
        self._misses, self._ipc = np.zeros((2, BUCKETS), np.int64)
        self.raw = GrowingArray(directory / f"pmu-{index}.npy", ROW) if raw else None

    def add_samples(self, samples: Samples) -> int:
        """Record `samples`, and return the median CPU frequency of their cycles in kHz, or 0 if none was counted."""
        if samples.stride < _RECORD.itemsize:
            return 0
        record_bytes = np.frombuffer(samples.records, np.uint8).reshape(-1, samples.stride)
        records = record_bytes[:, : _RECORD.itemsize].copy().view(_RECORD).reshape(-1)
        records = records[records["flags"] & COUNTED > 0][: self._capacity - self._totals["cycles"]]
        if not len(records):
            return 0
        rows = np.empty(len(records), ROW)
        rows["release_ns"] = records["release_ns"]
        self._totals["cycles"] += len(rows)
        for name in _COUNTS:
            rows[name] = records[name].clip(0, _MAX_COUNT)
            self._totals[name] = min(self._totals[name] + int(rows[name].sum()), 2**63 - 1)
        misses = rows["cache_misses"]
        self._min_misses, self._max_misses = (
            min(self._min_misses, int(misses.min())),
            max(self._max_misses, int(misses.max())),
        )
        self._misses += count_buckets(misses)
        self._ipc += count_buckets(1000 * rows["instructions"] // np.maximum(rows["cpu_cycles"], 1))
        if self.raw:
            self.raw.append(rows)
        return int(np.median(10**6 * rows["cpu_cycles"] // np.maximum(records["execution_ns"], 1)))

    def get_result(self) -> Pmu | None:
        cycles, cpu_cycles, instructions, misses = self._totals.values()
        extent = Extent(self._min_misses, self._max_misses, misses)
        return (
            Pmu(cycles, cpu_cycles, instructions, extent, *map(make_histogram, (self._misses, self._ipc)))
            if cycles
            else None
        )
