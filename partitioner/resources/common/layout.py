"""The input and the output of a resource's planner."""

from collections.abc import Iterator

from msgspec import Struct

from partitioner.machine.facts import Machine
from partitioner.model.cpus import Cpus, union_cpus
from partitioner.model.finding import Finding
from partitioner.model.plan import VmPlan
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan
from partitioner.model.xml import Element
from partitioner.spec.types import Spec


class Device(Struct, frozen=True):
    """A child of <devices> that a resource adds to a VM."""

    vm: str
    element: Element
    replaces: str | None = None
    """A path under <devices>. Matching elements of the base XML are removed."""


class PassedDevice(Struct, frozen=True):
    """A host PCI device that a resource passes through to a VM."""

    key: str
    """The spec key that requests it."""
    address: str
    """Complete and in lower case, as in 0000:03:00.0."""
    vm: str
    may_be_absent: bool = False
    """It may be created after planning, as an SR-IOV virtual function is."""


class GuestFile(Struct, frozen=True):
    """A file that a resource delivers to a VM through fw_cfg."""

    vm: str
    name: str
    text: str


Planned = Iterator[Setting | Finding | Device | PassedDevice | GuestFile]


class Layout(Struct, frozen=True):
    """A spec on a machine after every core has been assigned."""

    spec: Spec
    machine: Machine
    host_cpus: Cpus
    vms: dict[str, VmPlan]
    ports: dict[str, PortPlan] = {}

    @property
    def realtime(self) -> dict[str, VmPlan]:
        return {name: vm for name, vm in self.vms.items() if vm.role == "realtime"}

    @property
    def isolated(self) -> Cpus:
        return union_cpus(vm.cpus for vm in self.realtime.values())
