"""Aggregates samples into histograms, a time series and the worst cycles, in constant memory."""

from pathlib import Path

import numpy as np

from partitioner.agent.messages import BusSamples, BusTally, Counters, Extent, Samples
from partitioner.model.units import SECOND
from partitioner.runs.arrays import INJECTED, MAXIMA, MISSED, SAMPLE, SECOND_ROW, SUMS, GrowingArray, Records
from partitioner.runs.buckets import BUCKETS, Values, count_buckets, make_histogram
from partitioner.runs.fieldbus import BusResult
from partitioner.runs.format import Cycle, LoopResult
from partitioner.runs.histogram import LARGEST

WORST = 20
_BUS_SAMPLE = np.dtype([("metric", "<u8"), ("value", "<i8")])  # guest/fieldbus/bus.h


def read_samples(samples: Samples) -> Records:
    rows = np.frombuffer(samples.records, np.uint8).reshape(-1, samples.stride)
    records: Records = rows[:, : SAMPLE.itemsize].copy().view(SAMPLE).reshape(-1)
    return records


class Recorder:
    """Aggregates one loop's samples. They come from a guest, so each is checked before use as an index, size or sum."""

    def __init__(self, directory: Path, index: int, period_ns: int, duration_ns: int, raw: bool) -> None:
        self._period_ns = period_ns
        self._last_second = duration_ns // SECOND
        self._capacity = duration_ns // period_ns
        self._wakeup, self._execution, self._period = np.zeros((3, BUCKETS), np.int64)
        self._periods = Extent(min=LARGEST)
        self._worst = self._last = np.empty(0, SAMPLE)
        self._row = np.empty(0, SECOND_ROW)
        self._series = GrowingArray(directory / f"series-{index}.npy", SECOND_ROW)
        self._raw = GrowingArray(directory / f"samples-{index}.npy", SAMPLE) if raw else None

    def add_samples(self, records: Records, first_release_ns: int) -> None:
        records = records[: self._capacity]
        if not len(records):
            return
        self._capacity -= len(records)
        if self._raw:
            self._raw.append(records)
        wakeup, execution = (records[name].clip(0, LARGEST) for name in ("wakeup_ns", "execution_ns"))
        self._wakeup += count_buckets(wakeup)
        self._execution += count_buckets(execution)
        self._add_periods(np.concatenate([self._last, records]))
        self._last = records[-1:].copy()
        self._worst = _select_worst(np.concatenate([self._worst, _select_worst(records)]))
        self._add_seconds(records, records["release_ns"] - first_release_ns, wakeup, execution)

    def get_result(self, counters: Counters) -> LoopResult:
        worst = [
            Cycle(release, wakeup, execution, skipped, bool(flags & INJECTED))
            for release, wakeup, execution, skipped, flags in self._worst.tolist()
        ]
        return LoopResult(
            counters=counters,
            wakeup=make_histogram(self._wakeup),
            execution=make_histogram(self._execution),
            period=make_histogram(self._period),
            period_ns=self._periods if self._period.any() else Extent(),
            worst=tuple(sorted(worst, key=lambda cycle: -cycle.wakeup_ns - cycle.execution_ns)),
        )

    def sync_files(self) -> None:
        for array in filter(None, (self._series, self._raw)):
            array.sync()

    def end_series(self) -> None:
        """Append the last second, which later batches could have extended."""
        self._series.append(self._row)
        self._row = self._row[:0]

    def close(self) -> None:
        for array in filter(None, (self._series, self._raw)):
            array.close()

    def _add_periods(self, records: Records) -> None:
        """Record the intervals between consecutive cycle starts, except across lost samples."""
        release = records["release_ns"]
        expected = (records["skipped"][:-1].astype(np.int64) + 1) * self._period_ns
        # A user task may follow a fieldbus clock, so its period is not exact.
        adjacent = np.abs(np.diff(release) - expected) < self._period_ns / 2
        periods = np.diff(release + records["wakeup_ns"])[adjacent].clip(0, LARGEST)
        if len(periods):
            self._period += count_buckets(periods)
            extent = self._periods
            total = min(extent.sum + int(periods.sum(dtype=np.float64)), 2**63 - 1)
            self._periods = Extent(min(extent.min, int(periods.min())), max(extent.max, int(periods.max())), total)

    def _add_seconds(self, records: Records, since_start: Values, wakeup: Values, execution: Values) -> None:
        """The newest second stays open, because the next batch may add to it."""
        floor = self._row["second"][0] if len(self._row) else 0
        seconds = np.maximum.accumulate((since_start // SECOND).clip(floor, self._last_second))
        starts = np.flatnonzero(np.diff(seconds, prepend=-1))
        skipped = records["skipped"].astype(np.int64)
        rows = np.empty(len(starts), SECOND_ROW)
        rows["second"] = seconds[starts]
        summed = (np.ones_like(skipped), skipped + (records["flags"] & MISSED), skipped, wakeup, execution)
        for name, values in zip(SUMS, summed, strict=True):
            rows[name] = np.add.reduceat(values, starts)
        for name, values in zip(MAXIMA, (wakeup, execution), strict=True):
            rows[name] = np.maximum.reduceat(values, starts)
        if len(self._row) and floor == seconds[0]:
            for name in SUMS:
                rows[name][:1] += self._row[name]
            for name in MAXIMA:
                rows[name][:1] = np.maximum(rows[name][:1], self._row[name])
        else:
            self._series.append(self._row)
        self._series.append(rows[:-1])
        self._row = rows[-1:]


class BusRecorder:
    def __init__(self) -> None:
        self.counters: BusTally | None = None
        self._buckets = np.zeros((2, BUCKETS), np.int64)

    def add_samples(self, samples: BusSamples) -> None:
        records = np.frombuffer(samples.records, _BUS_SAMPLE)
        for metric, buckets in enumerate(self._buckets):
            buckets += count_buckets(records["value"][records["metric"] == metric].clip(0, LARGEST))

    def get_result(self) -> BusResult | None:
        return BusResult(self.counters, *map(make_histogram, self._buckets)) if self.counters else None


def _select_worst(records: Records) -> Records:
    """Return the records with the largest wake-up latencies and the largest response times."""
    if len(records) <= WORST:
        return records
    delays = (records["wakeup_ns"], records["wakeup_ns"] + records["execution_ns"])
    worst: Records = records[np.union1d(*(np.argpartition(delay, -WORST)[-WORST:] for delay in delays))]
    return worst
