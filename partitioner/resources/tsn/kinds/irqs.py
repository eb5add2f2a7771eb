"""The host threads on a real-time frame's path: the port's IRQ threads, and vhost threads."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import override

from msgspec import Struct, field, to_builtins

from partitioner.machine.devices import PCI
from partitioner.model.cpus import format_cpus, parse_cpus
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.cpu.kinds.irqs import Irq, is_managed, move_irq, read_irqs
from partitioner.resources.cpu.kinds.threads import list_kernel_threads, list_vm_threads
from partitioner.resources.tsn.settings import PortIrqScheduling, VhostScheduling
from partitioner.system.host import System
from partitioner.system.threads import Thread

_QUEUE_SUFFIX = re.compile(r"-(?:TxRx|rx|tx)-(\d+)$")
_DEFAULT_PRIORITY = 50


class Scheduling(Struct, frozen=True):
    cpus: str
    fifo_priority: int | None = field(name="fifo")
    """None if there is no SCHED_FIFO thread."""


class PortIrqsKind(Kind[PortIrqScheduling, dict[str, Scheduling]]):
    """The snapshot is keyed by IRQ name, because IRQ numbers change when the driver reloads."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: PortIrqScheduling) -> CheckResult:
        system, findings, irqs = scope.system, [], list(_list_port_irqs(scope.system, expected.address, scope))
        for irq, threads in irqs:
            scheduling = _select_scheduling(expected, irq)
            cpus, priority = scheduling.cpus, scheduling.fifo_priority
            label = f"IRQ {irq.number} ({irq.names})"
            if irq.cpus != parse_cpus(cpus) and not is_managed(system, irq):
                findings.append(
                    make_mismatch_error(
                        "drift", f"the CPU affinity of {label}", cpus, format_cpus(irq.cpus), scope.fix_command
                    )
                )
            findings += (
                make_mismatch_error(
                    "drift", f"the SCHED_FIFO priority of {label}", priority, thread.fifo, scope.fix_command
                )
                for thread in threads
                if thread.fifo != priority
            )
        found = "misplaced" if findings else f"{len(irqs)} placed" if irqs else "none yet"
        return evaluate_findings(found, findings, f"CPU {expected.cpus}, FIFO {expected.fifo_priority}")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: PortIrqScheduling) -> dict[str, Scheduling]:
        return {
            irq.names: Scheduling(format_cpus(irq.cpus), threads[0].fifo if threads else None)
            for irq, threads in _list_port_irqs(system, expected.address)
        }

    @override
    def write_value(self, system: System, setting: Setting, expected: PortIrqScheduling) -> None:
        for irq, threads in _list_port_irqs(system, expected.address):
            _set_irq_scheduling(system, irq, threads, _select_scheduling(expected, irq))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: PortIrqScheduling, snapshot: dict[str, Scheduling]
    ) -> None:
        for irq, threads in _list_port_irqs(system, expected.address):
            if irq.names in snapshot:
                _set_irq_scheduling(system, irq, threads, snapshot[irq.names])


class VhostThreadsKind(Kind[VhostScheduling]):
    """The threads exit with the VM, so there is nothing to restore."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: VhostScheduling) -> CheckResult:
        threads, planned = _list_vhost_threads(scope.system, setting, scope), to_builtins(expected)
        found = [to_builtins(Scheduling(format_cpus(thread.cpus), thread.fifo)) for thread in threads]
        subject = f"the CPU affinity and priority of a vhost thread of {setting.vm}"
        findings = (
            make_mismatch_error("drift", subject, planned, scheduling, scope.fix_command)
            for scheduling in found
            if scheduling != planned
        )
        return evaluate_findings(found or "not running", findings)

    @override
    def write_value(self, system: System, setting: Setting, expected: VhostScheduling) -> None:
        for thread in _list_vhost_threads(system, setting):
            with suppress(ProcessLookupError):
                system.set_affinity(thread.tid, parse_cpus(expected.cpus))
                system.set_fifo(thread.tid, expected.fifo_priority)


def _list_vhost_threads(system: System, setting: Setting, scope: Scope | None = None) -> list[Thread]:
    return [thread for thread in list_vm_threads(system, setting, scope)[1] if thread.name.startswith("vhost-")]


def _list_port_irqs(system: System, address: str, scope: Scope | None = None) -> Iterator[tuple[Irq, list[Thread]]]:
    numbers = system.list_numbered(f"{PCI}/{address}/msi_irqs")
    prefixes = tuple(f"irq/{number}-" for number in numbers)
    threads = list(list_kernel_threads(system, scope, lambda name: name.startswith(prefixes))) if numbers else []
    for irq in read_irqs(system, numbers):
        if irq.names:
            yield irq, [thread for thread in threads if thread.name.startswith(f"irq/{irq.number}-")]


def _select_scheduling(expected: PortIrqScheduling, irq: Irq) -> Scheduling:
    queue = _QUEUE_SUFFIX.search(irq.names)
    if queue and int(queue[1]) not in expected.queues:
        return Scheduling(expected.other_cpus, _DEFAULT_PRIORITY)
    return Scheduling(expected.cpus, expected.fifo_priority)


def _set_irq_scheduling(system: System, irq: Irq, threads: list[Thread], scheduling: Scheduling) -> None:
    move_irq(system, irq, parse_cpus(scheduling.cpus))
    for thread in threads:
        if scheduling.fifo_priority and thread.fifo != scheduling.fifo_priority:
            with suppress(ProcessLookupError):
                system.set_fifo(thread.tid, scheduling.fifo_priority)
