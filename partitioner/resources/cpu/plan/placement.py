"""Placement: assigning every core to exactly one owner."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from partitioner.machine.facts import Core
from partitioner.model.cpus import Cpus, union_cpus
from partitioner.model.finding import Refused, make_error
from partitioner.model.plan import Plan, VmPlan
from partitioner.resources.cpu.plan.checks import count_required_cores, get_required_core_type
from partitioner.resources.cpu.plan.free_cores import Domain, FreeCores
from partitioner.resources.cpu.plan.pool import HOST, Claim, Pool, Topology, collect_cpus, get_first_cpu
from partitioner.resources.memory.plan import MemoryCapacity, select_memory_nodes
from partitioner.spec.types import Spec, VmSpec

_LEVEL_WIDTHS = {"node-l3": 0, "node": 1, "machine": 2}

_Request = tuple[int, str | None, int | None, bool]
"""A real-time VM's loop core count, core type, preferred NUMA node, and whether it has a housekeeping core."""
_Option = tuple[tuple[int, ...], list[Core]]
"""A rank, lowest first, and the loop cores."""


def place_vms(
    spec: Spec, topology: Topology, explicit_claims: dict[str, Claim], previous: Plan | None
) -> dict[str, Claim]:
    """Return the cores of each owner, preserving as much of `previous` as possible. Raises Refused if none fits."""
    previous_vms = previous.vms if previous else {}
    realtime_only = {name: vm for name, vm in previous_vms.items() if vm.role == "realtime"}
    refusal = Refused()
    for preserved_vms in (previous_vms, realtime_only, {}) if previous_vms else ({},):
        results = []
        # Spreading gives each VM a dedicated L3 cache; packing fits more VMs under one.
        for pack in (False, True):
            try:
                results.append(
                    _Placer(spec, topology, explicit_claims, pack).place_all(
                        preserved_vms, previous if preserved_vms is previous_vms else None
                    )
                )
            except Refused as exception:
                refusal = exception
                continue
            if not _count_split_vms(spec, topology, results[-1]):
                break
        if results:
            return min(results, key=lambda claims: _count_split_vms(spec, topology, claims))
    raise refusal


def find_nic_node(vm: VmSpec, topology: Topology) -> int | None:
    return next((nic.node for nic in topology.machine.nics if nic.name == vm.near), None)


def _count_split_vms(spec: Spec, topology: Topology, claims: dict[str, Claim]) -> int:
    realtime = (claims[name].all_cores for name, vm in spec.vms.items() if vm.realtime)
    return sum(len({(core.node, topology.get_l3_cpus(core)) for core in cores}) > 1 for cores in realtime)


class _Placer:
    def __init__(self, spec: Spec, topology: Topology, explicit_claims: dict[str, Claim], pack: bool) -> None:
        self.spec, self.topology, self.explicit_claims, self.pack = spec, topology, explicit_claims, pack
        self.pool = Pool(topology)
        self.memory_capacity = MemoryCapacity(topology.machine)
        self.realtime_cpus: set[int] = set()
        for owner, claim in explicit_claims.items():
            self.pool.grant_claim(owner, claim)
        self.free = FreeCores(topology, self.pool.list_free_cores())
        self.realtime_cpu_counts: Counter[Cpus] = Counter()
        """By L3 cache."""
        self.options: dict[_Request, dict[Domain, _Option | None]] = {}
        """The evaluated domains. Assigning a core invalidates those that contain a core of the same L3 cache."""
        self.domains_by_l3: dict[Cpus, set[Domain]] = defaultdict(set)
        for core in topology.cores:
            self.domains_by_l3[topology.get_l3_cpus(core)].update(self.free.get_domains(core))
        self.loop_domains = [domain for domain in self.free.get_all_domains() if domain[0] in _LEVEL_WIDTHS]
        self.best_effort_queues: dict[str | None, Iterator[Core]] = {}

    def place_all(self, preserved_vms: dict[str, VmPlan], previous: Plan | None) -> dict[str, Claim]:
        vms = self.spec.vms
        pending_names = [
            name for name in vms if not (name in preserved_vms and self._preserve_placement(name, preserved_vms[name]))
        ]
        # The most constrained go first.
        pending_names.sort(
            key=lambda name: (name not in self.explicit_claims, not vms[name].near, -self._count_cores(name))
        )
        promised: Counter[str | None] = Counter()
        for name in pending_names:
            promised.update(self._get_demand(name))
        for name in (name for name in pending_names if vms[name].realtime):
            promised.subtract(self._get_demand(name))
            self._commit_claim(name, self._select_realtime(name, promised))
        pending_names = [name for name in pending_names if not vms[name].realtime]
        counted = [
            name for name in pending_names if name not in self.explicit_claims and isinstance(vms[name].cores, int)
        ]
        for name in counted:
            if vms[name].core_type:
                self._assign_cores(name, self._select_best_effort(name))
        previous_host_cpus = previous.host.cpus if previous else frozenset()
        remaining_cores = sorted(
            self._sort_by_isolation(self.pool.list_free_cores()), key=lambda core: not core.cpus <= previous_host_cpus
        )
        self._assign_cores(HOST, remaining_cores[: max(0, self.spec.host.cores - len(self.pool.claims[HOST].cores))])
        for name in counted:
            if not vms[name].core_type:
                self._assign_cores(name, self._select_best_effort(name))
        self._divide_rest(
            [name for name in pending_names if name not in self.explicit_claims and vms[name].cores == "rest"] or [HOST]
        )
        return {owner: self.pool.claims.get(owner, Claim()) for owner in (HOST, *vms)}

    def _count_cores(self, name: str) -> int:
        return count_required_cores(self.spec.vms[name], self.explicit_claims.get(name))

    def _get_demand(self, name: str) -> dict[str | None, int]:
        """Return the number of cores that VM `name` needs from the free ones, by core type."""
        return (
            {}
            if name in self.explicit_claims
            else {get_required_core_type(self.spec.vms[name], self.topology): self._count_cores(name)}
        )

    def _preserve_placement(self, name: str, previous_vm: VmPlan) -> bool:
        """Assign VM `name` its cores from `previous_vm` if they still satisfy its spec, and return whether they do."""
        vm, topology, explicit_claim = self.spec.vms[name], self.topology, self.explicit_claims.get(name)
        if (
            vm.role != previous_vm.role
            or not isinstance(vm.cores, int)
            or not previous_vm.cpus <= topology.machine.cpus
        ):
            return False
        cpus = previous_vm.realtime_cpus if vm.realtime else previous_vm.cpus
        cores = topology.get_cores(cpus)
        remaining_cores = topology.get_cores(previous_vm.cpus - collect_cpus(cores))
        claim = Claim(cores, cpus, remaining_cores[0] if remaining_cores else None)
        is_suitable = (
            explicit_claim.cpus == cpus
            if explicit_claim
            else all(get_required_core_type(vm, topology) in (None, core.type) for core in cores)
        )
        if not (
            is_suitable
            and len(cores) == self._count_cores(name)
            and len(remaining_cores) == vm.dedicated_housekeeping
            and collect_cpus(claim.all_cores) == previous_vm.cpus
            and all(self.pool.get_owner(core) in (None, name) for core in claim.all_cores)
            and self.memory_capacity.has_capacity(vm, cores)
        ):
            return False
        self._commit_claim(name, claim)
        return True

    def _commit_claim(self, name: str, claim: Claim) -> None:
        self.pool.grant_claim(name, claim)
        self._remove_from_index(claim.all_cores)
        if self.spec.vms[name].realtime:
            self.memory_capacity.reserve_memory(self.spec.vms[name], claim.cores)
            self.realtime_cpus |= collect_cpus(claim.all_cores)
            for core in claim.all_cores:
                self.realtime_cpu_counts[self.topology.get_l3_cpus(core)] += len(core.cpus)

    def _assign_cores(self, owner: str, cores: Sequence[Core]) -> None:
        self.pool.extend_claim(owner, cores)
        self._remove_from_index(cores)

    def _remove_from_index(self, cores: Sequence[Core]) -> None:
        for core in cores:
            self.free.remove_core(core)
        stale_domains = {domain for core in cores for domain in self.domains_by_l3[self.topology.get_l3_cpus(core)]}
        for options in self.options.values():
            for domain in stale_domains:
                options.pop(domain, None)

    def _select_realtime(self, name: str, promised: Counter[str | None]) -> Claim:
        """Select the cores of VM `name`. `promised` counts the cores that later VMs need, by core type."""
        claim = self.explicit_claims.get(name)
        if claim is None:
            cores = self._select_loop_cores(name)
            claim = Claim(cores, frozenset(map(get_first_cpu, cores)))
            self._remove_from_index(cores)
        if not self.spec.vms[name].dedicated_housekeeping:
            return claim
        return Claim(claim.cores, claim.cpus, self._select_housekeeping(claim.cores, promised))

    def _select_loop_cores(self, name: str) -> tuple[Core, ...]:
        vm = self.spec.vms[name]
        request = (
            self._count_cores(name),
            self._require_cores(name),
            find_nic_node(vm, self.topology),
            vm.dedicated_housekeeping,
        )
        options = self.options.setdefault(request, {})
        for domain in self.loop_domains:
            if domain not in options:
                options[domain] = self._evaluate_domain(domain, request)
        ranked = [cores for _, cores in sorted(filter(None, options.values()), key=lambda option: option[0])]
        # Enough memory on the cores' nodes outranks every other criterion.
        selected = next((cores for cores in ranked if self.memory_capacity.has_capacity(vm, cores)), ranked[0])
        return tuple(sorted(selected, key=get_first_cpu))

    def _evaluate_domain(self, domain: Domain, request: _Request) -> _Option | None:
        """Return the best loop cores in `domain`, or None if it has too few."""
        (count, core_type, near, has_housekeeping_core), topology = request, self.topology
        selected = self.free.get_first(domain, core_type, count)
        if len(selected) < count:
            return None
        free_count = self.free.count_cores(domain)
        l3_caches = {l3 for core in selected if (l3 := topology.get_l3_cpus(core))}
        rank = (
            near is not None and any(core.node != near for core in selected),
            free_count < count + has_housekeeping_core,
            _LEVEL_WIDTHS[domain[0]],
            not l3_caches,
            not {core.node for core in selected} <= select_memory_nodes(topology.machine, selected),
            free_count if self.pack else sum(self.realtime_cpu_counts[l3] for l3 in l3_caches),
            topology.get_l3_cpus(topology.cores[0]) in l3_caches,
            -get_first_cpu(selected[0]),
        )
        return rank, selected

    def _select_housekeeping(self, loops: Sequence[Core], promised: Counter[str | None]) -> Core:
        topology, loop = self.topology, loops[0]
        modules = union_cpus(map(topology.get_l2_cpus, loops))
        candidates = [core for core in topology.get_cores(modules) if core in self.free]
        for domain in self.free.get_domains(loop):
            candidates += self.free.get_first_per_type(domain)
        return min(
            candidates,
            key=lambda core: (
                core.type is not None and self.free.count_cores(core_type=core.type) <= promised[core.type],
                core.node != loop.node,
                topology.get_l3_cpus(core) != topology.get_l3_cpus(loop),
                core.type != loop.type,
                not core.cpus <= modules,
                self.free.get_rank(core),
            ),
        )

    def _select_best_effort(self, name: str) -> list[Core]:
        """Every real-time VM is placed by now, so the order of the free cores no longer changes."""
        core_type = self._require_cores(name)
        if core_type not in self.best_effort_queues:
            ordered = self._sort_by_isolation(self.pool.list_free_cores(core_type))
            self.best_effort_queues[core_type] = (core for core in ordered if core in self.free)
        return list(islice(self.best_effort_queues[core_type], self._count_cores(name)))

    def _require_cores(self, name: str) -> str | None:
        """Return the core type of VM `name`. Raises Refused if too few cores of that type are free."""
        core_type, count = get_required_core_type(self.spec.vms[name], self.topology), self._count_cores(name)
        if (free_count := self.free.count_cores(core_type=core_type)) < count:
            total = sum(core.type == core_type for core in self.topology.cores)
            message = (
                f"vm.{name} needs {count} {core_type} cores; the machine has {total}, "
                f"less {total - free_count} for the host and other VMs = {free_count}"
            )
            other = "efficiency" if core_type == "performance" else "performance"
            raise Refused(
                make_error("not-enough-cores", message, f'request fewer cores, or set `core_type = "{other}"`')
            )
        return core_type

    def _sort_by_isolation(self, cores: Iterable[Core]) -> list[Core]:
        """Sort `cores` so that those that share an L2 cache with a real-time VM come last."""
        return sorted(cores, key=lambda core: not self.realtime_cpus.isdisjoint(self.topology.get_l2_cpus(core)))

    def _divide_rest(self, names: Sequence[str]) -> None:
        free = self.pool.list_free_cores()
        for index, name in enumerate(sorted(names)):
            self.pool.extend_claim(name, free[len(free) * index // len(names) : len(free) * (index + 1) // len(names)])
