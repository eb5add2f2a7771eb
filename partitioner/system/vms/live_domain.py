"""libvirt's status XML of a running VM. Reading it needs neither libvirt's library nor its daemon."""

from xml.etree import ElementTree

from partitioner.model.cpus import Cpus, parse_cpus, union_cpus
from partitioner.model.plan import CHANNEL
from partitioner.system.host import System


def read_channel_path(system: System, name: str) -> str | None:
    """Return the socket path of the agent channel of VM `name`. libvirt selects a new one at each start."""
    status = _read_status_xml(system, name)
    source = None if status is None else status.find(f"domain/devices/channel/target[@name='{CHANNEL}']/../source")
    return None if source is None else source.get("path")


def read_pinned_cpus(system: System, name: str) -> Cpus | None:
    """Return the CPUs that the vCPUs of VM `name` are pinned to. None if its status XML cannot be read."""
    if (status := _read_status_xml(system, name)) is None:
        return None
    return union_cpus(
        parse_cpus(pin.get("cpuset", "")) for pin in status.findall(".//vcpupin") + status.findall(".//vcpu")
    )


def _read_status_xml(system: System, name: str) -> ElementTree.Element | None:
    data = system.read_bytes(f"/run/libvirt/qemu/{name}.xml")
    return ElementTree.fromstring(data) if data else None
