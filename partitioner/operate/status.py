"""The current state of the applied plan's VMs and clocks."""

from msgspec import Struct

from partitioner.agent.client import read_agent_status
from partitioner.agent.messages import AgentStatus
from partitioner.machine.processor import is_bare_metal
from partitioner.model.cpus import Cpus
from partitioner.model.finding import Finding
from partitioner.model.plan import Role
from partitioner.model.ptp import Clock
from partitioner.operate.clocks import read_clocks
from partitioner.operate.managed_vms import find_managed_vms
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor


class VmStatus(Struct, frozen=True):
    role: Role
    state: str
    cpus: Cpus
    measured: bool
    agent: AgentStatus | None


class Status(Struct, frozen=True):
    name: str
    generation: int | None
    staged: int | None
    representative: bool
    vms: dict[str, VmStatus]
    clocks: dict[str, Clock]
    findings: tuple[Finding, ...] = ()


def read_status(system: System) -> Status:
    managed = find_managed_vms(system)
    plan, journal = managed.plan, managed.journal
    system.require_root("query libvirt and the collectors")
    libvirt = connect_hypervisor(system)
    vms = {
        name: VmStatus(
            vm.role, libvirt.get_state(name), vm.cpus, vm.agent, read_agent_status(system, name) if vm.agent else None
        )
        for name, vm in managed.vms.items()
    }
    staged = journal.staged.generation if journal.staged else None
    name, clocks = (plan.name, read_clocks(system, plan)) if plan else ("", {})
    return Status(name, journal.current, staged, is_bare_metal(system), vms, clocks, managed.findings)
