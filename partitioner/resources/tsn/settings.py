"""The value types of the settings of TSN ports."""

from typing import Self

from msgspec import Struct, field

from partitioner.model.tsn import Filter, Qdisc
from partitioner.resources.common.values import ScalarKind, SettingValue

ETHTOOL = ScalarKind("ethtool", dict[str, str])
"""The stored form of an `EthtoolParameter`."""
UNSUPPORTED_ETHTOOL = ScalarKind(ETHTOOL.name, str)
"""The bare value of a parameter that the port does not support. It is never enforced."""


class EthtoolParameter(Struct, frozen=True):
    """One driver parameter. It is stored as {"device": device, name: value}."""

    device: str
    name: str
    value: str

    def to_stored(self) -> dict[str, str]:
        return {"device": self.device, self.name: self.value}

    @classmethod
    def from_stored(cls, stored: dict[str, str]) -> Self:
        name = next(key for key in stored if key != "device")
        return cls(stored["device"], name, stored[name])


class AspmPolicy(SettingValue, frozen=True):
    """Active State Power Management of the PCIe link to the device at `address`."""

    KIND = "nic-aspm"
    address: str
    aspm: str


class UnmanagedPort(SettingValue, frozen=True):
    KIND = "nic-unmanaged"
    device: str


class DisabledIpv6(SettingValue, frozen=True):
    KIND = "nic-ipv6"
    device: str


class PauseFrames(SettingValue, frozen=True):
    KIND = "nic-pause"
    device: str
    parameters: dict[str, str]
    """The arguments of `ethtool -A`."""


class LinkConfig(SettingValue, frozen=True):
    KIND = "nic-link"
    device: str
    mac: str | None
    mtu: int
    promiscuous: bool


class LinkSpeed(SettingValue, frozen=True):
    KIND = "nic-carrier"
    device: str
    speed_bps: int
    exact: bool
    """Whether a link that is faster than `speed_bps` is an error too."""


class ActivePreemption(SettingValue, frozen=True):
    KIND = "nic-preemption"
    device: str


class QdiscTree(SettingValue, frozen=True):
    KIND = "qdiscs"
    device: str
    tree: list[Qdisc]
    """The root qdisc comes first."""
    in_place: bool
    """Whether the driver accepts a new schedule without the removal of the installed one."""


class GuestQdiscTree(SettingValue, frozen=True):
    """The qdiscs that a guest installs on its passed-through port."""

    KIND = "guest-port"
    nic: str
    """The NAME of the port's `[nic.NAME]` table."""
    tree: list[Qdisc]


class RssWeights(SettingValue, frozen=True):
    KIND = "nic-rss"
    device: str
    weights: str = field(name="weight")
    """One integer for each queue, separated by spaces."""


class SteeringRule(Struct, frozen=True):
    slot: int
    arguments: str = field(name="rule")
    """The arguments of `ethtool -N DEVICE flow-type ether`, without `loc`."""


class SteeringRules(SettingValue, frozen=True):
    KIND = "nic-steering"
    device: str
    rules: list[SteeringRule]


class TapConfig(SettingValue, frozen=True, omit_defaults=True):
    """The host's macvtap for one VM."""

    KIND = "nic-tap"
    device: str
    tap: str
    filters: list[Filter]
    address_rule: SteeringRule | None = field(name="rule")
    """The receive rule that matches the VM's MAC address."""
    multicast: bool = False
    schedule_digest: str | None = field(default=None, name="schedule")
    """Makes a different schedule a change to this VM, which is refused while the VM runs."""
    inline_multicast: bool = False


class VhostScheduling(SettingValue, frozen=True):
    KIND = "vhost-threads"
    cpus: str
    fifo_priority: int = field(name="fifo")


class PortIrqScheduling(SettingValue, frozen=True):
    """The IRQs of `queues`, and those of no queue, run on `cpus` at `fifo_priority`. The rest run on `other_cpus`."""

    KIND = "nic-irqs"
    address: str
    queues: list[int]
    cpus: str
    fifo_priority: int = field(name="fifo")
    other_cpus: str = field(name="others")
