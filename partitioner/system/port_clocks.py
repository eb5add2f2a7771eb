"""The clock that a port's gates run on, and whether it has stepped since they were installed."""

import time

from msgspec import DecodeError, Struct, json

from partitioner.model.failures import SettingError
from partitioner.model.finding import CannotRun
from partitioner.model.tsn import PortPlan
from partitioner.model.units import MS
from partitioner.system.host import System
from partitioner.system.netdev import get_attribute_path
from partitioner.system.paths import RUN

_MIN_STEP_NS = MS
_SLEW_DIVISOR = 1000  # the maximum slew rate is 1 / this


class Reading(Struct, frozen=True):
    """A clock was at `value` at some moment between two readings of CLOCK_MONOTONIC."""

    before: int
    value: int
    after: int


def find_clock_device(system: System, device: str) -> str:
    """Return the PHC of the interface `device`. Its number changes whenever the driver loads."""
    for number in system.list_numbered(get_attribute_path(device, "device/ptp"), "ptp"):
        return f"/dev/ptp{number}"
    raise SettingError(f"{device} has no PTP clock")


def has_stepped(old: Reading, new: Reading, backwards_only: bool) -> bool:
    """Return whether the clock moved between `old` and `new` by more than slewing and read latency explain."""
    min_elapsed, max_elapsed, elapsed = new.before - old.after, new.after - old.before, new.value - old.value
    tolerance = _MIN_STEP_NS + max_elapsed // _SLEW_DIVISOR
    return elapsed < min_elapsed - tolerance or (elapsed > max_elapsed + tolerance and not backwards_only)


def read_gate_clock(system: System, port: PortPlan) -> Reading | None:
    """Return None while the port's driver is not loaded."""
    return _read_clock(system, port.device, port.offload)


def save_install_reading(system: System, device: str, is_offloaded: bool) -> None:
    """Record the time of the gate clock of `device`. Call it immediately before installing the gates."""
    if reading := _read_clock(system, device, is_offloaded):
        system.save_file(_get_reading_path(device), json.encode(reading))
    else:
        system.remove_file(_get_reading_path(device))


def load_install_reading(system: System, device: str) -> Reading | None:
    try:
        return json.decode(system.read_bytes(_get_reading_path(device)) or b"", type=Reading)
    except DecodeError:
        return None


def _get_reading_path(device: str) -> str:
    return f"{RUN}/gate-clocks/{device}"


def _read_clock(system: System, device: str, is_offloaded: bool) -> Reading | None:
    try:
        clocks, clock = system.open_clocks(), find_clock_device(system, device) if is_offloaded else None
        return Reading(time.monotonic_ns(), clocks.read_clock(clock), time.monotonic_ns())
    except OSError, CannotRun:
        return None
