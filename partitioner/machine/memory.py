"""NUMA nodes, memory and huge pages."""

import re

from msgspec.structs import replace

from partitioner.machine.facts import Node
from partitioner.machine.kernel import read_running_arguments
from partitioner.machine.sysfs import NODE, read_cpu_set
from partitioner.model.cpus import Cpus
from partitioner.model.hugepages import PoolId, get_pool_path, parse_boot_reservations
from partitioner.model.units import KIB
from partitioner.system.host import System


def read_memory(system: System, cpus: Cpus, inferred: dict[str, str]) -> tuple[tuple[Node, ...], int | None]:
    """Return the nodes and the usable memory in bytes. A node may have no CPU, and a CPU no node."""
    nodes = []
    unassigned = cpus
    for number in system.list_numbered(NODE, "node"):
        directory = f"{NODE}/node{number}"
        members = read_cpu_set(system, f"{directory}/cpulist", f"{directory}/cpumap")
        if members is None:
            members = frozenset(system.list_numbered(directory, "cpu"))
        node = Node(
            number,
            members & unassigned,
            _read_total_bytes(system, f"{directory}/meminfo"),
            read_hugepages(system, directory),
        )
        nodes.append(replace(node, boot_hugepages=read_boot_hugepages(system, number)))
        unassigned -= members  # emulated nodes list the same CPUs
    total = _read_total_bytes(system, "/proc/meminfo")
    sizes = [node.memory_bytes for node in nodes]
    if total is None and sizes and None not in sizes:
        total = sum(filter(None, sizes))
        inferred["memory_bytes"] = "no /proc/meminfo: the sum of the nodes"
    elif total is not None and sizes == [None] and not unassigned:
        nodes = [replace(nodes[0], memory_bytes=total)]
        inferred["nodes"] = "no meminfo for the only node: it is assumed to contain all memory"
    return tuple(nodes), total


def read_hugepages(system: System, parent: str) -> dict[int, int]:
    """Return the page count of each supported page size under `parent`, including empty pools."""
    pools = {}
    for name in system.list_directory(f"{parent}/hugepages"):
        size = re.fullmatch(r"hugepages-(\d+)kB", name)
        if size and (count := system.read_int(f"{parent}/hugepages/{name}/nr_hugepages")) is not None:
            pools[int(size[1]) * KIB] = count
    return dict(sorted(pools.items()))


def read_boot_pool_sizes(system: System) -> dict[str, int]:
    """Return the page count that the running kernel's arguments requested for each pool, by the pool's path."""
    return {get_pool_path(pool): page_count for pool, page_count in _read_boot_reservations(system).items()}


def read_boot_hugepages(system: System, node: int | None) -> dict[int, int]:
    """Return, by page size, how many of the pages reserved at boot no program uses. `node` None is the global pool."""
    reservations = _read_boot_reservations(system)
    unused_counts = {}
    for page_bytes in sorted({size for _, size in reservations}):
        total_reserved = sum(count for (_, size), count in reservations.items() if size == page_bytes)
        node_ids = system.list_numbered(NODE, "node")
        total_size = sum(system.read_int(get_pool_path((node_id, page_bytes))) or 0 for node_id in node_ids)
        # The kernel uses another node where one is full, so unless pages were added since, all are from the boot.
        is_unchanged = node is None or total_size <= total_reserved
        reserved_count = total_reserved if is_unchanged else reservations.get((node, page_bytes), 0)
        if unused_count := min(reserved_count, _count_unused_pages(system, (node, page_bytes))):
            unused_counts[page_bytes] = unused_count
    return unused_counts


def _count_unused_pages(system: System, pool: PoolId) -> int:
    """Return the free persistent pages of `pool`, or its size if the kernel's usage counters are not available."""
    path = get_pool_path(pool)
    size, free, surplus = (system.read_int(path.replace("/nr_", f"/{name}_")) for name in ("nr", "free", "surplus"))
    if size is None or free is None or surplus is None:
        return size or 0
    return max(0, min(free, size - surplus))


def _read_boot_reservations(system: System) -> dict[PoolId, int]:
    nodes = [
        number
        for number in system.list_numbered(NODE, "node")
        if _read_total_bytes(system, f"{NODE}/node{number}/meminfo") != 0
    ]
    return parse_boot_reservations(read_running_arguments(system), nodes)


def _read_total_bytes(system: System, meminfo: str) -> int | None:
    match = re.search(r"MemTotal:\s*(\d+) kB", system.read_text(meminfo) or "")
    return int(match[1]) * KIB if match else None
