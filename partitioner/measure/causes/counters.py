"""The host's counters for the CPUs that loops run on. Reading them interrupts none of those CPUs."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from partitioner.model.finding import Failure
from partitioner.model.units import US
from partitioner.runs.format import Evidence
from partitioner.system.host import System
from partitioner.system.threads import read_thread

_SMI_COUNT = 0x34
_THROTTLES = tuple(f"{scope}_{cause}_count" for scope in ("core", "package") for cause in ("throttle", "power_limit"))
_KVM = "/sys/kernel/debug/kvm"
_MIN_WAIT_NS = 5 * US


class LoopLocation(Struct, frozen=True):
    """The host CPU and thread of one loop."""

    cpu: int
    tid: int | None
    """The loop's thread on bare metal, or its vCPU thread in a VM."""


class Interval(Struct, frozen=True):
    """All that `evidence` counts happened between these times."""

    start_ns: int
    end_ns: int
    evidence: Evidence


class _Totals(Struct, frozen=True):
    ran_ns: int | None
    waited_ns: int | None
    interrupts: dict[str, int]
    vm_exits: int | None
    smis: int | None
    throttlings: int | None


class HostCounters:
    def __init__(
        self, system: System, locations: Sequence[LoopLocation], qemu_pid: int | None, housekeeping_cpu: int | None
    ) -> None:
        """SMIs stop every CPU, so they are counted on `housekeeping_cpu`."""
        self._system, self._locations, self._housekeeping_cpu = system, locations, housekeeping_cpu
        directories = (name for name in system.list_directory(_KVM) if name.startswith(f"{qemu_pid}-"))
        self._exits = next((f"{_KVM}/{name}/exits" for name in directories), None)
        self._runtimes = self._read_runtimes()
        self._baseline_wait_ns = [0.0 for _ in locations]
        self._start_ns, self._before = time.monotonic_ns(), self._read_totals()

    def read_intervals(self) -> list[Interval]:
        """Return, for each loop, the counter increases since the last call."""
        start_ns, totals = time.monotonic_ns(), self._read_totals()
        end_ns, window = time.monotonic_ns(), start_ns - self._start_ns
        pairs = list(zip(self._before, totals, strict=True))
        preempted = [self._is_preempted(index, *pair, window) for index, pair in enumerate(pairs)]
        tasks = self._read_other_runtimes() if any(preempted) else {}
        intervals = []
        for location, (before, after) in zip(self._locations, pairs, strict=True):
            evidence = Evidence(
                window_ns=window,
                waited_ns=_compute_increase(before.waited_ns, after.waited_ns),
                tasks=dict(tasks.get(location.cpu, Counter()).most_common(5)),
                interrupts=dict(Counter(after.interrupts) - Counter(before.interrupts)),
                vm_exits=_compute_increase(before.vm_exits, after.vm_exits),
                smis=_compute_increase(before.smis, after.smis),
                throttlings=_compute_increase(before.throttlings, after.throttlings),
            )
            intervals.append(Interval(self._start_ns, end_ns, evidence))
        self._start_ns, self._before = start_ns, totals
        return intervals

    def _read_totals(self) -> list[_Totals]:
        system = self._system
        interrupts = read_interrupts(
            system.read_text("/proc/interrupts") or "", [location.cpu for location in self._locations]
        )
        exits = self._exits and system.read_int(self._exits)
        smis = None if self._housekeeping_cpu is None else count_smis(system, self._housekeeping_cpu)
        totals = []
        for location in self._locations:
            directory = f"/sys/devices/system/cpu/cpu{location.cpu}/thermal_throttle"
            events = [count for name in _THROTTLES if (count := system.read_int(f"{directory}/{name}")) is not None]
            ran, waited = self._read_schedstat(location.tid, location.tid) if location.tid else (None, None)
            throttlings = sum(events) if events else None
            totals.append(_Totals(ran, waited, interrupts[location.cpu], exits or None, smis, throttlings))
        return totals

    def _read_schedstat(self, pid: int, tid: int) -> tuple[int, int] | tuple[None, None]:
        fields = (self._system.read_text(f"/proc/{pid}/task/{tid}/schedstat") or "").split()
        return (int(fields[0]), int(fields[1])) if fields else (None, None)

    def _is_preempted(self, index: int, before: _Totals, after: _Totals, window_ns: int) -> bool:
        """Return whether loop `index` may have been preempted. Only then is the expensive scan of all threads done."""
        waited, baseline_ns = _compute_increase(before.waited_ns, after.waited_ns), self._baseline_wait_ns[index]
        if waited is None:
            return False
        self._baseline_wait_ns[index] += (min(waited, window_ns / 20) - baseline_ns) / 8
        # The kernel accounts a wait only when it ends, and the other task may have exited by then.
        return waited > 2 * baseline_ns + _MIN_WAIT_NS or (after.ran_ns == before.ran_ns and self._is_runnable(index))

    def _is_runnable(self, index: int) -> bool:
        tid = self._locations[index].tid
        return (self._system.read_text(f"/proc/{tid}/task/{tid}/stat") or "").rpartition(")")[2].startswith(" R")

    def _read_runtimes(self) -> dict[tuple[int, int], int]:
        threads = (
            (pid, tid)
            for pid in self._system.list_numbered("/proc")
            for tid in self._system.list_numbered(f"/proc/{pid}/task")
        )
        return {thread: self._read_schedstat(*thread)[0] or 0 for thread in threads}

    def _read_other_runtimes(self) -> dict[int, Counter[str]]:
        before, self._runtimes = self._runtimes, self._read_runtimes()
        tasks: dict[int, Counter[str]] = {location.cpu: Counter() for location in self._locations}
        loop_tids = {location.tid for location in self._locations}
        for (pid, tid), total in self._runtimes.items():
            ran = total - before.get((pid, tid), 0)
            if ran > 0 and tid not in loop_tids and (thread := read_thread(self._system, pid, tid)):
                tasks.get(thread.last_cpu, Counter())[format_task_name(thread.name, tid, thread.fifo)] += ran
        return tasks


def count_smis(system: System, cpu: int) -> int | None:
    """Return the SMI count of `cpu` modulo 2**32, or None without the msr driver or the counter."""
    with suppress(OSError, Failure):
        return system.read_msr(cpu, _SMI_COUNT) & 0xFFFFFFFF
    return None


def format_task_name(name: str, tid: int, fifo: int | None) -> str:
    """Format a task for a terminal. `name` is untrusted, so unprintable characters are replaced."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in name)
    return f"{printable} ({tid}, FIFO {fifo})" if fifo else f"{printable} ({tid})"


def read_interrupts(text: str, cpus: Sequence[int]) -> dict[int, dict[str, int]]:
    """Parse the counts of `cpus` from `text`, the content of /proc/interrupts, which has a column per online CPU."""
    header, *lines = text.splitlines() or [""]
    columns = header.split()
    counts: dict[int, dict[str, int]] = {cpu: {} for cpu in cpus}
    cpu_columns = [(cpu, columns.index(f"CPU{cpu}") + 1) for cpu in counts if f"CPU{cpu}" in columns]
    for fields in map(str.split, lines):
        # ERR and MIS have one number for the whole machine, and no description.
        if len(fields) > len(columns) + 1:
            label = fields[0].rstrip(":")
            name = f"IRQ {label} ({fields[-1]})" if label.isdecimal() else label
            for cpu, column in cpu_columns:
                if fields[column] != "0":
                    counts[cpu][name] = int(fields[column])
    return counts


def _compute_increase(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else max(after - before, 0)
