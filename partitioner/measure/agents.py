"""The agents of a measurement, in VMs or on this host, behind one interface."""

import os
import select
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from partitioner.agent import wire
from partitioner.agent.client import Client
from partitioner.agent.messages import Busy, Command, Event, Hello, HelloRequest, Status
from partitioner.collector.unit import make_no_data_error
from partitioner.model.cpus import Cpus, format_cpus
from partitioner.model.finding import CannotRun, CheckFailed, Refused, make_error
from partitioner.model.units import MIB, MS, SECOND
from partitioner.system.host import System
from partitioner.system.paths import AGENT, get_shipped_path

AGENT_TIMEOUT_S = 30.0
POLL_INTERVAL_S = 0.1
_START_AND_STOP_NS = 300 * SECOND


def add_drift(duration_ns: int) -> int:
    """Return the maximum of `duration_ns` on another kernel's clock. Each clock may be slewed by 500 ppm."""
    return duration_ns + duration_ns // 1000


def compute_lifetime(duration_ns: int) -> int:
    """Return the time in nanoseconds after which a load or a local agent terminates itself."""
    return add_drift(duration_ns) + _START_AND_STOP_NS


@contextmanager
def pin_thread(cpus: Cpus) -> Iterator[None]:
    """Pin this thread, and the processes that it starts, to `cpus`."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Process:
    """An agent on this host. It exits at the end of its input, so also if rtpart is killed, or after its lifetime."""

    def __init__(self, system: System, arguments: str, load_command: str | None = None) -> None:
        system.require_live("measure")
        if not os.access(get_shipped_path(AGENT), os.X_OK):
            remedy = "reinstall rtpart, or run `make agent` in a checkout"
            raise CannotRun(make_error("agent-missing", f"cannot run {get_shipped_path(AGENT)}", remedy))
        self._decoder = wire.Decoder()
        self._process = subprocess.Popen(
            [get_shipped_path(AGENT), "pipe", arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env=os.environ | {"RTPART_LOAD_COMMAND": load_command} if load_command else None,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def fileno(self) -> int:
        return self._output.fileno()

    def send(self, command: Command) -> None:
        self._input.write(wire.encode_command(command))

    def receive(self) -> Sequence[Event]:
        if not (data := self._output.read(MIB)):
            raise ConnectionError("the agent ended")
        return self._decoder.feed(data)

    def close(self) -> None:
        self._input.close()
        self._output.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()


class Agent:
    """A connected agent, with its latest Hello and Status."""

    def __init__(self, name: str, link: Client | Process) -> None:
        self.name = name
        self.hello: Hello | None = None
        self.status: Status | None = None
        self._link = link
        self._last_status_time = time.monotonic()

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, command: Command) -> None:
        try:
            self._link.send(command)
        except OSError as error:
            raise self._make_lost_error(error) from None

    def receive(self) -> Iterator[Event]:
        try:
            events = self._link.receive()
        except OSError as error:
            raise self._make_lost_error(error) from None
        for event in events:
            if isinstance(event, Busy):
                message = f"another measurement is using {self.name}"
                raise Refused(make_error("agent-busy", message, "wait until it has ended"))
            if isinstance(event, Hello):
                self.hello = event
            elif isinstance(event, Status):
                self.status, self._last_status_time = event, time.monotonic()
            yield event

    def check_timeout(self) -> None:
        if time.monotonic() - self._last_status_time > AGENT_TIMEOUT_S:
            raise self._make_lost_error(f"silent for {AGENT_TIMEOUT_S:g} s")

    def close(self) -> None:
        self._link.close()

    def _make_lost_error(self, reason: object) -> CheckFailed:
        remedy = "check with `rtpart status` that it runs, and measure again"
        return CheckFailed(make_error("no-data", f"lost the agent in {self.name}: {reason}", remedy))


def start_local_agent(
    system: System, name: str, duration_ns: int, command: str | None = None, /, **options: object
) -> Agent:
    """Start an agent for a run of `duration_ns`. `command` is the shell command of its `command` load.

    Its threads other than the loops inherit the caller's CPU affinity.
    """
    return Agent(
        name, Process(system, wire.format_arguments(duration=compute_lifetime(duration_ns), **options), command)
    )


def start_loop(system: System, name: str, duration_ns: int, cpus: Cpus, /, **options: object) -> Agent:
    """Start a local agent with a loop on each of `cpus`. The loops have no workload until a run starts."""
    idle: dict[str, object] = {"cpus": format_cpus(cpus), "period": MS, "working_set": 0}
    return start_local_agent(system, name, duration_ns, None, **idle | options)


def connect_vm_agent(system: System, vm_name: str) -> Agent:
    try:
        client = Client(system, vm_name)
    except PermissionError:
        system.require_root("measure a VM")
        raise
    except OSError:
        raise CheckFailed(make_no_data_error(vm_name, None)) from None
    if client.status.silent or not client.status.connected:
        client.close()
        raise CheckFailed(make_no_data_error(vm_name, client.status))
    agent = Agent(vm_name, client)
    agent.send(HelloRequest())
    return agent


def receive_events(agents: Sequence[Agent]) -> Iterator[tuple[Agent, Event]]:
    """Yield the events that `agents` send within POLL_INTERVAL_S."""
    ready = select.select(agents, [], [], POLL_INTERVAL_S)[0]
    for agent in agents:
        if agent in ready:
            for event in agent.receive():
                yield agent, event
        else:
            agent.check_timeout()
