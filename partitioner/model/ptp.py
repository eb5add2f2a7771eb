"""Planned clocks and fieldbus loops, and the observed state of a clock."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from partitioner.model.setting import Checked
from partitioner.model.units import SECOND, format_time

BusRole = Literal["controller", "device"]
BusSocket = Literal["packet", "xdp"]
BusTrigger = Literal["cycle", "frame"]
Timestamps = Literal["hardware", "software"]

MIN_BUS_FRAME = 82  # guest/protocol/bus_config.h
CLOCK_PREFIX = "clock:"


class Ptp(Struct, frozen=True, kw_only=True):
    profile: Literal["gptp", "default", "iec61850-9-3"] = "gptp"
    role: Literal["client", "grandmaster"] = "client"
    transport: Literal["l2", "udp"] = "l2"
    timestamps: Timestamps = "hardware"
    domain: int = 0
    utc_offset_s: int = 37
    tolerance_ns: int
    max_peer_delay_ns: int
    lock_timeout_ns: int
    ptm: bool = False
    pps: bool = False
    options: dict[str, str] = {}

    @property
    def hardware(self) -> bool:
        return self.timestamps == "hardware"

    @property
    def client(self) -> bool:
        return self.role == "client"

    @property
    def transport_specific(self) -> int:
        return 1 if self.profile == "gptp" else 0

    @property
    def sync_timeout_ns(self) -> int:
        """The longest time without a Sync message after which a client still counts as locked."""
        log_interval = self.options.get("logSyncInterval", "")
        return max(10, 4 << min(int(log_interval), 16) if log_interval.isdecimal() else 0) * SECOND


class Fieldbus(Struct, frozen=True, kw_only=True):
    """Each field is the agent's argument `rtpart.bus_FIELD`. None selects the agent's default."""

    role: BusRole = "controller"
    port: str
    socket: BusSocket = "packet"
    trigger: BusTrigger = "cycle"
    frame: int | None = None
    vlan: int | None = None
    priority: int | None = None
    socket_priority: int | None = None
    queue: int | None = None
    launch: int | None = None
    peer: str | None = None

    def get_agent_arguments(self) -> dict[str, object]:
        values = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return {"bus" if name == "role" else f"bus_{name}": value for name, value in values.items()}


class GuestTime(Struct, frozen=True, kw_only=True):
    source: Literal["host", "port"]
    """The host, through ptp_kvm; or ptp4l in the guest, on a port that it owns."""
    nic: str
    ptp: Ptp
    phase_ns: int | None = None
    """Loops are released when TAI minus this value is a multiple of their period. None without a window."""


class Clock(Struct, frozen=True, kw_only=True):
    """The observed state of a clock. A field is None if it does not apply or could not be read."""

    locked: bool
    state: str
    offset_ns: int | None = None
    """The offset from the grandmaster, if ptp4l runs for this clock."""
    system_offset_ns: int | None = None
    """The system clock's offset from the port's clock or, in a guest on a shared port, from the host's."""
    tai_offset_s: int | None = None
    grandmaster: str | None = None

    def describe(self) -> str:
        offsets = (("offset", self.offset_ns), ("system clock", self.system_offset_ns))
        parts = [f"{name} {format_time(value)}" for name, value in offsets if value is not None]
        parts += [] if self.tai_offset_s is None else [f"TAI - UTC {self.tai_offset_s} s"]
        return ", ".join([f"{'locked' if self.locked else 'NOT LOCKED'} ({self.state})", *parts])


def convert_clock(found: object) -> Clock:
    """Convert the `found` value of a `clock:` setting."""
    return msgspec.convert(found, Clock) if found else Clock(locked=False, state="unknown")


def collect_clocks(settings: Iterable[Checked]) -> dict[str, Clock]:
    """Return the clocks among `settings`, keyed by `nic.NAME` or `vm.NAME`."""
    clock_settings = (setting for setting in settings if setting.key.startswith(CLOCK_PREFIX))
    return {setting.key.removeprefix(CLOCK_PREFIX): convert_clock(setting.found) for setting in clock_settings}
