"""Writes a run directory incrementally during the run."""

import os
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from partitioner.agent.messages import BusSamples, Counters, RunState, Samples
from partitioner.measure.causes.observer import HostObserver
from partitioner.measure.frequencies import FREQUENCIES_FILE, Cpufreq, FrequencySampler
from partitioner.measure.outcome import WriteFailed
from partitioner.measure.pmu import PmuRecorder
from partitioner.measure.recorder import BusRecorder, Recorder, read_samples
from partitioner.model.codec import encode_json
from partitioner.model.finding import make_error
from partitioner.model.units import MIB
from partitioner.runs.arrays import Records
from partitioner.runs.format import CONDITIONS, MANIFEST, RESULTS, Results, Run, describe_file, extract_conditions
from partitioner.system.outputs import check_free, make_exists_error, save_result

TRACE = "trace.txt"
CHECKPOINT_S = 10.0
EARLY_CHECKPOINT_S = 1.0
# Each of 256 loops can have a full ring to send before the status that counts it.
_MAX_PENDING = 256 * MIB


class Writer:
    """Raises WriteFailed if a file cannot be written. `get_results` still works afterwards."""

    def __init__(
        self, path: Path, run: Run, raw: bool, observer: HostObserver | None = None, cpufreq: Cpufreq | None = None
    ) -> None:
        check_free(path)
        path.mkdir(parents=True, exist_ok=True)
        # Files are written through a descriptor, so that renaming the directory does not split or lose the run.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._close_directory = weakref.finalize(self, os.close, descriptor)
        self._path, self._directory = path, Path(f"/proc/self/fd/{descriptor}")
        self.bus = BusRecorder()
        self._observer, self._periods = observer, run.periods_ns
        self._frequencies = FrequencySampler(self._directory, run.duration_ns, cpufreq)
        self._counters = tuple(Counters() for _ in self._periods)
        self._pending: dict[int, list[Records]] = defaultdict(list)
        self._pending_bytes = 0
        self._start_time = time.monotonic()
        with self._translate_errors():
            self._create_files(run, raw)

    def _create_files(self, run: Run, raw: bool) -> None:
        directory, periods, threads = self._directory, self._periods, run.agent.threads
        try:
            (directory / RESULTS).touch(exist_ok=False)
        except FileExistsError:
            raise make_exists_error(self._path) from None
        loops = range(len(threads))
        self._recorders = [Recorder(directory, index, periods[index], run.duration_ns, raw) for index in loops]
        self._pmus = {
            index: PmuRecorder(directory, index, run.duration_ns // periods[index], raw)
            for index in loops
            if threads[index].pmu
        }
        self._names = {RESULTS, *(path.name for path in directory.glob("*.npy"))}
        self._write_checkpoint()
        save_result(directory / MANIFEST, encode_json(run))

    def attach_document(self, name: str, data: object) -> None:
        """Store `data` as the JSON file `name` beside the manifest, unless it is None."""
        if data is not None:
            with self._translate_errors():
                save_result(self._directory / name, encode_json(data))
            self._names.add(name)

    def add_item(self, item: Samples | BusSamples | RunState) -> None:
        if isinstance(item, Samples):
            self.add_samples(item)
        elif isinstance(item, BusSamples):
            self.bus.add_samples(item)
        else:
            self.bus.counters = item.fieldbus
            self.update_counters(item.loops)

    def add_samples(self, samples: Samples) -> None:
        """Buffer `samples` until the status that counts them arrives, so that every checkpoint is consistent."""
        self._pending_bytes += len(samples.records) + 256
        if samples.loop < len(self._recorders) and self._pending_bytes <= _MAX_PENDING:
            self._pending[samples.loop].append(read_samples(samples))
            if samples.loop in self._pmus:
                self._frequencies.add_frequency(samples.loop, self._pmus[samples.loop].add_samples(samples))

    def update_counters(self, counters: tuple[Counters, ...]) -> None:
        """Record the buffered samples. `counters` has one entry for each loop."""
        for index, batches in self._pending.items():
            records = np.concatenate(batches)
            self._recorders[index].add_samples(records, counters[index].first_release_ns)
            if self._observer:
                self._observer.add_records(index, records)
        self._pending.clear()
        self._pending_bytes = 0
        self._counters = counters
        with self._translate_errors():
            if counters and counters[0].cycles:
                self._frequencies.advance_time((counters[0].cycles + counters[0].skipped - 1) * self._periods[0])
            if self._is_checkpoint_due():
                self._write_checkpoint()

    def get_results(self, with_causes: bool = True) -> Results:
        """Return the statistics in memory. Does no I/O."""
        loops = [
            recorder.get_result(counters) for recorder, counters in zip(self._recorders, self._counters, strict=True)
        ]
        for index, pmu in self._pmus.items():
            loops[index] = replace(loops[index], pmu=pmu.get_result())
        if self._observer and with_causes:
            loops = [self._observer.add_causes(index, loop) for index, loop in enumerate(loops)]
        return Results(tuple(loops), fieldbus=self.bus.get_result())

    def get_path(self) -> Path:
        """Return the directory's current path: the original one, unless it was renamed."""
        with suppress(OSError):
            if not (self._path.exists() and self._path.samefile(self._directory)):
                self._path = self._directory.resolve(strict=True)
        return self._path

    def finish_run(self, run: Run) -> Run:
        """Write the final results and the manifest, close every file, and return `run` with the checksums."""
        with self._translate_errors():
            self._frequencies.flush_rows()
            for recorder in self._recorders:
                recorder.end_series()
            self._write_checkpoint(final=True)
            self.attach_document(CONDITIONS, extract_conditions(run))
            run = replace(run, files={name: describe_file(self._directory / name) for name in self._names})
            save_result(self._directory / MANIFEST, encode_json(run))
        self.close()
        return run

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()
        for array in filter(None, (self._frequencies.array, *(pmu.raw for pmu in self._pmus.values()))):
            array.close()
        self._close_directory()

    def _is_checkpoint_due(self) -> bool:
        """The first cycles are saved at once, and the first CHECKPOINT_S of a run more often than the rest."""
        if not self._has_saved_cycles:
            return any(counters.cycles for counters in self._counters)
        is_early = self._checkpoint_time - self._start_time < CHECKPOINT_S
        return time.monotonic() - self._checkpoint_time >= (EARLY_CHECKPOINT_S if is_early else CHECKPOINT_S)

    def _write_checkpoint(self, final: bool = False) -> None:
        for recorder in self._recorders:
            recorder.sync_files()
        for pmu in self._pmus.values():
            if pmu.raw:
                pmu.raw.sync()
        if self._frequencies.array:
            self._frequencies.array.sync()
            self._names.add(FREQUENCIES_FILE)
        # A cause is assigned once, against the run's baseline, which early checkpoints do not have yet.
        results = self.get_results(with_causes=final or time.monotonic() - self._start_time >= CHECKPOINT_S)
        if self._observer and (text := self._observer.format_traces()):
            save_result(self._directory / TRACE, text.encode())
            self._names.add(TRACE)
        save_result(self._directory / RESULTS, encode_json(results))
        self._has_saved_cycles = any(counters.cycles for counters in self._counters)
        self._checkpoint_time = time.monotonic()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as write_error:
            message = f"cannot write the run to {self.get_path()}: {write_error.strerror or write_error}"
            remedy = "set --out to a directory that stays writable and has enough free space, and measure again"
            raise WriteFailed(make_error("run-not-saved", message, remedy)) from write_error
