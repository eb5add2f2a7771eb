"""An index of the unassigned cores by topology domain, so that placing one VM does not scan the whole machine."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from heapq import merge
from itertools import islice
from typing import Literal

from partitioner.machine.facts import Core
from partitioner.model.cpus import Cpus
from partitioner.resources.cpu.plan.pool import Topology, get_first_cpu

Level = Literal["node-l3", "node", "machine", "l3"]
Domain = tuple[Level, int | None, Cpus | None]
"""The cores that share a NUMA node, an L3 cache, both, or only the machine."""
Rank = tuple[bool, int, int, int]


class FreeCores:
    """Orders cores by preference: unused L2 modules first, one after the other, from the highest CPU down."""

    def __init__(self, topology: Topology, cores: Iterable[Core]) -> None:
        self._topology = topology
        self._cpus = {cpu for core in cores for cpu in core.cpus}
        self._ranks: dict[Core, Rank] = {}
        self._sorted: dict[Domain, dict[str | None, list[tuple[Rank, Core]]]] = defaultdict(lambda: defaultdict(list))
        for core in reversed(topology.get_cores(self._cpus)):
            self._insert_core(core)

    def __contains__(self, core: Core) -> bool:
        return core in self._ranks

    def get_all_domains(self) -> list[Domain]:
        return list(self._sorted)

    def get_domains(self, core: Core) -> tuple[Domain, ...]:
        l3 = self._topology.get_l3_cpus(core)
        return ("node-l3", core.node, l3), ("node", core.node, None), ("machine", None, None), ("l3", None, l3)

    def get_rank(self, core: Core) -> Rank:
        return self._ranks[core]

    def count_cores(self, domain: Domain = ("machine", None, None), core_type: str | None = None) -> int:
        """`core_type` None counts every type."""
        return sum(map(len, self._select_lists(domain, core_type)))

    def get_first(self, domain: Domain, core_type: str | None, count: int) -> list[Core]:
        """Return the `count` most preferred cores of `core_type` in `domain`, or fewer if it has no more."""
        return [core for _, core in islice(merge(*self._select_lists(domain, core_type)), count)]

    def get_first_per_type(self, domain: Domain) -> list[Core]:
        return [entries[0][1] for entries in self._sorted[domain].values() if entries]

    def remove_core(self, core: Core) -> None:
        """Remove `core` if it is free. That lowers the preference of the other cores of its L2 module."""
        if core in self:
            self._cpus -= core.cpus
            module = self._topology.get_cores(self._topology.get_l2_cpus(core))
            for member in dict.fromkeys((core, *module)):
                if member in self:
                    self._delete_core(member)
                    if member != core:
                        self._insert_core(member)

    def _select_lists(self, domain: Domain, core_type: str | None) -> list[list[tuple[Rank, Core]]]:
        return [entries for key, entries in self._sorted[domain].items() if core_type in (None, key)]

    def _insert_core(self, core: Core) -> None:
        module = self._topology.get_l2_cpus(core)
        rank = (not self._topology.get_l3_cpus(core), len(module - self._cpus), -min(module), -get_first_cpu(core))
        self._ranks[core] = rank
        for domain in self.get_domains(core):
            insort(self._sorted[domain][core.type], (rank, core))

    def _delete_core(self, core: Core) -> None:
        rank = self._ranks.pop(core)
        for domain in self.get_domains(core):
            entries = self._sorted[domain][core.type]
            del entries[bisect_left(entries, (rank,))]
