"""The IOMMU's capabilities."""

from partitioner.system.host import System

_UNITS = "/sys/class/iommu"


def read_iommu_address_bits(system: System) -> int | None:
    """Return the smallest maximum guest address width (MGAW) of the VT-d units. None if no unit is enabled."""
    capabilities = (system.read_int(f"{_UNITS}/{unit}/intel-iommu/cap", 16) for unit in system.list_directory(_UNITS))
    # Bits 21:16 of the capability register contain the width minus one.
    return min((((register >> 16) & 0x3F) + 1 for register in capabilities if register), default=None)
