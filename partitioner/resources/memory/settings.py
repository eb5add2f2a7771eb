"""The value types of the settings for huge pages."""

from msgspec import field

from partitioner.resources.common.values import ScalarKind, SettingValue

HUGEPAGE_POOL = ScalarKind("hugepages", str)
"""The decimal page count. The setting's key is the path of the pool's `nr_hugepages`."""
APPARMOR_NUMA = ScalarKind("apparmor-numa", str)


class BestEffortPages(SettingValue, frozen=True):
    """The part of a huge page pool that best-effort VMs use."""

    KIND = "best-effort-hugepages"
    path: str
    pool_size: int = field(name="pages")
    page_counts: dict[str, int] = field(name="vms")
    """By VM name."""


class HugetlbfsMount(SettingValue, frozen=True):
    KIND = "hugetlbfs"
    page_bytes: int
