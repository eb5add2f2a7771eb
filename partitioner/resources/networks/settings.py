"""The value types of the settings for networks and shared memory between VMs."""

from msgspec import field

from partitioner.resources.common.values import ScalarKind, SettingValue

NETWORK = ScalarKind("network", str)
"""The XML of a libvirt network."""
IP_FORWARDING = ScalarKind("ip-forwarding", str)
"""The content of the sysctl file whose path is the setting's key."""


class NetworkAttachment(SettingValue, frozen=True):
    """A VM's interface on a bridge."""

    KIND = "attached"
    bridge: str
    mac: str
    address: str | None
    network_digest: str | None = field(name="definition")
    """None for an unmanaged bridge. A changed network is restarted, so its VMs must be stopped first."""


class SharedRegion(SettingValue, frozen=True):
    KIND = "shmem"
    path: str
    size_bytes: int = field(name="bytes")
    vms: list[str]
