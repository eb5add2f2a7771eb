"""Reads the facts of a live or captured machine."""

lazy import hashlib

from partitioner.machine import devices, kernel, memory, topology
from partitioner.machine.board import read_board
from partitioner.machine.core_types import detect_core_types
from partitioner.machine.cpufreq import read_frequencies
from partitioner.machine.facts import Machine
from partitioner.machine.kvm import read_kvm
from partitioner.machine.managers import COMPETING_MANAGERS
from partitioner.machine.processor import is_virtual, read_processor
from partitioner.machine.resctrl import read_caches, read_resctrl
from partitioner.system.host import System
from partitioner.system.iommu import read_iommu_address_bits
from partitioner.system.systemd import is_active

MANAGERS = (
    *COMPETING_MANAGERS,
    "chrony",
    "chronyd",
    "cpupower",
    "irqbalance",
    "ntp",
    "ntpd",
    "ntpsec",
    "stalld",
    "systemd-timesyncd",
)


def probe_machine(system: System) -> Machine:
    inferred: dict[str, str] = {}
    # Read once: before Linux 5.19, opening it interrupts each CPU that is not nohz_full, to learn its frequency.
    cpuinfo = system.read_text("/proc/cpuinfo") or ""
    processor = read_processor(system, cpuinfo)
    cpus, offline = topology.read_cpus(system, cpuinfo, inferred)
    nodes, memory_bytes = memory.read_memory(system, cpus, inferred)
    cores = topology.read_cores(system, cpus, nodes, cpuinfo, inferred)
    l2_groups = topology.read_cache_groups(system, cores, 2, inferred)
    l3_groups = topology.read_cache_groups(system, cores, 3, inferred)
    cores, hybrid = detect_core_types(system, processor, cores, l2_groups, offline, inferred)
    caches = read_caches(system, l2_groups, l3_groups)
    return Machine(
        identity=read_identity(system),
        virtual=is_virtual(system, processor),
        processor=processor,
        cpus=cpus,
        offline_cpus=offline,
        cores=cores,
        hybrid=hybrid,
        l2_groups=l2_groups,
        l3_groups=l3_groups,
        caches=caches,
        resctrl=read_resctrl(system, processor, caches, inferred),
        frequencies=read_frequencies(system, processor, cpus),
        board=read_board(system, processor, min(cpus)),
        nodes=nodes,
        memory_bytes=memory_bytes,
        hugepages=memory.read_hugepages(system, "/sys/kernel/mm"),
        boot_hugepages={} if nodes else memory.read_boot_hugepages(system, None),
        kernel=kernel.read_kernel(system),
        kvm=read_kvm(system, processor),
        nics=devices.read_nics(system, {node.id for node in nodes}),
        pci=devices.read_pci(system),
        iommu_groups=devices.read_iommu_groups(system),
        iommu_address_bits=read_iommu_address_bits(system),
        timed_gpio=devices.has_timed_gpio(system),
        managers=frozenset(name for name in MANAGERS if is_active(system, name)),
        inferred=inferred,
    )


def read_identity(system: System) -> str | None:
    """Return a hash of the machine id, which is confidential, or None if the image has not booted yet."""
    machine_id = system.read_text("/etc/machine-id")
    if not machine_id or machine_id == "uninitialized":
        return None
    return hashlib.blake2s(machine_id.encode(), digest_size=16, salt=b"rtpart").hexdigest()
