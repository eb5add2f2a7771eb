"""A kernel trace of the loops' CPUs, in a dedicated tracefs instance, read only around a spike."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from subprocess import DEVNULL, PIPE, Popen

from msgspec import Struct

from partitioner.model.cpus import Cpus, format_cpus
from partitioner.model.finding import CannotRun, make_error
from partitioner.model.units import KIB, SECOND, US
from partitioner.system.host import System
from partitioner.system.runqueue import find_starved_threads

_INSTANCES = "/sys/kernel/tracing/instances"
_REQUIRED_EVENTS = ("sched/sched_switch", "irq/irq_handler_entry", "irq/irq_handler_exit")
_OPTIONAL_EVENTS = ("irq_vectors", "kvm/kvm_entry", "kvm/kvm_exit")
# Removes the instance $1 at the end of its input. The pipes of a killed process can stay open slightly longer.
_CLEANUP_SCRIPT = """\
trap '' HUP INT TERM
echo ready
read -r _
echo 0 >"$1/tracing_on"
for _ in 1 2 3 4 5; do rmdir "$1" || [ ! -d "$1" ] && break; sleep 0.2; done
"""
_LINE = re.compile(r"^ *(.{0,16}?)-(\d+) +\[\d+\] +\S+ +(\d+)\.(\d{6}): (\w+): (.*)$", re.MULTILINE)
_LOST = re.compile(r"^CPU:\d+ \[LOST.*\n", re.MULTILINE)


class Event(Struct, frozen=True):
    at_ns: int
    task: str
    tid: int
    name: str
    fields: str
    line: str


def parse_events(text: str) -> list[Event]:
    return [
        Event(int(match[3]) * SECOND + int(match[4]) * US, match[1], int(match[2]), match[5], match[6], match[0])
        for match in _LINE.finditer(text)
    ]


class Reader:
    """One CPU's events, consumed in order. Tracing never pauses, so a later spike is still there afterwards."""

    def __init__(self, chunks: Iterator[str]) -> None:
        """`chunks` yields complete lines, or an empty string if none are available."""
        self._chunks = chunks
        self._pending_events: list[Event] = []

    def read_window(self, start_ns: int, end_ns: int) -> list[Event] | None:
        """Return the events from shortly before `start_ns` to `end_ns`, or None if some were overwritten."""
        earlier = ""
        while not (self._pending_events and self._pending_events[-1].at_ns > end_ns) and (text := next(self._chunks)):
            *lost, text = _LOST.split(text)
            if lost:
                self._pending_events, earlier = [], ""
            last = parse_events(text[text.rfind("\n", 0, -1) + 1 :])
            if last and last[0].at_ns < start_ns:
                self._pending_events, earlier = [], earlier[-8 * KIB :] + text
            else:
                self._pending_events += parse_events(earlier + text)
                earlier = ""
        events = self._pending_events + parse_events(earlier)
        first = sum(event.at_ns <= start_ns for event in events)
        self._pending_events = events[max(first - 50, 0) :]
        return [event for event in self._pending_events if event.at_ns <= end_ns] if first else None


def start_tracing(system: System, cpus: Cpus, stack: ExitStack) -> dict[int, Reader]:
    """Trace `cpus` until `stack` closes or this process ends.

    The buffer keeps its default size, and `free_buffer` is never opened. Both would resize the buffer, which waits
    uninterruptibly for a kworker on each CPU, and a busy SCHED_FIFO vCPU starves that kworker.
    """
    system.require_root("trace the kernel")
    _refuse_if_starved(system)
    directory = f"{_INSTANCES}/rtpart-{format_cpus(cpus)}"
    try:
        with suppress(FileNotFoundError):
            system.resolve_path(directory).rmdir()
        system.resolve_path(directory).mkdir()
        stack.callback(_remove_instance, system, directory)
        _start_cleanup_process(system, directory, stack)
        system.write_attribute(f"{directory}/trace_clock", "mono")
        mask = sum(1 << cpu for cpu in cpus)
        mask_groups = (f"{mask >> 32 * index & 0xFFFFFFFF:x}" for index in reversed(range(max(cpus) // 32 + 1)))
        system.write_attribute(f"{directory}/tracing_cpumask", ",".join(mask_groups))
        readers = {}
        for cpu in cpus:
            pipe = os.open(system.resolve_path(f"{directory}/per_cpu/cpu{cpu}/trace_pipe"), os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, pipe)
            readers[cpu] = Reader(_read_chunks(pipe))
        for event in (
            *_REQUIRED_EVENTS,
            *(name for name in _OPTIONAL_EVENTS if system.exists(f"{directory}/events/{name}")),
        ):
            system.write_attribute(f"{directory}/events/{event}/enable", "1")
    except OSError as error:
        remedy = "mount tracefs at /sys/kernel/tracing, on a kernel without lockdown; or omit --trace"
        raise CannotRun(make_error("trace-unavailable", f"cannot trace the kernel: {error}", remedy)) from None
    return readers


def _refuse_if_starved(system: System) -> None:
    """Another tracer that waits for a starved kworker holds `trace_types_lock`, which a new instance needs."""
    if threads := find_starved_threads(system):
        names = ", ".join(thread.name for thread in threads)
        message = f"cannot trace the kernel: tracefs can block while the kernel threads {names} are starved"
        remedy = "stop the task that keeps that CPU busy (`rtpart audit` names its VM), or omit --trace"
        raise CannotRun(make_error("trace-unavailable", message, remedy))


def _start_cleanup_process(system: System, instance: str, stack: ExitStack) -> None:
    """Start a process that removes `instance` when `stack` closes or this process is killed."""
    command = ["/bin/sh", "-c", _CLEANUP_SCRIPT, "sh", str(system.resolve_path(instance))]
    if system.is_live and system.exists("/run/systemd/system"):
        # In a separate scope it survives a SIGKILL to the cgroup of this process.
        command = ["systemd-run", "--quiet", "--scope", "--collect", *command]
    process = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True))
    assert process.stdout
    if not process.stdout.readline():
        raise OSError(f"{command[0]} did not start the process that removes {instance}")


def _remove_instance(system: System, directory: str) -> None:
    with suppress(OSError):
        system.resolve_path(directory).rmdir()


def _read_chunks(pipe: int) -> Iterator[str]:
    while True:
        try:
            yield os.read(pipe, 64 * KIB).decode(errors="replace")
        except BlockingIOError:
            yield ""
