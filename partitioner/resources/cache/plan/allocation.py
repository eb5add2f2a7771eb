"""Selects the cache ways of each VM, and the back end that sets them."""

from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from operator import or_

from msgspec import Struct

from partitioner.machine.facts import Allocation, Cache, Machine, Resctrl
from partitioner.machine.resctrl import map_domain_ids
from partitioner.machine.tcc import find_tcc_model
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, Refused, make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import format_size
from partitioner.resources.cache.plan.masks import Split, allocate_ways, make_full_mask
from partitioner.resources.common.layout import Layout
from partitioner.spec.types import CacheAllocation

NO_RESCTRL = Resctrl(mounted=False)
_REMOVE_REMEDY = "remove `cache`, or add it to `optional`"


class AllocationUnsupported(Refused):
    """The machine does not support the requested allocation. `optional` turns this into a warning."""


class Domain(Struct, frozen=True):
    id: int
    cache: Cache
    geometry: Allocation
    resources: tuple[str, ...]
    """Its names in resctrl, two with CDP. Empty if it is set through MSRs."""


class CacheSplits(Struct, frozen=True):
    splits: dict[Domain, Split] = {}
    findings: tuple[Finding, ...] = ()


def check_msr_access(machine: Machine, subject: str, code: FindingCode, remedy: str) -> Finding | None:
    if machine.kernel.lockdown not in (None, "none"):
        message = f"{subject} needs MSR writes, which the kernel's lockdown blocks, as it does under Secure Boot"
        return make_error("msr-locked-down", message, f"disable Secure Boot; or {remedy}")
    if machine.kernel.features.get("X86_MSR") is False:
        message = f"{subject} needs MSR writes, and kernel {machine.kernel.release} was built without CONFIG_X86_MSR"
        return make_error(code, message, f"boot a kernel that has it; or {remedy}")
    return None


def get_usable_resctrl(machine: Machine) -> Resctrl:
    built = machine.kernel.features.get("X86_CPU_RESCTRL") is not False
    return machine.resctrl if machine.resctrl and (built or machine.resctrl.mounted) else NO_RESCTRL


def split_caches(layout: Layout) -> CacheSplits:
    """Return the masks of each cache that is split.

    Raise AllocationUnsupported if the last-level cache cannot be allocated, and Refused if the VMs do not fit.
    """
    shares = {name: vm.tuning.cache for name, vm in layout.spec.vms.items() if vm.tuning.cache}
    return _Allocator(layout, shares).allocate_splits() if shares else CacheSplits()


class _Allocator:
    def __init__(self, layout: Layout, shares: dict[str, CacheAllocation]) -> None:
        self.layout, self.machine, self.shares = layout, layout.machine, shares
        self.host, self.resctrl = layout.spec.host.tuning, get_usable_resctrl(layout.machine)
        self.cpu_model = find_tcc_model(self.machine.processor)
        self.subject = ", ".join(f"vm.{name}.cache" for name in shares)
        self.findings: list[Finding] = []

    def allocate_splits(self) -> CacheSplits:
        last_level = list(self._find_last_level_domains())
        fractions: dict[str, Fraction] = {}
        splits: dict[Domain, Split] = {}
        for name in self.shares:
            loop_cpus = self.layout.vms[name].realtime_cpus
            if uncovered_cpus := loop_cpus.difference(*(domain.cache.cpus for domain in last_level)):
                message = f"vm.{name}.cache: CPU {format_cpus(uncovered_cpus)} has no cache that supports allocation"
                raise AllocationUnsupported(
                    make_error("cat-unavailable", message, f"set other `cpus`; or {_REMOVE_REMEDY}")
                )
        for domain in last_level:
            if way_counts := {name: self._count_ways(name, domain) for name in self._find_cache_users(domain.cache)}:
                fractions |= {name: Fraction(ways, domain.geometry.bits) for name, ways in way_counts.items()}
                if self._is_shared(domain.cache) or domain.cache.level == 3:
                    self._split_domain(domain, way_counts, splits)
        for domain in self._find_shared_l2_domains() if self.machine.l3_groups else ():
            geometry = domain.geometry
            way_counts = {
                n: max(int(fractions[n] * geometry.bits), geometry.min_bits, 1)
                for n in self._find_cache_users(domain.cache)
            }
            self._split_domain(domain, way_counts, splits)
        findings = tuple(dict.fromkeys(self.findings))
        if any(finding.severity == "error" for finding in findings):
            raise Refused(*findings)
        return CacheSplits(splits, findings)

    def _find_cache_users(self, cache: Cache) -> list[str]:
        return [name for name in self.shares if self.layout.vms[name].realtime_cpus & cache.cpus]

    def _is_shared(self, cache: Cache) -> bool:
        return any(cache.cpus - self.layout.vms[name].cpus for name in self._find_cache_users(cache))

    def _map_caches(self, level: int) -> dict[int, Cache]:
        groups = self.machine.l3_groups if level == 3 else self.machine.l2_groups
        return map_domain_ids(self.machine.caches, level) or {n: Cache(level, cpus) for n, cpus in enumerate(groups)}

    def _find_resctrl_domains(self, level: int) -> Iterator[Domain]:
        option = f"l{level}cat"
        rdt_options = (argument.removeprefix("rdt=").split(",") for argument in self.layout.spec.host.kernel_args)
        if option in self.resctrl.switched_off and not any(option in options for options in rdt_options):
            return
        names = tuple(sorted(name for name in self.resctrl.caches if name.startswith(f"L{level}")))
        for number, cache in self._map_caches(level).items():
            if names and all(number in self.resctrl.default.get(name, ()) for name in names):
                yield Domain(number, cache, self.resctrl.caches[names[0]], names)

    def _find_last_level_domains(self) -> Iterator[Domain]:
        level, backend = 3 if self.machine.l3_groups else 2, self.host.cache_backend
        domains = list(self._find_resctrl_domains(level))
        if backend == "msr" and domains:
            message = 'host.cache_backend is "msr", but resctrl manages this cache and would overwrite its MSRs'
            raise Refused(make_error("spec-invalid", message, "remove `cache_backend`"))
        if domains:
            yield from domains
        elif level == 3 and (backend == "msr" or (backend == "auto" and self.cpu_model)):
            if error := check_msr_access(self.machine, self.subject, "cat-unavailable", _REMOVE_REMEDY):
                raise AllocationUnsupported(error)
            for number, cache in self._map_caches(3).items():
                bits = self.host.cache_ways or (self.cpu_model.mask_bits if self.cpu_model else cache.ways)
                if not bits:
                    message = f"{self.subject}: the width of this processor's L3 masks is unknown"
                    raise Refused(make_error("cat-unavailable", message, "set `host.cache_ways` to that width"))
                # CPUID does not enumerate the shareable ways here. Firmware assigns the highest one to the GPU.
                yield Domain(number, cache, Allocation(bits, 1, 1 << bits - 1), ())
        else:
            raise AllocationUnsupported(self._make_unsupported_error(level))

    def _make_unsupported_error(self, level: int) -> Finding:
        processor, kernel = self.machine.processor, self.machine.kernel
        name, option, remedy = processor.brand or "processor", f"l{level}cat", _REMOVE_REMEDY
        advertised = processor.has(f"cat_l{level}")
        if advertised and kernel.features.get("X86_CPU_RESCTRL") is False:
            reason = f"cache allocation is disabled in kernel {kernel.release}: it has no CONFIG_X86_CPU_RESCTRL"
            remedy = f"boot a kernel that has it; or {_REMOVE_REMEDY}"
        elif self.resctrl.mounted and any(resource.startswith(f"L{level}") for resource in self.resctrl.caches):
            reason = f"resctrl lists other L{level} caches than sysfs does"
        elif advertised and (self.resctrl.mounted or option in self.resctrl.switched_off):
            reason = f"L{level} allocation is disabled in the kernel"
            remedy = f'boot with rdt={option}, and add "rdt={option}" to `host.kernel_args`; or {_REMOVE_REMEDY}'
        elif advertised or (advertised is None and not self.resctrl.mounted):
            reason = f"resctrl is not mounted, so the L{level} allocation parameters are unknown"
            remedy = f"on that machine: mount -t resctrl resctrl /sys/fs/resctrl; or {_REMOVE_REMEDY}"
        elif self.cpu_model:
            reason, remedy = f"the {name} hides its L3 allocation from resctrl", "remove `host.cache_backend`"
        else:
            reason = f"the {name} has no L{level} cache allocation"
        return make_error("cat-unavailable", f"{self.subject}: {reason}", remedy)

    def _find_shared_l2_domains(self) -> Iterator[Domain]:
        for domain in self._find_resctrl_domains(2):
            cache = domain.cache
            if not self._is_shared(cache):
                continue
            # On a hybrid processor resctrl reports the width of one core type for every L2.
            if not self.machine.hybrid or cache.ways in (None, domain.geometry.bits):
                yield domain
            elif cache.ways and self._can_use_msrs():
                yield Domain(domain.id, cache, Allocation(cache.ways), ())
            else:
                message = (
                    f"the L2 of CPUs {format_cpus(cache.cpus)} is not split: "
                    f"it has {cache.ways} ways, and resctrl writes masks of {domain.geometry.bits} bits"
                )
                self.findings.append(
                    make_warning("l2-not-split", message, "raise `cores` until the VM has the entire module")
                )

    def _can_use_msrs(self) -> bool:
        allowed = self.host.cache_backend == "msr" or (self.host.cache_backend == "auto" and self.cpu_model is not None)
        return allowed and not check_msr_access(self.machine, self.subject, "cat-unavailable", _REMOVE_REMEDY)

    def _count_ways(self, name: str, domain: Domain) -> int:
        share, bits, size = self.shares[name], domain.geometry.bits, domain.cache.size_bytes
        if share.unit != "bytes":
            ways = share.amount if share.unit == "ways" else share.amount * bits // 1_000_000
        elif size:
            ways = -(-share.amount * bits // size)
        else:
            message = f"vm.{name}.cache: the size of this machine's L{domain.cache.level} is unknown"
            raise Refused(make_error("cache-out-of-range", message, "set `cache` to a percentage or a number of ways"))
        if ways < (min_ways := max(domain.geometry.min_bits, 1)):
            message = f"vm.{name}.cache is {ways} of {bits} ways, and a class needs {min_ways}"
            raise Refused(make_error("cache-out-of-range", message, f'set `cache` to "{min_ways} ways" or more'))
        return ways

    def _split_domain(self, domain: Domain, way_counts: dict[str, int], splits: dict[Domain, Split]) -> None:
        geometry, groups = domain.geometry, self.resctrl.groups
        # An unmanaged group can use every way of a cache that resctrl does not manage.
        group_masks = {name: self._get_mask(group.schemata, domain) for name, group in groups.items()}
        used_masks = {name: mask for name, mask in group_masks.items() if groups[name].in_use}
        private = reduce(or_, group_masks.values(), 0) & ~self._get_mask(self.resctrl.default, domain)
        for avoided in (group_masks, used_masks):
            claimed = reduce(or_, avoided.values(), 0)
            if split := allocate_ways(geometry, way_counts, claimed, private & claimed):
                splits[domain] = split
                managed_ways = reduce(or_, split.masks.values())
                if unused_groups := [name for name, mask in group_masks.items() if mask & managed_ways]:
                    message = f"the unused resctrl groups {', '.join(unused_groups)} overlap real-time ways"
                    self.findings.append(
                        make_warning(
                            "cache-ways-shared", message, "narrow their masks before using them, or remove them"
                        )
                    )
                return
        self.findings.append(self._make_allocation_error(domain, way_counts, list(used_masks)))

    def _get_mask(self, schemata: dict[str, dict[int, int]], domain: Domain) -> int:
        masks = (schemata.get(name, {}).get(domain.id, 0) for name in domain.resources)
        return reduce(or_, masks, 0) if domain.resources else make_full_mask(domain.geometry.bits)

    def _make_allocation_error(self, domain: Domain, way_counts: dict[str, int], used_groups: list[str]) -> Finding:
        geometry, cache = domain.geometry, domain.cache
        size = f" ({format_size(cache.size_bytes)})" if cache.size_bytes else ""
        requested = " + ".join(f"{ways} for vm.{name}.cache" for name, ways in way_counts.items())
        message = f"the L{cache.level} of CPUs {format_cpus(cache.cpus)} has {geometry.bits} ways{size}: {requested}"
        if sum(way_counts.values()) + (min_ways := max(geometry.min_bits, 1)) > geometry.bits:
            return make_error(
                "cache-out-of-range", f"{message} + {min_ways} for the default class do not fit", "reduce `cache`"
            )
        if not allocate_ways(geometry, way_counts):
            message += f" would need ways that I/O or the GPU also use ({geometry.shareable:#x})"
            return make_error("cache-ways-shared", message, "reduce `cache`")
        message += f" would need ways of the resctrl groups {', '.join(used_groups)}, which are unmanaged and in use"
        return make_error("cache-ways-shared", message, "narrow or remove those groups, or reduce `cache`")
