"""The housekeeping CPUs on the I/O path of a real-time VM."""

from partitioner.model.cpus import Cpus
from partitioner.model.tsn import PortPlan
from partitioner.resources.common.layout import Layout


def select_port_cpu(layout: Layout, port: PortPlan) -> int:
    """Return the housekeeping CPU for the real-time interrupt threads and the vhost threads of `port`."""
    machine = layout.machine
    node = next(nic.node for nic in machine.nics if nic.name == port.device)
    local = layout.host_cpus.intersection(cpu for core in machine.cores if core.node == node for cpu in core.cpus)
    # The highest number, because the host's other work concentrates on the lowest.
    return max(local or layout.host_cpus)


def find_port_cpus(layout: Layout, vm_name: str) -> Cpus:
    """Return the housekeeping CPUs that handle the frames of the streams and passed-through ports of `vm_name`."""
    return frozenset(
        select_port_cpu(layout, port)
        for port in layout.ports.values()
        if vm_name in (port.vm, *(stream.vm for stream in port.schedule.all_streams))
    )


def find_io_cpus(layout: Layout, vm_name: str) -> Cpus:
    """Return all housekeeping CPUs that handle frames, device interrupts or vCPU 0 of the real-time VM `vm_name`."""
    vm_spec = layout.spec.vms[vm_name]
    # vCPU 0 and the interrupts of a `pci` device are not pinned to a single housekeeping CPU.
    if vm_spec.housekeeping == "shared" or vm_spec.hardware.pci:
        return layout.host_cpus
    return find_port_cpus(layout, vm_name)
