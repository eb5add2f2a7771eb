"""Properties of Intel processors that follow from their family 6 model number."""

from partitioner.machine.facts import Processor
from partitioner.machine.tcc import find_family

# Sandy Bridge to Comet Lake.
_CLIENTS_BEFORE_ICE_LAKE = {0x2A, 0x3A, 0x3C, 0x45, 0x46, 0x3D, 0x47, 0x4E, 0x5E, 0x8E, 0x9E, 0x66, 0xA5, 0xA6}
_ICE_LAKE_AND_ROCKET_LAKE = {0x7D, 0x7E, 0xA7}
# Nehalem, Westmere, and the Xeons of Sandy Bridge and Ivy Bridge.
_BEFORE_PER_CORE_PSTATES = {0x1A, 0x1E, 0x1F, 0x25, 0x2C, 0x2E, 0x2F, 0x2D, 0x3E}
_HASWELL_TO_CASCADE_LAKE_XEONS = {0x3F, 0x4F, 0x56, 0x55}
_ATOM_C3000 = 0x5F


def has_package_clock(processor: Processor) -> bool:
    """Return whether all cores of a package must be treated as one frequency domain.

    Intel's TCC guide offers per-core frequencies from the 12th generation, and advises equal ones before it.
    """
    models = _CLIENTS_BEFORE_ICE_LAKE | _ICE_LAKE_AND_ROCKET_LAKE | _BEFORE_PER_CORE_PSTATES
    return _get_model(processor) in models or find_family(processor) in ("Core 11th", "Xeon W-11000E", "Atom x6000E")


def has_itlb_multihit(processor: Processor) -> bool:
    """Return whether KVM mitigates the iTLB multihit erratum by default, with `nx_huge_pages`."""
    return _get_model(processor) in _CLIENTS_BEFORE_ICE_LAKE | _BEFORE_PER_CORE_PSTATES | _HASWELL_TO_CASCADE_LAKE_XEONS


def has_cpu_root_ports(processor: Processor) -> bool:
    """Return whether the processor has PCIe root ports that are distinct from those of its chipset."""
    return processor.vendor == "GenuineIntel" and _get_model(processor) != _ATOM_C3000


def _get_model(processor: Processor) -> int | None:
    return processor.model if (processor.vendor, processor.family) == ("GenuineIntel", 6) else None
