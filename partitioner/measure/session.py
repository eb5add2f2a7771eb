"""The protocol session with the agents during one run."""

import os
import time
from collections.abc import Callable, Sequence
from threading import Event
from typing import Protocol

from partitioner.agent.messages import (
    BusSamples,
    Hello,
    HelloRequest,
    LoadState,
    LoopConfig,
    RunState,
    Samples,
    StartLoad,
    StartRun,
    Status,
    Stop,
)
from partitioner.measure.agents import (
    AGENT_TIMEOUT_S,
    POLL_INTERVAL_S,
    Agent,
    add_drift,
    compute_lifetime,
    receive_events,
)
from partitioner.measure.causes.clock import ClockLink
from partitioner.measure.request import COMMAND_LOADS
from partitioner.model.finding import CannotRun, CheckFailed, Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.progress import Progress
from partitioner.model.units import MS, SECOND, format_time
from partitioner.runs.format import LoadProof

VOID: FindingCode = "run-void"


class Sink(Protocol):
    def add_item(self, item: Samples | BusSamples | RunState) -> None:
        """Receive `item`. Each batch of samples precedes the RunState that counts it."""


class Session:
    def __init__(self, subject: Agent, loaders: Sequence[Agent], interrupt: Event) -> None:
        self._subject = subject
        self._loaders = loaders
        self._interrupt = interrupt
        self._id = _generate_run_id()
        self._hello: Hello | None = None
        self._load_before: dict[Agent, tuple[int, int, int]] = {}
        self._pending: list[Samples | BusSamples | RunState] = []
        self._run: RunState | None = None
        self._load_kind: str | None = None
        self._warming_up = False
        self.clock = ClockLink()

    def receive_hello(self, wait_for_task: bool = False) -> Hello:
        """Return the measured agent's Hello. Raise CannotRun unless each loop has its CPU, SCHED_FIFO and locked
        memory.

        With `wait_for_task`, a starting user task has AGENT_TIMEOUT_S to meet those conditions.
        """
        subject = self._subject
        self._wait_until(lambda: all(agent.hello for agent in (subject, *self._loaders)), "say hello")
        deadline = time.monotonic() + (AGENT_TIMEOUT_S if wait_for_task else 0)
        self._wait_until(
            lambda: time.monotonic() >= deadline or not (subject.hello and subject.hello.first_error), "start"
        )
        hello = self._hello = self._subject.hello
        assert hello
        if error_message := hello.first_error:
            remedy = (
                "run as root, or allow rtprio 80 and unlimited memlock; the CPU must be online and in rtpart's cpuset"
            )
            if not hello.threads or hello.threads[0].period_ns:
                remedy = "start your task on a loop CPU, pinned, with SCHED_FIFO and mlockall(); see docs/agent.md"
            raise CannotRun(make_error("loop-not-realtime", f"{self._subject.name}: {error_message}", remedy))
        return hello

    def start_load(self, kind: str, duration_ns: int) -> None:
        """Start the load `kind` without waiting for it. `start_run` waits until it is active."""
        self._load_kind = kind
        for agent in self._loaders:
            agent.send(StartLoad(self._id, kind, compute_lifetime(duration_ns)))

    def _wait_for_load(self) -> None:
        def is_load_active(agent: Agent) -> bool:
            load = self._get_load(agent)
            if load and load.state == "failed":
                remedy = "install what the load requires on that machine, or choose another load"
                raise CannotRun(make_error("load-failed", f"{agent.name}: {load.problem}", remedy))
            return bool(load and (load.processes > 1 or self._load_kind in COMMAND_LOADS) and _get_work_done(load))

        request_time = time.monotonic()

        def are_loads_active() -> bool:
            nonlocal request_time
            waiting = [agent for agent in self._loaders if not is_load_active(agent)]
            # Outside a run an agent reports only twice a second, but it answers a HelloRequest immediately.
            if time.monotonic() - request_time >= POLL_INTERVAL_S:
                request_time = time.monotonic()
                for agent in waiting:
                    agent.send(HelloRequest())
            return not waiting

        self._wait_until(are_loads_active, "start its load")

    def start_run(self, loop: LoopConfig, duration_ns: int, stall_ns: int, warm_up_ns: int = 0) -> None:
        if self._load_kind:
            self._wait_for_load()
        self._subject.send(StartRun(self._id, loop, duration_ns, stall_ns, warm_up_ns))
        self._wait_until(lambda: self._run is not None, "start the run")
        if self._run and self._run.state == "failed":
            message = f"{self._subject.name}: {self._run.problem}"
            raise Refused(make_error("measure-invalid", message, "change that option and measure again"))
        self._warming_up = warm_up_ns > 0
        self._load_before = {agent: self._get_load_counters(agent) for agent in self._loaders}

    def record_run(self, writer: Sink, duration_ns: int, progress: Progress) -> None:
        """Pass samples to `writer` until the run is done. Raise CheckFailed if it ends in any other state."""
        start_time = time.monotonic()
        progress_time: float | None = None
        deadline = start_time + add_drift(duration_ns) / SECOND + 2 * AGENT_TIMEOUT_S
        interval = min(max(duration_ns / SECOND / 20, 2), 60)
        stopping = False
        while True:
            self._flush_pending(writer)
            assert self._run
            if self._run.state == "done":
                return
            now = time.monotonic()
            if self._run.state != "running" or now > deadline:
                reason = "interrupted" if stopping else "the loop did not finish its run"
                raise CheckFailed(make_error("run-incomplete", reason, "measure again for the whole duration"))
            if self._interrupt.is_set() and not stopping:
                stopping, deadline = True, now + AGENT_TIMEOUT_S
                self._subject.send(Stop())
            # The first line shows that samples arrive.
            if now - (progress_time or start_time) >= interval or (
                not progress_time and any(loop.cycles for loop in self._run.loops)
            ):
                progress_time = now
                progress(_format_progress_line(self._run, now - start_time, duration_ns))
            if self.clock.schedule_request(time.monotonic_ns()):
                self._subject.send(HelloRequest())
            self._receive_events()
            for agent in self._loaders:
                self._check_load(agent, "running")
                if self._warming_up and not any(loop.cycles for loop in self._run.loops):
                    self._load_before[agent] = self._get_load_counters(agent)

    def stop_load(self) -> None:
        for agent in self._loaders:
            agent.send(Stop())
        self._wait_until(lambda: not any(self._is_loading(agent) for agent in self._loaders), "stop its load")
        for agent in self._loaders:
            self._check_load(agent, "stopped")
        for agent, proof in zip(self._load_before, self.get_load_proof(), strict=True):
            if not _get_work_done(proof):
                raise _make_load_error(
                    agent, "the load used no CPU time" if proof.bytes is None else "it moved no bytes"
                )

    def get_load_proof(self) -> tuple[LoadProof, ...]:
        """Return each load's usage up to its latest status."""
        proofs = []
        for agent, before in self._load_before.items():
            load, reading = self._get_load(agent), self._get_load_counters(agent)
            cpu, elapsed, moved = (max(now - then, 0) for now, then in zip(reading, before, strict=True))
            proofs.append(LoadProof(agent.name, cpu, elapsed, moved if load and load.bytes is not None else None))
        return tuple(proofs)

    def _wait_until(self, done: Callable[[], bool], action: str) -> None:
        deadline = time.monotonic() + 2 * AGENT_TIMEOUT_S
        while not done():
            if self._interrupt.is_set() and not self._run:
                raise CheckFailed(make_error("interrupted", "interrupted before the first cycle", "measure again"))
            if time.monotonic() > deadline:
                remedy = "check the VMs with `rtpart status`, and measure again"
                raise CheckFailed(make_error("no-data", f"an agent did not {action} in time", remedy))
            self._receive_events()

    def _receive_events(self) -> None:
        for agent, event in receive_events([self._subject, *self._loaders]):
            if agent is not self._subject or (self._run and self._run.state != "running"):
                continue
            self.clock.handle_event(event, time.monotonic_ns(), time.time_ns())
            if isinstance(event, Hello) and self._hello and event != self._hello:
                raise _make_void_error(f"{agent.name}: {_describe_change(self._hello, event)}")
            # Samples that arrive before this run's first status belong to the previous run.
            if isinstance(event, Samples | BusSamples) and self._run:
                self._pending.append(event)
            elif isinstance(event, Status) and event.run and event.run.id == self._id:
                if not self._hello or len(event.run.loops) != len(self._hello.threads):
                    raise _make_void_error(f"{agent.name}: the number of loops changed")
                self._run = event.run
                self._pending.append(event.run)

    def _flush_pending(self, writer: Sink) -> None:
        for item in self._pending:
            writer.add_item(item)
        self._pending.clear()

    def _get_load(self, agent: Agent) -> LoadState | None:
        load = agent.status.load if agent.status else None
        return load if load and load.id == self._id else None

    def _is_loading(self, agent: Agent) -> bool:
        load = self._get_load(agent)
        return load is not None and load.state == "running"

    def _get_load_counters(self, agent: Agent) -> tuple[int, int, int]:
        load = self._get_load(agent)
        return (load.cpu_ns, agent.status.now_ns, load.bytes or 0) if load and agent.status else (0, 0, 0)

    def _check_load(self, agent: Agent, expected_state: str) -> None:
        load = self._get_load(agent)
        if not load or load.state != expected_state:
            raise _make_load_error(agent, (load and load.problem) or "the load ended before the run did")


def _generate_run_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 2


def _get_work_done(load: LoadState | LoadProof) -> int:
    return load.cpu_ns if load.bytes is None else load.bytes


def _make_load_error(agent: Agent, reason: str) -> CheckFailed:
    return CheckFailed(
        make_error(
            "load-failed",
            f"{agent.name}: {reason}",
            "read the load's errors on that machine's console, and measure again",
        )
    )


def _make_void_error(reason: str) -> CheckFailed:
    return CheckFailed(make_error(VOID, reason, "read the guest's kernel log and `rtpart audit`, then measure again"))


def _describe_change(before: Hello, after: Hello) -> str:
    if before.boot_id != after.boot_id:
        return "the agent restarted"
    if before.clock_steps != after.clock_steps:
        return "its clock was stepped, which moved the releases"
    if before.clocksource != after.clocksource:
        return f"the clocksource changed from {before.clocksource} to {after.clocksource}"
    return after.first_error or "the loop's priority or its kernel's isolation changed"


def _format_progress_line(run: RunState, elapsed_s: float, duration_ns: int) -> str:
    elapsed_ns = round(elapsed_s) * SECOND or round(elapsed_s * 1000) * MS
    cycles, missed = sum(loop.cycles for loop in run.loops), sum(loop.missed for loop in run.loops)
    return f"{format_time(elapsed_ns)} of {format_time(duration_ns)}: {cycles:,} cycles, {missed:,} missed"
