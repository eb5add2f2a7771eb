"""The result of planning: the CPU assignment, and every setting that enforces it."""

from typing import Literal

from msgspec import Struct

from partitioner.model.cpus import Cpus, union_cpus
from partitioner.model.finding import Finding
from partitioner.model.ptp import Fieldbus, GuestTime
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan

Role = Literal["realtime", "best-effort"]
Wake = Literal["sleep", "spin", "own"]
"""`own`: the user's program runs the loop, and is only observed."""
FailedAudit = Literal["block-vital", "block", "alarm"]

CHANNEL = "org.rtpart.agent.0"


class Loop(Struct, frozen=True):
    period_ns: int
    deadline_ns: int
    working_set_bytes: int
    wake: Wake


class Vcpu(Struct, frozen=True):
    cpus: Cpus
    """The host CPUs that its thread may run on."""
    fifo_priority: int | None = None


class HostPlan(Struct, frozen=True):
    cpus: Cpus


class VmPlan(Struct, frozen=True):
    role: Role
    uuid: str
    cpus: Cpus
    """All CPUs that the VM reserves, including idle SMT siblings."""
    realtime_cpus: Cpus
    """The CPUs to which its loop vCPUs are pinned. They are vCPUs 1 and up, in this order."""
    vcpus: tuple[Vcpu, ...]
    memory_bytes: int
    nodes: frozenset[int]
    """The NUMA nodes that its memory is bound to."""
    hugepage_bytes: int | None
    kernel_args: tuple[str, ...]
    """The arguments of the guest kernel."""
    builtin: bool
    agent: bool
    loop: Loop | None
    l3_mask: str | None = None
    time: GuestTime | None = None
    fieldbus: Fieldbus | None = None


class Plan(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    name: str
    findings: tuple[Finding, ...]
    host: HostPlan
    kernel_args: tuple[str, ...]
    failed_audit: FailedAudit = "block-vital"
    vms: dict[str, VmPlan]
    nics: dict[str, PortPlan] = {}
    settings: tuple[Setting, ...]

    @property
    def isolated(self) -> Cpus:
        return union_cpus(vm.cpus for vm in self.vms.values() if vm.role == "realtime")

    def owner(self, cpu: int) -> str | None:
        """Return the name of the VM that reserves `cpu`."""
        return next((name for name, vm in self.vms.items() if cpu in vm.cpus), None)
