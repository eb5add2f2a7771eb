"""Polls the host during a run, and assigns a cause to each of the worst cycles."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from threading import Event, Lock, Thread

from msgspec import Struct
from msgspec.structs import replace

from partitioner.agent import messages
from partitioner.measure.causes import classify, trace
from partitioner.measure.causes.clock import ClockLink
from partitioner.measure.causes.counters import HostCounters, Interval, LoopLocation
from partitioner.measure.causes.time_breakdown import TimeBreakdown, classify_trace, compute_breakdown
from partitioner.measure.recorder import WORST
from partitioner.measure.target import Target
from partitioner.model.units import format_time
from partitioner.runs.arrays import Records
from partitioner.runs.format import Cause, Cycle, LoopResult, Run
from partitioner.runs.histogram import Histogram
from partitioner.system.host import System
from partitioner.system.threads import list_process_threads
from partitioner.system.vms.hypervisor import read_qemu_pid

_POLL_INTERVAL_S = 0.05
_SLEEP_RATIO = 4  # sleep time per unit of polling time, which bounds the CPU usage on a large or slow machine
_MAX_HISTORY = 1200
_MAX_TRACE_LINES = 2000
_NO_EVIDENCE = Cause(kind="unexplained", detail="the host has no evidence for that time")


class _TracedCycle(Struct, frozen=True):
    response_ns: int
    breakdown: TimeBreakdown
    text: str


class HostObserver:
    """Its threads inherit the caller's CPUs."""

    def __init__(self, system: System, target: Target, run: Run, clock: ClockLink | None, stack: ExitStack) -> None:
        """`clock` is None if the loop runs on the host."""
        qemu_pid = read_qemu_pid(system, target.vm) if target.vm else None
        self._locations = [_locate_loop(system, target, qemu_pid, thread) for thread in run.agent.threads]
        self._clock, self._periods, self._threshold = clock, run.periods_ns, run.trace_ns
        self._history: list[deque[Interval]] = [deque(maxlen=_MAX_HISTORY) for _ in self._locations]
        self._causes: list[dict[int, Cause]] = [{} for _ in self._locations]
        self._traced: list[dict[int, _TracedCycle]] = [{} for _ in self._locations]
        self._spikes: deque[tuple[int, int, int]] = deque()
        self._lock, self._stop = Lock(), Event()
        self._readers = {} if run.trace_ns is None else trace.start_tracing(system, target.loop_cpus, stack)
        self._counters = HostCounters(
            system, self._locations, qemu_pid, min(target.housekeeping_cpus - target.loop_cpus, default=None)
        )
        jobs = (self._read_counters, self._read_spikes) if self._readers else (self._read_counters,)
        self._threads = [Thread(target=self._poll_until_stopped, args=[job], daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        stack.callback(self.stop)

    def stop(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            for thread in self._threads:
                thread.join()
            self._read_counters()
            self._read_spikes()

    def add_records(self, loop: int, records: Records) -> None:
        if self._threshold is not None:
            response = records["wakeup_ns"] + records["execution_ns"]
            for index in sorted(response.argsort()[-WORST:]):
                if response[index] > self._threshold and len(self._spikes) < _MAX_HISTORY:
                    self._spikes.append((loop, int(records["release_ns"][index]), int(response[index])))

    def add_causes(self, loop: int, result: LoopResult) -> LoopResult:
        """Return `result` with causes. A cycle whose evidence is incomplete has no cause yet."""
        with self._lock:
            history = list(self._history[loop])
        times = _compute_median(result.wakeup), _compute_median(result.execution)
        baseline = classify.compute_baseline([interval.evidence for interval in history], *times, self._periods[loop])
        known = self._causes[loop]
        causes = {
            cycle.release_ns: known.get(cycle.release_ns)
            or self._classify_cycle(loop, cycle, result.worst[:rank], history, baseline)
            for rank, cycle in enumerate(result.worst)
        }
        self._causes[loop] = {release: cause for release, cause in causes.items() if cause}
        return replace(result, worst=tuple(replace(cycle, cause=causes[cycle.release_ns]) for cycle in result.worst))

    def format_traces(self) -> str:
        with self._lock:
            return "".join(traced.text for loop in self._traced for _, traced in sorted(loop.items()))

    def _poll_until_stopped(self, job: Callable[[], None]) -> None:
        poll_time_s = 0.0
        while not self._stop.wait(max(_POLL_INTERVAL_S, _SLEEP_RATIO * poll_time_s)):
            start_time = time.thread_time()
            job()
            poll_time_s = min(time.thread_time() - start_time, 1)

    def _read_counters(self) -> None:
        intervals = self._counters.read_intervals()
        with self._lock:
            for history, interval in zip(self._history, intervals, strict=True):
                history.append(interval)

    def _read_spikes(self) -> None:
        while self._spikes:
            self._read_spike(*self._spikes[0])
            self._spikes.popleft()

    def _read_spike(self, loop: int, release_ns: int, response_ns: int) -> None:
        traces, location, host_time = self._traced[loop], self._locations[loop], self._convert_to_host(release_ns)
        smallest_release = (
            min(traces, key=lambda release: traces[release].response_ns) if len(traces) == WORST else None
        )
        if (
            not host_time
            or location.cpu not in self._readers
            or (smallest_release is not None and traces[smallest_release].response_ns >= response_ns)
        ):
            return
        start, error = host_time
        # With a larger clock error, the trace could cover the wrong interval.
        if error > response_ns / 4 or not (
            events := self._readers[location.cpu].read_window(start, start + response_ns)
        ):
            return
        title = (
            f"# loop {loop}, release_ns {release_ns}: {format_time(response_ns)} from {start / 1e9:.6f}"
            f" on the host's clock, to within {format_time(error)}; {len(events)} events"
        )
        text = "\n".join([title, *(event.line for event in events[:_MAX_TRACE_LINES]), "\n"])
        with self._lock:
            if smallest_release is not None:
                del traces[smallest_release]
            traces[release_ns] = _TracedCycle(
                response_ns, compute_breakdown(events, start, start + response_ns, location.tid), text
            )

    def _convert_to_host(self, time_ns: int) -> tuple[int, int] | None:
        return self._clock.convert_to_host(time_ns) if self._clock else (time_ns, 0)

    def _classify_cycle(
        self, loop: int, cycle: Cycle, worse: Sequence[Cycle], history: Sequence[Interval], baseline: classify.Baseline
    ) -> Cause | None:
        response, host_time = cycle.wakeup_ns + cycle.execution_ns, self._convert_to_host(cycle.release_ns)
        ended = self._stop.is_set()
        if not host_time or not history:
            return _NO_EVIDENCE if ended else None
        start, end = host_time[0] - host_time[1], host_time[0] + host_time[1] + response
        if not ended and (history[-1].start_ns <= end or (loop, cycle.release_ns, response) in list(self._spikes)):
            return None
        intervals = [interval for interval in history if interval.end_ns >= start and interval.start_ns <= end]
        if not intervals or not -(2**63) < host_time[0] < 2**63:
            return _NO_EVIDENCE
        evidence = classify.sum_evidence([interval.evidence for interval in intervals])
        # The kernel accounts a wait when it ends.
        since = intervals[0].start_ns - host_time[0] + cycle.release_ns
        others = ((other.release_ns, other.wakeup_ns + other.execution_ns) for other in worse)
        claimed = sum(late for release, late in others if 0 <= release + late - since <= evidence.window_ns)
        cause = classify.classify_evidence(evidence, response, baseline, claimed)
        if traced := self._traced[loop].get(cycle.release_ns):
            cause = classify_trace(traced.breakdown, cause, evidence.waited_ns, response, baseline)
        return replace(cause, host_release_ns=host_time[0], clock_error_ns=host_time[1], evidence=evidence)


def _locate_loop(system: System, target: Target, qemu_pid: int | None, loop: messages.Thread) -> LoopLocation:
    if not target.vm:
        return LoopLocation(loop.cpu, loop.tid)
    # Loop vCPUs are numbered from 1. Any other vCPU has no dedicated host CPU.
    cpu = dict(enumerate(sorted(target.loop_cpus), start=1)).get(loop.cpu, -1)
    vcpus = (
        (thread.tid for thread in list_process_threads(system, qemu_pid) if thread.name == f"CPU {loop.cpu}/KVM")
        if qemu_pid
        else ()
    )
    return LoopLocation(cpu, min(vcpus, default=None))


def _compute_median(histogram: Histogram) -> int:
    return histogram.get_value_at_rank((histogram.total + 1) // 2) if histogram.total else 0
