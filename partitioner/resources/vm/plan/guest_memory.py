"""What a guest's memory needs besides its pages: a hugetlbfs mount, an AppArmor rule, and mappable addresses."""

from collections.abc import Iterator

from partitioner.model.claims import list_claims
from partitioner.model.setting import Setting
from partitioner.model.units import KIB, format_size
from partitioner.model.xml import Element, add_element, ensure_element, get_attribute
from partitioner.resources.common.layout import Layout
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.memory.settings import APPARMOR_NUMA, HugetlbfsMount

_QEMU_DEFAULT_ADDRESS_BITS = 40


def plan_hugetlbfs(layout: Layout) -> Iterator[Setting]:
    for page_bytes in sorted({vm.hugepage_bytes for vm in layout.vms.values() if vm.hugepage_bytes}):
        reason = f"libvirt backs guest RAM in {format_size(page_bytes)} pages with a file on such a mount"
        is_vital = any(vm.hugepage_bytes == page_bytes for vm in layout.realtime.values())
        key = f"hugetlbfs:{page_bytes // KIB}kB"
        yield make_setting(HugetlbfsMount(page_bytes), key, reason, "memory" if is_vital else "device")


def plan_numa_access(layout: Layout) -> Iterator[Setting]:
    if any(vm.nodes for vm in layout.vms.values()):
        reason = "QEMU reads a NUMA node's CPUs to preallocate guest RAM there"
        yield make_scalar_setting(APPARMOR_NUMA, "apparmor:libvirt-qemu", "allowed", reason, "memory")


def limit_address_bits(domain: Element, iommu_address_bits: int | None) -> None:
    """Firmware puts 64-bit BARs at the top of the address space, and QEMU aborts if VFIO cannot map one there."""
    if not iommu_address_bits or not list_claims(domain, "pci", "mdev") or domain.find("cpu/maxphysaddr") is not None:
        return
    if get_attribute(domain, "cpu", "mode") in ("host-passthrough", "maximum"):
        add_element(ensure_element(domain, "cpu"), "maxphysaddr", mode="passthrough", limit=iommu_address_bits)
    elif iommu_address_bits < _QEMU_DEFAULT_ADDRESS_BITS:
        add_element(ensure_element(domain, "cpu"), "maxphysaddr", mode="emulate", bits=iommu_address_bits)
