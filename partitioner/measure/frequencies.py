"""CPU frequencies during a run, from sources that interrupt no CPU."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from partitioner.machine.facts import Machine
from partitioner.model.cpus import Cpus, parse_cpus
from partitioner.model.units import SECOND
from partitioner.runs.arrays import GrowingArray
from partitioner.system.host import System

FREQUENCIES_FILE = "frequency.npy"
# `source` is a loop's index if the row comes from its hardware counters, and otherwise one of these constants.
LOOP_CPUS, OTHER_CPUS = -1, -2
FREQUENCY_ROW = np.dtype([(name, "<i4") for name in ("second", "source", "low_khz", "high_khz")])
_MAX_KHZ = 10**8
_CPUS = "/sys/devices/system/cpu"


class Cpufreq:
    """Reads the frequency that the kernel measured at each CPU's last tick."""

    def __init__(self, system: System, machine: Machine, loop_cpus: Cpus) -> None:
        # Before Linux 5.19 this read interrupts the CPU. On a tickless CPU it returns the nominal frequency.
        ticking = machine.cpus - parse_cpus((system.read_text(f"{_CPUS}/nohz_full") or "").replace("(null)", ""))
        cpus = ticking if machine.kernel.at_least(5, 19) else frozenset()
        paths = {cpu: path for cpu in cpus if system.exists(path := f"{_CPUS}/cpu{cpu}/cpufreq/scaling_cur_freq")}
        self._system = system
        self._sources = [(LOOP_CPUS if cpu in loop_cpus else OTHER_CPUS, path) for cpu, path in paths.items()]

    def read_frequencies(self) -> list[tuple[int, int]]:
        """Return (source, kHz) pairs."""
        return [(source, khz) for source, path in self._sources if (khz := self._system.read_int(path))]


class FrequencySampler:
    """Writes one row per second and source. Without a source, no file is created."""

    def __init__(self, directory: Path, duration_ns: int, cpufreq: Cpufreq | None) -> None:
        self._path, self._cpufreq = directory / FREQUENCIES_FILE, cpufreq
        self._ranges: dict[int, list[int]] = defaultdict(list)
        self._second, self._last_second = -1, duration_ns // SECOND
        self.array: GrowingArray | None = None

    def add_frequency(self, source: int, khz: int) -> None:
        """Add `khz` to the current second. A loop's value comes from its guest, so it is range-checked."""
        if 0 < khz <= _MAX_KHZ:
            values = [*self._ranges[source], khz]
            self._ranges[source] = [min(values), max(values)]

    def advance_time(self, elapsed_ns: int) -> None:
        second = min(elapsed_ns // SECOND, self._last_second)
        if second <= self._second:
            return
        if self._second >= 0:
            self.flush_rows()
        self._second = second
        for source, khz in self._cpufreq.read_frequencies() if self._cpufreq else ():
            self.add_frequency(source, khz)

    def flush_rows(self) -> None:
        if rows := [(max(self._second, 0), source, *bounds) for source, bounds in sorted(self._ranges.items())]:
            self.array = self.array or GrowingArray(self._path, FREQUENCY_ROW)
            self.array.append(np.array(rows, FREQUENCY_ROW))
        self._ranges.clear()
