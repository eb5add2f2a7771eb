"""CPUs, cores and shared caches. Each sharing list is read from one of its members only."""

from collections.abc import Sequence
from functools import cache

from partitioner.machine.facts import Core, Node
from partitioner.machine.processor import parse_core_ids
from partitioner.machine.sysfs import CPU, make_capture_error, read_cpu_set
from partitioner.model.cpus import Cpus, union_cpus
from partitioner.system.host import System


def read_cpus(system: System, cpuinfo: str, inferred: dict[str, str]) -> tuple[Cpus, Cpus]:
    """Return the online and the offline CPUs. The kernel's `offline` file also counts empty sockets."""
    present = read_cpu_set(system, f"{CPU}/present") or frozenset(system.list_numbered(CPU, "cpu"))
    online = read_cpu_set(system, f"{CPU}/online")
    if not online:
        listed = frozenset(parse_core_ids(cpuinfo))
        online = listed or present
        inferred["cpus"] = f"no cpu/online: taken from {'/proc/cpuinfo' if listed else 'the CPUs that are present'}"
    present |= online
    # The files of a capture can disagree. A CPU that any of them marks as offline is not used.
    online -= read_cpu_set(system, f"{CPU}/offline") or frozenset()
    online = frozenset(cpu for cpu in online if system.read_text(f"{CPU}/cpu{cpu}/online") != "0")
    if not online:
        raise make_capture_error(f"{system.resolve_path(CPU)} shows no online CPU")
    return online, present - online


def read_cores(
    system: System, cpus: Cpus, nodes: Sequence[Node], cpuinfo: str, inferred: dict[str, str]
) -> tuple[Core, ...]:
    node_of = {cpu: node.id for node in nodes for cpu in node.cpus}
    core_ids = cache(lambda: parse_core_ids(cpuinfo))
    cores = []
    unassigned = set(cpus)
    for cpu in sorted(cpus):
        if cpu not in unassigned:
            continue
        directory = f"{CPU}/cpu{cpu}/topology"
        siblings = read_cpu_set(system, f"{directory}/thread_siblings_list", f"{directory}/thread_siblings")
        if siblings is None:
            siblings = _infer_siblings(system, cpu, core_ids(), inferred)
        package = system.read_int(f"{directory}/physical_package_id")
        if package is None or package < 0:
            package = core_ids().get(cpu, (None, None))[0]
        cores.append(Core(siblings & unassigned | {cpu}, package=package, node=node_of.get(cpu)))
        unassigned -= cores[-1].cpus
    return tuple(cores)


def read_cache_groups(system: System, cores: Sequence[Core], level: int, inferred: dict[str, str]) -> tuple[Cpus, ...]:
    """Return the CPU sets that share a cache of `level`. Each has entire cores, whatever a hypervisor reports."""
    core_of = {cpu: core.cpus for core in cores for cpu in core.cpus}
    groups = []
    unassigned = set(core_of)
    for core in cores:
        cpu = min(core.cpus)
        if cpu not in unassigned:
            continue
        directory = find_cache_directory(system, cpu, level)
        if directory is None or (sharing := _read_shared_cpus(system, directory)) is None:
            continue
        if not system.exists(f"{directory}/level"):
            inferred[f"l{level}_groups"] = f"no cache levels: index{level} is taken as L{level}"
        groups.append(union_cpus(core_of[member] for member in sharing & unassigned | {cpu}))
        unassigned -= groups[-1]
    return tuple(sorted(groups, key=min))


def find_cache_directory(system: System, cpu: int, level: int) -> str | None:
    """Return the sysfs directory of the data or unified cache of `cpu` at `level`."""
    caches = f"{CPU}/cpu{cpu}/cache"
    default_directory = f"{caches}/index{level if level > 1 else 0}"
    if system.exists(default_directory) and system.read_int(f"{default_directory}/level") in (level, None):
        return default_directory
    for index in system.list_numbered(caches, "index"):
        directory = f"{caches}/index{index}"
        if system.read_int(f"{directory}/level") == level and system.read_text(f"{directory}/type") != "Instruction":
            return directory
    return None


def _read_shared_cpus(system: System, cache_path: str) -> Cpus | None:
    return read_cpu_set(system, f"{cache_path}/shared_cpu_list", f"{cache_path}/shared_cpu_map")


def _infer_siblings(
    system: System, cpu: int, core_ids: dict[int, tuple[int | None, int | None]], inferred: dict[str, str]
) -> Cpus:
    if (core_id := core_ids.get(cpu)) and core_id[1] is not None:
        inferred.setdefault("cores", "no sibling lists: taken from the package and core ids in /proc/cpuinfo")
        return frozenset(other for other in core_ids if core_ids[other] == core_id)
    if (l1 := find_cache_directory(system, cpu, 1)) and (sharing := _read_shared_cpus(system, l1)):
        inferred.setdefault("cores", "no sibling lists: CPUs that share an L1 cache are taken as one core")
        return sharing
    inferred["cores"] = "nothing shows SMT siblings: each CPU is taken as a core"
    return frozenset({cpu})
