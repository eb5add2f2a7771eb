"""The parts of a domain that rtpart manages: its vCPUs and its memory."""

from partitioner.model.claims import list_claims
from partitioner.model.cpus import format_cpus
from partitioner.model.plan import VmPlan
from partitioner.model.units import KIB
from partitioner.model.xml import (
    Element,
    add_element,
    add_qemu_arguments,
    ensure_element,
    remove_elements,
    select_elements,
)
from partitioner.resources.common.layout import Layout
from partitioner.resources.cpu.plan.pool import Topology

_SHARED_MEMORY = "memoryBacking/access[@mode='shared'] | cpu/numa/cell[@memAccess='shared']"
_MANAGED_PATHS = (
    "vcpu",
    "vcpus",
    "cpu/topology",
    "cpu/numa",
    "cputune",
    "numatune",
    "memory",
    "currentMemory",
    "maxMemory",
    "memoryBacking",
    "memtune",
    "devices/memballoon",
    "devices/memory[@model='dimm']",
    "devices/memory[@model='virtio-mem']",
    "devices/controller/target/node",
)


def configure_partition(domain: Element, name: str, layout: Layout, topology: Topology) -> list[str]:
    """Set the vCPUs and memory of VM `name` in `domain`, and return the paths of the replaced elements."""
    vm = layout.vms[name]
    shared_memory = bool(select_elements(domain, _SHARED_MEMORY) or list_claims(domain, "vhost-user"))
    replaced = [path for path in _MANAGED_PATHS if remove_elements(domain, path)]
    _configure_cpus(domain, vm, layout, topology)
    _configure_memory(domain, vm, shared_memory)
    if layout.spec.vms[name].guest_idle == "cpu-pm":
        # In older QEMU a second -overcommit resets the keys that it omits.
        add_qemu_arguments(domain, "-overcommit", "mem-lock=on,cpu-pm=on")
    return replaced


def _configure_cpus(domain: Element, vm: VmPlan, layout: Layout, topology: Topology) -> None:
    count, host = len(vm.vcpus), format_cpus(layout.host_cpus)
    add_element(domain, "vcpu", count, placement="static")
    widths = {len(core.cpus) for core in topology.get_cores(vm.cpus)}
    is_pinned_one_to_one = (
        vm.role != "realtime" and count == len(vm.cpus) and all(len(vcpu.cpus) == 1 for vcpu in vm.vcpus)
    )
    threads = widths.pop() if is_pinned_one_to_one and len(widths) == 1 else 1
    add_element(ensure_element(domain, "cpu"), "topology", sockets=1, dies=1, cores=count // threads, threads=threads)
    tune = add_element(domain, "cputune")
    for index, vcpu in enumerate(vm.vcpus):
        add_element(tune, "vcpupin", vcpu=index, cpuset=format_cpus(vcpu.cpus))
    add_element(tune, "emulatorpin", cpuset=host)
    for iothread in _list_iothread_ids(domain):
        add_element(tune, "iothreadpin", iothread=iothread, cpuset=host)
    for index, vcpu in enumerate(vm.vcpus):
        if vcpu.fifo_priority:
            add_element(tune, "vcpusched", vcpus=index, scheduler="fifo", priority=vcpu.fifo_priority)


def _list_iothread_ids(domain: Element) -> list[str]:
    """Return all I/O thread IDs. libvirt numbers unnamed threads from 1, and skips the IDs in use."""
    named = [thread.get("id", "") for thread in domain.findall("iothreadids/iothread")]
    total = (domain.findtext("iothreads") or "").strip()
    count = int(total) if total.isdecimal() else 0
    unnamed = [index for index in map(str, range(1, count + 1)) if index not in named]
    return named + unnamed[: max(0, count - len(named))]


def _configure_memory(domain: Element, vm: VmPlan, shared: bool) -> None:
    add_element(domain, "memory", vm.memory_bytes // KIB, unit="KiB")
    if vm.hugepage_bytes:
        backing = ensure_element(domain, "memoryBacking")
        add_element(add_element(backing, "hugepages"), "page", size=vm.hugepage_bytes // KIB, unit="KiB")
        if vm.role == "realtime":
            add_element(backing, "nosharepages")
            add_element(backing, "locked")
        add_element(backing, "allocation", mode="immediate")
    # AppArmor denies ftruncate() on a hugetlb memfd, whose path is "/", so huge pages use hugetlbfs if they can.
    if (shared and not vm.hugepage_bytes) or list_claims(domain, "udmabuf"):
        add_element(ensure_element(domain, "memoryBacking"), "source", type="memfd")
    if shared:
        # virtiofs and vhost-user devices require shared memory.
        add_element(ensure_element(domain, "memoryBacking"), "access", mode="shared")
    if vm.nodes:
        add_element(add_element(domain, "numatune"), "memory", mode="strict", nodeset=format_cpus(vm.nodes))
