"""Polling for events that neither udev nor netlink reports: a guest enabling port interrupts, and clock steps."""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import NoReturn

from msgspec import json

from partitioner.enforce.journal import NOT_APPLIED, lock_host
from partitioner.machine.devices import PCI
from partitioner.model.finding import Refused
from partitioner.model.tsn import PortPlan
from partitioner.model.units import MS, SECOND
from partitioner.resources.tsn.plan.host import WATCHED_PORTS_FILE
from partitioner.system.host import System
from partitioner.system.netdev import get_gates_stamp_path
from partitioner.system.paths import QUEUED
from partitioner.system.port_clocks import (
    Reading,
    find_clock_device,
    has_stepped,
    load_install_reading,
    read_gate_clock,
)

_POLL_INTERVAL_S = 1
_RESET_POLLS = 20  # in each `_POLL_INTERVAL_S`, which is also the interval of phc2sys
_RESET_TOLERANCE_NS = 50 * MS


class PortWatch:
    def __init__(
        self, system: System, read_clock: Callable[[System, PortPlan], Reading | None] = read_gate_clock
    ) -> None:
        self._system, self._read_clock = system, read_clock
        self._interrupts: dict[str, list[tuple[int, str | None]]] = {}
        self._clocks: dict[str, Reading | None] = {}

    def needs_reconcile(self, port: PortPlan) -> bool:
        """Whether the interrupts of `port` have changed, or its clock has stepped, since the previous call."""
        system, device = self._system, port.device
        if port.vm:
            numbers = system.list_numbered(f"{PCI}/{port.pci_address}/msi_irqs")
            previous_irqs = self._interrupts.get(device, [])
            current_irqs = self._interrupts[device] = [
                (n, system.read_text(f"/sys/kernel/irq/{n}/actions")) for n in numbers
            ]
            return bool(current_irqs) and current_irqs != previous_irqs
        if not port.schedule.gates:
            return False
        previous_reading, current_reading = self._clocks.get(device), self._read_clock(system, port)
        self._clocks[device] = current_reading
        # The kernel's timer catches up after a step forwards, but its gates freeze for the length of a step backwards.
        if (
            not previous_reading
            or not current_reading
            or not has_stepped(previous_reading, current_reading, backwards_only=not port.offload)
        ):
            return False
        with lock_host(system):
            # `up` holds the lock while the clock steps, and reinstalls the gates itself. Doing so twice resets an i225.
            installed = load_install_reading(system, device)
            if installed and installed.before > previous_reading.after:
                is_after_step = installed.before > current_reading.after or not has_stepped(
                    installed, current_reading, not port.offload
                )
                if is_after_step:
                    return False
            system.remove_file(get_gates_stamp_path(device))
        return True


class ClockResetWatch:
    """Restores a PTP hardware clock that its driver has reset to UTC.

    igb does that on each reset of the port, for example when the link is lost with frames in the ring. Since steps are
    forbidden, ptp4l would need 20 hours to slew it back to TAI, and phc2sys would make the system clock follow.
    """

    def __init__(self, system: System, device: str) -> None:
        self._system, self._device = system, device
        self.is_on_tai = False
        self._tai_offset_s = 0

    def poll(self) -> None:
        # The clock is absent while the driver is not loaded.
        with suppress(OSError):
            clocks, clock = self._system.open_clocks(), find_clock_device(self._system, self._device)
            tai_offset_s, (offset, uncertainty) = clocks.read_tai_offset(), clocks.compare_clock(clock)
            if uncertainty > _RESET_TOLERANCE_NS // 2:
                return
            is_on_utc = abs(offset - tai_offset_s * SECOND) < _RESET_TOLERANCE_NS
            if is_on_utc and self.is_on_tai and tai_offset_s == self._tai_offset_s:
                clocks.step_clock(clock, offset)
                return
            self.is_on_tai, self._tai_offset_s = tai_offset_s > 0 and abs(offset) < SECOND // 2, tai_offset_s


def watch_ports(system: System) -> NoReturn:
    """Poll the plan's ports forever, and queue a reconcile whenever one needs it."""
    system.require_root("watch the ports")
    if (ports_json := system.read_bytes(WATCHED_PORTS_FILE)) is None:
        raise Refused(NOT_APPLIED)
    ports, watch = json.decode(ports_json, type=list[PortPlan]), PortWatch(system)
    # igc keeps its time across a reset.
    devices = [port.device for port in ports if not port.vm and port.driver != "igc"]
    # A separate thread, because `needs_reconcile` may wait for the lock.
    if devices:
        Thread(target=_watch_clock_resets, args=(system, devices), daemon=True).start()
    while True:
        if [port for port in ports if watch.needs_reconcile(port)]:
            system.save_file(QUEUED, b"")
        time.sleep(_POLL_INTERVAL_S)


def _watch_clock_resets(system: System, devices: list[str]) -> NoReturn:
    watches = [ClockResetWatch(system, device) for device in devices]
    while True:
        for watch in watches:
            watch.poll()
        time.sleep(_POLL_INTERVAL_S / _RESET_POLLS if any(watch.is_on_tai for watch in watches) else _POLL_INTERVAL_S)
