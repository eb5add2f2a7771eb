"""The machine's topology, and the owner of each core during placement."""

from collections.abc import Iterable

from msgspec import Struct

from partitioner.machine.facts import Core, Machine
from partitioner.model.cpus import Cpus, union_cpus

HOST = "the host"  # contains a space, so it cannot be a VM's name


class Claim(Struct, frozen=True):
    """One owner's cores."""

    cores: tuple[Core, ...] = ()
    cpus: Cpus = frozenset()
    """The threads of `cores` that carry a vCPU."""
    housekeeping: Core | None = None

    @property
    def all_cores(self) -> tuple[Core, ...]:
        return (*self.cores, self.housekeeping) if self.housekeeping else self.cores


def collect_cpus(cores: Iterable[Core]) -> Cpus:
    return union_cpus(core.cpus for core in cores)


def get_first_cpu(core: Core) -> int:
    return min(core.cpus)


class Topology:
    """Look-ups over a machine's cores."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.cores = sorted(machine.cores, key=get_first_cpu)
        self.has_types = any(core.type for core in self.cores)
        self._core = {cpu: core for core in self.cores for cpu in core.cpus}
        self._l2 = {cpu: group for group in machine.l2_groups for cpu in group}
        self._l3 = {cpu: group for group in machine.l3_groups for cpu in group}

    def get_cores(self, cpus: Iterable[int]) -> tuple[Core, ...]:
        return tuple(dict.fromkeys(self._core[cpu] for cpu in sorted(cpus)))

    def get_l2_cpus(self, core: Core) -> Cpus:
        """Return the CPUs that share an L2 cache with `core`."""
        return self._l2.get(get_first_cpu(core), core.cpus)

    def get_l3_cpus(self, core: Core) -> Cpus:
        """Return the CPUs that share an L3 cache with `core`, or none if it has no L3 cache."""
        return self._l3.get(get_first_cpu(core), frozenset())


class Pool:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.claims: dict[str, Claim] = {}
        self._owners: dict[Core, str] = {}

    def list_free_cores(self, core_type: str | None = None) -> list[Core]:
        """Return the unassigned cores of `core_type` in CPU order. None matches every type."""
        return [core for core in self.topology.cores if core not in self._owners and core_type in (None, core.type)]

    def get_owner(self, core: Core) -> str | None:
        return self._owners.get(core)

    def grant_claim(self, owner: str, claim: Claim) -> None:
        self.claims[owner] = claim
        self._owners.update(dict.fromkeys(claim.all_cores, owner))

    def extend_claim(self, owner: str, cores: Iterable[Core]) -> None:
        """Add `cores` to the claim of `owner`, with all their threads in use."""
        claim, added_cores = self.claims.get(owner, Claim()), tuple(cores)
        self.grant_claim(
            owner,
            Claim(tuple(sorted(claim.cores + added_cores, key=get_first_cpu)), claim.cpus | collect_cpus(added_cores)),
        )
