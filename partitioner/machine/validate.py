"""The invariants of a probed machine, which an edited one must satisfy before it is used for a plan."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from partitioner.machine.facts import Machine
from partitioner.model.cpus import MAX_CPUS, Cpus, format_cpus, union_cpus


def find_contradictions(machine: Machine) -> Iterator[str]:
    yield from _check_cpus(machine)
    yield from _check_cache_groups(machine)
    yield from _check_core_types(machine)
    yield from _check_nodes(machine)
    yield from _check_amounts(machine)
    yield from _check_tuning_facts(machine)
    for name in _find_duplicates(nic.name for nic in machine.nics):
        yield f"nics: {name} is listed twice"


def normalise_machine(machine: Machine) -> Machine:
    """Sort a consistent `machine` as the probe does, and fill in the derived facts."""
    node_of = {cpu: node.id for node in machine.nodes for cpu in node.cpus}
    cores = sorted(machine.cores, key=lambda core: min(core.cpus))
    return replace(
        machine,
        cores=tuple(replace(core, node=node_of.get(min(core.cpus))) for core in cores),
        firmware=(),
        hybrid=True if cores[0].type else machine.hybrid,
        l2_groups=tuple(sorted(machine.l2_groups, key=min)),
        l3_groups=tuple(sorted(machine.l3_groups, key=min)),
        nodes=tuple(sorted(machine.nodes, key=lambda node: node.id)),
    )


def _find_duplicates(items: Iterable[object]) -> list[object]:
    return [item for item, count in Counter(items).items() if count > 1]


def _check_disjoint_subsets(key: str, groups: Sequence[Cpus], cpus: Cpus) -> Iterator[str]:
    counts = Counter(cpu for group in groups for cpu in group)
    if unknown_cpus := counts.keys() - cpus:
        yield f"{key}: CPU {format_cpus(unknown_cpus)} is not among `cpus`"
    if twice := [cpu for cpu, count in counts.items() if count > 1]:
        yield f"{key}: CPU {format_cpus(twice)} is listed twice"
    if not all(groups):
        yield f"{key}: an entry has no CPU"


def _check_cpus(machine: Machine) -> Iterator[str]:
    if not machine.cpus:
        yield "cpus: the list is empty"
    if not all(0 <= cpu < MAX_CPUS for cpu in machine.cpus | machine.offline_cpus):
        yield f"cpus: a CPU number must be from 0 to {MAX_CPUS - 1}"
    if both := machine.cpus & machine.offline_cpus:
        yield f"offline_cpus: CPU {format_cpus(both)} is also among the online `cpus`"
    cores = [core.cpus for core in machine.cores]
    yield from _check_disjoint_subsets("cores", cores, machine.cpus)
    if missing := machine.cpus - union_cpus(cores):
        yield f"cores: CPU {format_cpus(missing)} is in no core"


def _check_cache_groups(machine: Machine) -> Iterator[str]:
    for key, groups in (("l2_groups", machine.l2_groups), ("l3_groups", machine.l3_groups)):
        yield from _check_disjoint_subsets(key, groups, machine.cpus)
        group_of = {cpu: index for index, group in enumerate(groups) for cpu in group}
        for core in machine.cores:
            if len({group_of.get(cpu) for cpu in core.cpus}) > 1:
                yield f"{key}: the siblings {format_cpus(core.cpus)} are not in one group"


def _check_tuning_facts(machine: Machine) -> Iterator[str]:
    for cache in machine.caches:
        if cache.cpus not in {2: machine.l2_groups, 3: machine.l3_groups}.get(cache.level, ()):
            yield f"caches: CPU {format_cpus(cache.cpus)} is not among `l{cache.level}_groups`"
    frequencies = machine.frequencies
    yield from _check_disjoint_subsets(
        "frequencies.scaling", [scaling.cpus for scaling in frequencies.scaling], machine.cpus
    )
    yield from _check_disjoint_subsets("frequencies.shared_policies", frequencies.shared_policies, machine.cpus)
    if resctrl := machine.resctrl:
        for name in (*resctrl.caches, *(["MB"] if resctrl.bandwidth else [])):
            if name not in resctrl.default:
                yield f"resctrl: `default` has no line for {name}"


def _check_core_types(machine: Machine) -> Iterator[str]:
    untyped = union_cpus(core.cpus for core in machine.cores if core.type is None)
    if any(core.type for core in machine.cores):
        if untyped:
            yield f"cores: CPU {format_cpus(untyped)} has no type, although others have one"
        if machine.hybrid is False:
            yield "hybrid: it is false, although the cores have types"


def _check_nodes(machine: Machine) -> Iterator[str]:
    ids = [node.id for node in machine.nodes]
    for number in _find_duplicates(ids):
        yield f"nodes: node {number} is listed twice"
    yield from _check_disjoint_subsets("nodes", [node.cpus for node in machine.nodes if node.cpus], machine.cpus)
    node_of = {cpu: node.id for node in machine.nodes for cpu in node.cpus}
    for core in machine.cores:
        if core.cpus and core.node not in (None, node_of.get(min(core.cpus))):
            yield f"cores: CPU {format_cpus(core.cpus)} names node {core.node}, which does not list it"
    for nic in machine.nics:
        if nic.node is not None and nic.node not in ids:
            yield f"nics: {nic.name} names node {nic.node}, which is not among `nodes`"


def _check_amounts(machine: Machine) -> Iterator[str]:
    entries = [("", machine.memory_bytes, machine.hugepages)]
    entries += [(f"nodes: node {node.id}: ", node.memory_bytes, node.hugepages) for node in machine.nodes]
    for prefix, memory_bytes, hugepages in entries:
        if not 0 <= (memory_bytes or 0) < 1 << 63:
            yield f"{prefix}memory_bytes: {memory_bytes} is not a size"
        if any(size <= 0 or count < 0 for size, count in hugepages.items()):
            yield f"{prefix}hugepages: a page size must be above 0, and a count 0 or more"
    if any(node.id < 0 for node in machine.nodes):
        yield "nodes: an id must be 0 or more"
