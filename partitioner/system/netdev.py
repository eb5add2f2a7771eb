"""The sysfs attributes of a network interface."""

from msgspec import Struct

from partitioner.model.failures import SettingError
from partitioner.model.units import MBIT
from partitioner.system.host import System
from partitioner.system.paths import RUN

UP, PROMISCUOUS, ALL_MULTICAST = 0x1, 0x100, 0x200


class Link(Struct, frozen=True):
    mac: str | None
    flags: int
    mtu: int
    carrier: bool
    speed_bps: int | None
    half_duplex: bool = False


def get_attribute_path(device: str, name: str) -> str:
    return f"/sys/class/net/{device}/{name}"


def has_link(system: System, device: str) -> bool:
    return system.exists(get_attribute_path(device, "flags"))


def read_link(system: System, device: str) -> Link:
    """Read the state of `device`. Raises SettingError if there is no such interface."""
    flags, speed = (
        system.read_int(get_attribute_path(device, "flags"), 16),
        system.read_int(get_attribute_path(device, "speed")),
    )
    if flags is None:
        raise SettingError(f"there is no interface {device}")
    return Link(
        mac=system.read_text(get_attribute_path(device, "address")),
        flags=flags,
        mtu=system.read_int(get_attribute_path(device, "mtu")) or 0,
        carrier=system.read_text(get_attribute_path(device, "carrier")) == "1",
        speed_bps=speed * MBIT if speed and speed > 0 else None,
        half_duplex=system.read_text(get_attribute_path(device, "duplex")) == "half",
    )


def read_driver(system: System, device: str) -> str:
    """Return the name of the driver of `device`, or "" if it has none."""
    return (system.read_link(get_attribute_path(device, "device/driver")) or "").rpartition("/")[2]


def get_ipv6_switch_path(device: str) -> str:
    """The file is absent if the kernel runs without IPv6."""
    return f"/proc/sys/net/ipv6/conf/{device}/disable_ipv6"


def get_gates_stamp_path(device: str) -> str:
    """Return the file that is written when the gates of `device` start, and removed when their clock is stepped."""
    return f"{RUN}/gates/{device}"
