"""Findings about the resources that a real-time VM still shares after placement."""

from partitioner.model.cpus import format_cpus, union_cpus
from partitioner.model.finding import make_note, make_warning
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.cpu.plan.placement import find_nic_node
from partitioner.resources.cpu.plan.pool import Topology


def plan_neighbours(layout: Layout) -> Planned:
    topology = Topology(layout.machine)
    for name, vm in layout.realtime.items():
        vm_spec = layout.spec.vms[name]
        cores, loops = topology.get_cores(vm.cpus), topology.get_cores(vm.realtime_cpus)
        nodes = {core.node for core in cores}
        remedy = "reduce its `cores`, or name cores that are together with `cpus`"
        if len(nodes) > 1:
            yield make_warning(
                "numa-split", f"vm.{name} spans {len(nodes)} NUMA nodes, so some memory is remote", remedy
            )
        elif len({topology.get_l3_cpus(core) for core in cores}) > 1:
            yield make_warning("l3-split", f"vm.{name} does not fit under one L3 cache", remedy)
        if vm.nodes and any(core.node not in vm.nodes for core in loops):
            message = f"vm.{name} has loop cores without local memory, and uses node {format_cpus(vm.nodes)}"
            yield make_warning(
                "memory-remote", message, "fill that node's memory slots, or name other cores with `cpus`"
            )
        near = find_nic_node(vm_spec, topology)
        if near is not None and any(core.node != near for core in loops):
            message = f"vm.{name} is not on NUMA node {near}, where {vm_spec.near} is"
            yield make_warning("nic-remote", message, f"name cores of node {near} with `cpus`")
        if others := union_cpus(map(topology.get_l2_cpus, loops)) - vm.cpus:
            message = f"vm.{name} shares an L2 cache with CPUs {format_cpus(others)}"
            yield make_note("l2-shared", message, "raise `cores` to cover the complete L2 module")
        if not vm_spec.dedicated_housekeeping:
            message = f"vm.{name}: vCPU 0 competes with the host, so the guest's I/O and reports can be delayed"
            yield make_note("housekeeping-shared", message, 'set `housekeeping = "dedicated"` where a core is free')
