"""Huge page pools. Real-time VMs are served first: a shortage of best-effort pages does not block their start."""

from collections.abc import Iterator
from contextlib import suppress
from posixpath import dirname
from typing import override

from msgspec import Struct, field
from msgspec.structs import replace

from partitioner.machine.memory import read_boot_pool_sizes
from partitioner.model.finding import Finding, make_error
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting
from partitioner.resources.common.files import FileValue
from partitioner.resources.common.kind import (
    CheckResult,
    Kind,
    Scope,
    evaluate_findings,
    make_mismatch_error,
    make_unknown_result,
)
from partitioner.resources.common.values import (
    find_settings,
)
from partitioner.resources.memory import settings
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid

_FILE = FileValue()
_FREE_PAGES = "free_hugepages"


class HugePagePool(Kind[str, dict[str, str]]):
    """A pool's size. It requests the pages of every VM, and requires only those that no best-effort VM needs."""

    writes = True
    batched = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        allocations = (pages for pages in _list_best_effort_pages(scope.plan) if pages.path == setting.key)
        required_count = int(expected) - sum(sum(pages.page_counts.values()) for pages in allocations)
        return _check_pool_size(scope, setting.key, required_count, "")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> dict[str, str]:
        """The free count lets a later plan distinguish the pages of other programs from those of the VMs."""
        snapshot = _FILE.take_snapshot(system, setting, expected)
        if free_count := system.read_text(f"{dirname(setting.key)}/{_FREE_PAGES}"):
            snapshot[_get_free_count_key(snapshot[setting.key])] = free_count
        return snapshot

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        _resize_pool(system, setting.key, int(expected))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: dict[str, str]) -> None:
        _FILE.restore_snapshot(system, setting, expected, {setting.key: snapshot[setting.key]})

    @override
    def get_original_files(self, setting: Setting, expected: str, snapshot: dict[str, str]) -> dict[str, str | None]:
        """Release 0.1.0 recorded no free count, so all pages that preceded its plan count as used."""
        pool_size = snapshot[setting.key]
        free_count = snapshot.get(_get_free_count_key(pool_size), "0")
        return {setting.key: pool_size, f"{dirname(setting.key)}/{_FREE_PAGES}": free_count}


def _get_free_count_key(pool_size: str) -> str:
    """The key contains `pool_size`, because a merged snapshot may also contain the free count of a later size."""
    return f"{_FREE_PAGES}:{pool_size}"


class PoolSnapshot(Struct, frozen=True):
    pool_size: int = field(name="pages")


class BestEffortPages(Kind[settings.BestEffortPages, PoolSnapshot]):
    """The best-effort VMs' pages in a pool. The pool's setting comes first, and restores its original size."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: settings.BestEffortPages) -> CheckResult:
        return _check_pool_size(scope, expected.path, expected.pool_size, f" for {', '.join(expected.page_counts)}")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: settings.BestEffortPages) -> PoolSnapshot:
        return PoolSnapshot(system.read_int(expected.path) or 0)

    @override
    def write_value(self, system: System, setting: Setting, expected: settings.BestEffortPages) -> None:
        _resize_pool(system, expected.path, expected.pool_size)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: settings.BestEffortPages, snapshot: PoolSnapshot
    ) -> None:
        if (system.read_int(expected.path) or 0) > snapshot.pool_size:
            system.write_attribute(expected.path, str(snapshot.pool_size))


def check_pages_for_start(scope: Scope, vm_name: str) -> Iterator[Finding]:
    """Refuse to start a best-effort VM on pages that a stopped real-time VM needs."""
    for pages in _list_best_effort_pages(scope.plan):
        if vm_name in pages.page_counts:
            stopped = (name for name in pages.page_counts if name != vm_name and not read_qemu_pid(scope.system, name))
            required_count = pages.pool_size - sum(pages.page_counts[name] for name in stopped)
            if (missing_count := required_count - (scope.system.read_int(pages.path) or 0)) > 0:
                message = (
                    f"{vm_name} was not started: {pages.path} is {missing_count} pages short, "
                    "and real-time VMs have priority"
                )
                yield make_error("hugepages-short", message, f"free memory or reboot, then: rtpart up {vm_name}")


def _list_best_effort_pages(plan: Plan) -> list[settings.BestEffortPages]:
    return [pages for setting, pages in find_settings(plan.settings, settings.BestEffortPages) if setting.enforced]


def _check_pool_size(scope: Scope, path: str, required_count: int, purpose: str) -> CheckResult:
    found = scope.system.read_text(path)
    if found is None:
        return make_unknown_result(path, "boot a kernel with CONFIG_HUGETLBFS")
    remedy = f"free memory or reboot, then: {scope.fix_command}"
    shortage = make_mismatch_error(
        "hugepages-short", f"too few huge pages in {path}{purpose}", required_count, found, remedy
    )
    return replace(
        evaluate_findings(found, [shortage] if int(found) < required_count else []), expected=str(required_count)
    )


def _resize_pool(system: System, path: str, page_count: int) -> None:
    """The kernel accepts any count and allocates what it can. Pages reserved at boot are never released."""
    reserved_count = min(read_boot_pool_sizes(system).get(path, 0), system.read_int(path) or 0)
    target = str(max(page_count, reserved_count))
    system.write_attribute(path, target)
    if system.read_text(path) != target:
        # Compaction interrupts every CPU, so it is not done unless it is needed.
        with suppress(OSError):
            system.write_attribute("/proc/sys/vm/compact_memory", "1")
        system.write_attribute(path, target)
