"""rtpart inspect"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from partitioner.cli import output
from partitioner.cli.options import machine_option
from partitioner.cli.output import format_count
from partitioner.cli.views.firmware import print_checklist
from partitioner.cli.views.map import print_map
from partitioner.machine.facts import Kernel, Machine, Nic
from partitioner.machine.firmware import build_firmware_checklist
from partitioner.machine.tcc import find_tcc_model
from partitioner.model.cpus import format_cpus
from partitioner.model.units import format_frequency, format_size
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import select_machine

_UNKNOWN = "unknown"
_ALLOCATION_FLAGS = frozendict({"cat_l3": "L3", "cat_l2": "L2", "mba": "memory bandwidth"})
# A kernel built without one of these does not support a partition feature. The JSON lists the other options too.
_REQUIRED_BUILD_OPTIONS = (
    "NO_HZ_FULL",
    "CPU_ISOLATION",
    "HIGH_RES_TIMERS",
    "HUGETLBFS",
    "KVM",
    "VFIO",
    "X86_CPU_RESCTRL",
    "X86_MSR",
)


@click.command()
@machine_option
@output.json_option
@click.pass_obj
def command(system: System, machine_path: Path | None, as_json: bool) -> None:
    """Show the machine's hardware and partitioning support."""
    machine = select_machine(system, machine_path)
    machine = replace(machine, firmware=build_firmware_checklist(machine))
    if as_json:
        output.print_json(machine)
        return
    for label, text in _list_fact_rows(machine):
        output.print_text(f"{click.style(f'{label:<10}', bold=True)} {text}")
    print_checklist(machine.firmware)
    print_map(machine)


def _list_fact_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    if machine.modelled:
        yield "modelled", f"{machine.modelled}; no real machine was read"
    yield "processor", (machine.processor.brand or _UNKNOWN) + (", in a virtual machine" if machine.virtual else "")
    yield "cores", _describe_cores(machine)
    yield "cache", _describe_cache_allocation(machine)
    for scaling in machine.frequencies.scaling:
        span = f"{format_frequency(scaling.lowest_khz)} to {format_frequency(scaling.highest_khz)}"
        base = format_frequency(scaling.base_khz) if scaling.base_khz else _UNKNOWN
        yield "frequency", f"CPU {format_cpus(scaling.cpus)}: {span}, base {base} ({scaling.driver})"
    yield "memory", _describe_memory(machine)
    yield "kernel", _describe_kernel(machine.kernel)
    yield "KVM", ": ".join(filter(None, [machine.kvm.state, machine.kvm.reason]))
    groups = machine.iommu_groups
    yield "IOMMU", _UNKNOWN if groups is None else format_count(len(groups), "group") if groups else "off"
    for nic in machine.nics:
        yield "NIC", _describe_nic(machine, nic)
    if machine.managers:
        yield "managers", ", ".join(sorted(machine.managers))
    for fact, evidence in sorted(machine.inferred.items()):
        yield "inferred", f"{fact} ({evidence})"


def _describe_cores(machine: Machine) -> str:
    text = f"{format_count(len(machine.cores), 'core')}, {format_count(len(machine.cpus), 'CPU')}"
    types = Counter(core.type for core in machine.cores if core.type)
    if types:
        return f"{text}; {', '.join(f'{count} {core_type}' for core_type, count in types.items())}"
    return text + {True: "; hybrid, types unknown", False: "", None: "; types unknown"}[machine.hybrid]


def _describe_cache_allocation(machine: Machine) -> str:
    caches = machine.resctrl.caches.items() if machine.resctrl and machine.resctrl.mounted else ()
    ways = [f"{name} in {cache.bits} ways by resctrl" for name, cache in caches]
    if tcc_model := find_tcc_model(machine.processor):
        ways.append(f"L3 in {tcc_model.mask_bits} ways by MSR")
    if ways:
        return f"allocation of {', '.join(ways)}"
    if machine.processor.flags is None:
        return f"allocation {_UNKNOWN}"
    advertised = [name for flag, name in _ALLOCATION_FLAGS.items() if machine.processor.has(flag)]
    return f"the CPU advertises {'allocation of ' + ', '.join(advertised) if advertised else 'no allocation'}"


def _describe_memory(machine: Machine) -> str:
    total = _UNKNOWN if machine.memory_bytes is None else format_size(machine.memory_bytes)
    pools = [f"{format_size(size)} ({count} reserved)" for size, count in sorted(machine.hugepages.items())]
    return f"{total}; huge pages of {', '.join(pools)}" if pools else total


def _describe_kernel(kernel: Kernel) -> str:
    realtime = {True: "PREEMPT_RT", False: "not PREEMPT_RT", None: f"PREEMPT_RT {_UNKNOWN}"}[kernel.preempt_rt]
    parts = [kernel.release or f"release {_UNKNOWN}", realtime]
    if not kernel.features:
        parts.append(f"build options {_UNKNOWN}")
    if missing := [name for name in _REQUIRED_BUILD_OPTIONS if kernel.features.get(name) is False]:
        parts.append(f"built without {', '.join(missing)}")
    if kernel.lockdown not in (None, "none"):
        parts.append(f"locked down ({kernel.lockdown})")
    return "; ".join(parts)


def _describe_nic(machine: Machine, nic: Nic) -> str:
    parts = [nic.driver, nic.pci_id, nic.pci_address and f"at {nic.pci_address}"]
    if nic.tx_queues:
        parts.append(format_count(nic.tx_queues, "queue"))
    if nic.ptp_clock is not None:
        parts.append(f"clock ptp{nic.ptp_clock}")
    if nic.iommu_group is not None:
        other_count = len(set((machine.iommu_groups or {}).get(nic.iommu_group, ())) - {nic.pci_address})
        parts.append(
            f"IOMMU group {nic.iommu_group}"
            + (f" with {format_count(other_count, 'other device')}" if other_count else "")
        )
    return ": ".join(filter(None, [nic.name, ", ".join(filter(None, parts))]))
