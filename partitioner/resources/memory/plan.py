"""Guest RAM: its NUMA nodes, the memory budget, and its huge pages."""

from collections import Counter
from collections.abc import Iterable, Iterator

from partitioner.machine.facts import Core, Machine
from partitioner.model import hugepages
from partitioner.model.cmdline import parse_argument
from partitioner.model.finding import Finding, make_error, make_note, make_warning
from partitioner.model.hugepages import PoolId, distribute_pages, get_pool_path
from partitioner.model.units import GIB, MIB, format_size
from partitioner.resources.common.settings import FILE
from partitioner.resources.common.values import (
    make_scalar_setting,
    make_setting,
)
from partitioner.resources.memory.settings import HUGEPAGE_POOL, BestEffortPages
lazy from partitioner.resources.common.layout import Layout, Planned
lazy from partitioner.spec.types import Spec, VmSpec

HOST_RESERVE = 512 * MIB
_NODE_RESERVE = 256 * MIB  # per-CPU data, page tables and watermarks are local to each node


def select_memory_nodes(machine: Machine, cores: Iterable[Core]) -> frozenset[int]:
    """Return the NUMA nodes that provide memory for a VM on `cores`. It is empty on a kernel without NUMA."""
    usable = [node.id for node in machine.nodes if node.memory_bytes != 0]
    return frozenset(core.node for core in cores if core.node in usable and core.node is not None) or frozenset(
        usable[:1]
    )


def select_bound_nodes(machine: Machine, vm: VmSpec, cores: Iterable[Core]) -> frozenset[int]:
    """Return the NUMA nodes on which the huge pages of `vm` are reserved."""
    if vm.hugepage_bytes is None:
        return frozenset()
    nodes = select_memory_nodes(machine, cores)
    # A best-effort VM on several nodes could allocate the pages of a real-time VM that is restarting.
    return nodes if vm.realtime else frozenset(sorted(nodes)[:1])


def estimate_qemu_overhead(memory_bytes: int) -> int:
    """Return the bytes for the QEMU process and the page tables of a guest with `memory_bytes` of RAM."""
    return 128 * MIB + memory_bytes // 256


class MemoryCapacity:
    """The memory that remains on each NUMA node for VMs in huge pages."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.free_bytes = {
            node.id: node.memory_bytes
            - _sum_pool_bytes(node.hugepages)
            + _sum_pool_bytes(node.boot_hugepages)
            - _NODE_RESERVE
            for node in machine.nodes
            if node.memory_bytes
        }

    def has_capacity(self, vm: VmSpec, cores: Iterable[Core]) -> bool:
        demand = self._compute_node_demand(vm, select_memory_nodes(self._machine, cores))
        return all(size <= self.free_bytes[node] for node, size in demand.items())

    def reserve_memory(self, vm: VmSpec, cores: Iterable[Core]) -> None:
        self.reserve_on_nodes(vm, select_memory_nodes(self._machine, cores))

    def reserve_on_nodes(self, vm: VmSpec, nodes: frozenset[int]) -> None:
        for node, size in self._compute_node_demand(vm, nodes).items():
            self.free_bytes[node] -= size

    def _compute_node_demand(self, vm: VmSpec, nodes: frozenset[int]) -> dict[int, int]:
        if vm.hugepage_bytes is None:
            return {}
        overhead = estimate_qemu_overhead(vm.memory_bytes) // max(1, len(nodes))
        pages = distribute_pages(vm.memory_bytes // vm.hugepage_bytes, nodes)
        return {node: pages[node] * vm.hugepage_bytes + overhead for node in nodes if node in self.free_bytes}


def check_memory(spec: Spec, machine: Machine) -> Iterator[Finding]:
    """Check the page sizes and the machine's total memory, neither of which depends on placement."""
    for name, vm in spec.vms.items():
        if vm.hugepage_bytes == GIB and machine.processor.has("pdpe1gb") is False:
            message = f"vm.{name}.hugepages: this processor has no 1 GiB pages"
            yield make_error("hugepages-unavailable", message, "remove `hugepages`")
    if machine.memory_bytes is None:
        message = "the machine's memory size is unknown, so the guests may not fit"
        yield make_warning("memory-unknown", message, "plan on the machine itself, or with its `inspect --json` output")
        return
    terms = {
        "guests": sum(vm.memory_bytes for vm in spec.vms.values()),
        "QEMU": sum(estimate_qemu_overhead(vm.memory_bytes) for vm in spec.vms.values()),
        "shared memory": sum(region.size_bytes for region in spec.shared_memory.values()),
        "host": HOST_RESERVE,
        "unmanaged huge pages": sum(size * count for (_, size), count in _get_unmanaged_pages(machine).items()),
        "huge pages reserved at boot and unused": _get_unused_boot_bytes(spec, machine),
    }
    if (missing_bytes := sum(terms.values()) - machine.memory_bytes) > 0:
        total = " + ".join(f"{format_size(size)} ({term})" for term, size in terms.items() if size)
        message = f"the spec needs {total}, and the machine has {format_size(machine.memory_bytes)}"
        remedy = f"lower the VMs' `memory` by {format_size(missing_bytes)} in total"
        if terms["shared memory"]:
            remedy += ", or the `size` of the shared memory"
        if terms["huge pages reserved at boot and unused"]:
            remedy += ", or `hugepages=` on the kernel command line"
        yield make_error("host-memory-starved", message, remedy)


def plan_memory(layout: Layout) -> Planned:
    machine = layout.machine
    capacity = MemoryCapacity(machine)
    pools: dict[PoolId, dict[str, int]] = {}
    hugepage_vms = {name: vm for name, vm in layout.vms.items() if vm.hugepage_bytes}
    for name, vm in hugepage_vms.items():
        assert vm.hugepage_bytes
        capacity.reserve_on_nodes(layout.spec.vms[name], vm.nodes)
        for node, page_count in distribute_pages(vm.memory_bytes // vm.hugepage_bytes, vm.nodes).items():
            pools.setdefault((node, vm.hugepage_bytes), {})[name] = page_count
    for (node, size), page_count in _get_boot_pages(layout.spec, machine).items():
        if node in capacity.free_bytes:
            capacity.free_bytes[node] -= size * max(0, page_count - sum(pools.get((node, size), {}).values()))
    for node_id, free_bytes in capacity.free_bytes.items():
        if free_bytes < 0 and (vm_names := [name for name, vm in hugepage_vms.items() if node_id in vm.nodes]):
            message = (
                f"NUMA node {node_id} is {format_size(-free_bytes)} short for {', '.join(vm_names)} and QEMU's overhead"
            )
            yield make_error(
                "host-memory-starved", message, "lower `memory`, or name cores of another node with `cpus`"
            )
    yield from _plan_pools(layout, pools)
    if layout.realtime and len(machine.nodes) > 1 and machine.kernel.features.get("NUMA_BALANCING") is not False:
        reason = "NUMA balancing unmaps pages to sample them, which faults and interrupts their users"
        yield make_scalar_setting(FILE, "/proc/sys/kernel/numa_balancing", "0", reason, "memory")


def _plan_pools(layout: Layout, pools: dict[PoolId, dict[str, int]]) -> Planned:
    """`pools` contains the page count of each VM in each pool."""
    realtime_names, unmanaged_pages = layout.realtime.keys(), _get_unmanaged_pages(layout.machine)
    boot_pages = _get_boot_pages(layout.spec, layout.machine)
    best_effort_settings = []
    # Real-time VMs first, and large pages before small ones, while memory is least fragmented.
    for pool in sorted(pools, key=lambda pool: (realtime_names.isdisjoint(pools[pool]), -pool[1], pool[0] or 0)):
        path, page_count, page_size = get_pool_path(pool), sum(pools[pool].values()), format_size(pool[1])
        pool_size = unmanaged_pages.get(pool, 0) + page_count
        reason = f"{page_count} pages of {page_size} back guest RAM, so it is never swapped, moved or faulted in"
        yield make_scalar_setting(HUGEPAGE_POOL, path, str(pool_size), reason, "memory")
        if boot_pages.get(pool) and not _has_boot_page_arguments(layout.spec):
            message = (
                f"the pages of {page_size} that the host's kernel command line reserves back {', '.join(pools[pool])}"
            )
            remedy = "if they are meant for another program, raise `hugepages=` by the VMs' pages"
            yield make_note("hugepages-from-boot", message, remedy)
        if page_counts := {name: count for name, count in pools[pool].items() if name not in realtime_names}:
            key = f"hugepages:best-effort:{pool[0] or 0}:{pool[1]}"
            expected = BestEffortPages(path, pool_size, page_counts)
            reason = "the pool also contains the pages of best-effort VMs, whose shortage blocks no real-time VM"
            # A failed `memory` setting would block every VM at start-up.
            best_effort_settings.append(make_setting(expected, key, reason, "device"))
    yield from best_effort_settings


def _get_pool_sizes(machine: Machine) -> Iterator[tuple[PoolId, int, int]]:
    """Yield each pool, its size and its unused boot pages. With NUMA, the global pool only sums the nodes'."""
    sources: list[tuple[int | None, dict[int, int], dict[int, int]]]
    sources = [(node.id, node.hugepages, node.boot_hugepages) for node in machine.nodes if node.hugepages]
    for node, page_counts, boot_counts in sources or [(None, machine.hugepages, machine.boot_hugepages)]:
        yield from (((node, size), count, boot_counts.get(size, 0)) for size, count in page_counts.items())


def _get_unmanaged_pages(machine: Machine) -> dict[PoolId, int]:
    return {pool: page_count - boot_count for pool, page_count, boot_count in _get_pool_sizes(machine)}


def _has_boot_page_arguments(spec: Spec) -> bool:
    return any(parse_argument(token).name in hugepages.BOOT_PARAMETERS for token in spec.host.kernel_args)


def _get_boot_pages(spec: Spec, machine: Machine) -> dict[PoolId, int]:
    """Return the boot-time pages that VMs can use. The spec's arguments replace those of the host's boot entry."""
    if not _has_boot_page_arguments(spec):
        return {pool: boot_count for pool, _, boot_count in _get_pool_sizes(machine)}
    arguments = [parse_argument(token) for token in spec.host.kernel_args]
    return hugepages.parse_boot_reservations(arguments, [node.id for node in machine.nodes if node.memory_bytes != 0])


def _get_unused_boot_bytes(spec: Spec, machine: Machine) -> int:
    """Return the memory in boot-time pages that no VM of `spec` uses. Nothing else in the budget can use it."""
    reserved_bytes: Counter[int] = Counter()
    for (_, size), page_count in _get_boot_pages(spec, machine).items():
        reserved_bytes[size] += size * page_count
    for vm in spec.vms.values():
        reserved_bytes[vm.hugepage_bytes or 0] -= vm.memory_bytes
    return (+reserved_bytes).total()


def _sum_pool_bytes(hugepages: dict[int, int]) -> int:
    return sum(size * count for size, count in hugepages.items())
