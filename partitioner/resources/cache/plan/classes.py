"""Cache classes and memory bandwidth, as resctrl groups and as registers."""

from collections.abc import Iterator

from msgspec.structs import replace

from partitioner.machine.resctrl import MANAGED_GROUP_PREFIX
from partitioner.machine.tcc import find_tcc_model
from partitioner.model.cpus import Cpus, format_cpus, union_cpus
from partitioner.model.finding import Finding, Refused, make_error, make_note
from partitioner.model.plan import VmPlan
from partitioner.model.setting import Resource, Setting
from partitioner.resources.cache.plan.allocation import (
    AllocationUnsupported,
    CacheSplits,
    Domain,
    get_usable_resctrl,
    split_caches,
)
from partitioner.resources.cache.plan.masks import Split, make_full_mask
from partitioner.resources.cache.settings import (
    ABSENT,
    MASK_REGISTERS,
    RESCTRL_MOUNT,
    DefaultSchemata,
    Group,
    Schemata,
)
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import (
    CLASS_BITS,
    CLASS_SHIFT,
    GPU_MASKS_KEY,
    PQR_ASSOC,
    Register,
    Registers,
)
from partitioner.resources.common.values import make_scalar_setting, make_setting

_GPU_MASKS = range(0x18B0, 0x18B4)
_MIN_CLASS_COUNT = 4  # of any CPU model that does not enumerate its L3 allocation


def refuse_unless_optional(
    layout: Layout, option: str, finding: Finding, keys: dict[str, str], resource: Resource
) -> Planned:
    """Yield the error `finding`, or, if `optional` lists `option`, a warning and `keys` as not-enforced settings."""
    if option not in layout.spec.optional:
        yield finding
        return
    remedy = f'none is needed while `optional` lists "{option}"'
    yield replace(finding, severity="warning", message=f"{finding.message}; not-enforced", remedy=remedy)
    for key, value in keys.items():
        yield make_scalar_setting(ABSENT, key, value, finding.message, resource, enforced=False)


def select_access_cpu(layout: Layout, cpus: Cpus) -> str:
    """Return the CPU on which to access an MSR that `cpus` share. Each access interrupts that CPU."""
    return str(min(cpus & layout.host_cpus or cpus - layout.isolated or cpus))


def add_l3_masks(layout: Layout) -> dict[str, VmPlan]:
    """Return the VMs of `layout`, whose plan must not have been refused, with `l3_mask` set."""
    try:
        splits = {domain: split for domain, split in split_caches(layout).splits.items() if domain.cache.level == 3}
    except AllocationUnsupported:
        return layout.vms

    def find_mask(name: str, vm: VmPlan) -> str | None:
        cpus = vm.realtime_cpus or vm.cpus or layout.host_cpus
        masks = (split.masks.get(name, split.default) for domain, split in splits.items() if domain.cache.cpus & cpus)
        return hex(next(masks, make_full_mask(next(iter(splits)).geometry.bits))) if splits else None

    return {name: replace(vm, l3_mask=find_mask(name, vm)) for name, vm in layout.vms.items()}


def plan_cache(layout: Layout) -> Planned:
    allocation = CacheSplits()
    try:
        allocation = split_caches(layout)
    except AllocationUnsupported as unsupported:
        keys = {f"cache:{name}": "ways of its own" for name, vm in layout.spec.vms.items() if vm.tuning.cache}
        yield from refuse_unless_optional(layout, "cache", unsupported.findings[0], keys, "cache")
    except Refused as refusal:
        yield from refusal.findings
    yield from allocation.findings
    limits: dict[str, int] = {}
    yield from _select_bandwidth_limits(layout, limits)
    if allocation.splits or limits:
        yield from _Classes(layout, allocation.splits, limits).plan_classes()


def _select_bandwidth_limits(layout: Layout, limits: dict[str, int]) -> Planned:
    bandwidth = get_usable_resctrl(layout.machine).bandwidth
    for name, vm in layout.spec.vms.items():
        if (percent := vm.tuning.bandwidth_percent) is None:
            continue
        subject = f"vm.{name}.memory_bandwidth"
        if bandwidth is None:
            message = f"{subject}: this machine's resctrl cannot limit memory bandwidth by a percentage"
            remedy = 'mount resctrl without mba_MBps; or remove the key, or add "memory-bandwidth" to `optional`'
            keys = {f"bandwidth:{name}": f"{percent}%"}
            yield from refuse_unless_optional(
                layout, "memory-bandwidth", make_error("mba-unavailable", message, remedy), keys, "cache"
            )
        elif (limit := percent // bandwidth.step * bandwidth.step) < (
            min_percent := max(bandwidth.least, bandwidth.step)
        ):
            yield make_error(
                "bandwidth-out-of-range",
                f"{subject}: {percent}% is below the minimum",
                f'set it to "{min_percent}%" or more',
            )
        else:
            limits[name] = limit  # the kernel itself would round up


class _Classes:
    """One class for each VM that has dedicated ways or a bandwidth limit. All other CPUs stay in the default class."""

    def __init__(self, layout: Layout, splits: dict[Domain, Split], limits: dict[str, int]) -> None:
        self.layout, self.splits, self.limits = layout, splits, limits
        self.resctrl, self.cpu_model = get_usable_resctrl(layout.machine), find_tcc_model(layout.machine.processor)
        self.owners = sorted({name for split in splits.values() for name in split.masks})
        self.names = [*self.owners, *limits]
        self.by_msr = {domain: split for domain, split in splits.items() if not domain.resources}
        # If resctrl manages any resource, it also sets each CPU's class and would overwrite a direct MSR write.
        self.uses_groups = bool(self.resctrl.caches or self.resctrl.bandwidth)
        has_modules = len(layout.machine.l2_groups) < len(layout.machine.cores)
        self.resources = [name for name in self.resctrl.caches if splits and (has_modules or name.startswith("L3"))]

    def plan_classes(self) -> Planned:
        yield from self._check_classes()
        if self.uses_groups:
            yield from self._plan_groups()
        if self.by_msr:
            yield from self._plan_registers()

    def _check_classes(self) -> Iterator[Finding]:
        counts = [self.resctrl.classes] if self.uses_groups and self.resctrl.classes else []
        if self.by_msr:
            counts.append(self.cpu_model.classes if self.cpu_model else _MIN_CLASS_COUNT)
        unmanaged = self.resctrl.groups
        if counts and 1 + len(unmanaged) + len(self.names) > min(counts):
            message = (
                f"the machine has {min(counts)} cache classes: 1 default + {len(unmanaged)} unmanaged "
                f"+ {len(self.names)} for {', '.join(self.names)} do not fit"
            )
            yield make_error("closid-exhausted", message, "set `cache` or `memory_bandwidth` for fewer VMs")
        for name in self.names:
            for other, group in unmanaged.items():
                if claimed_cpus := group.cpus & self.layout.vms[name].cpus:
                    message = f"CPU {format_cpus(claimed_cpus)} of vm.{name} is in the resctrl group {other}"
                    yield make_error(
                        "cache-class-taken", message, "remove the CPUs from that group, or set other `cpus`"
                    )

    def _plan_groups(self) -> Planned:
        if not self.resctrl.mounted and self.resources:
            message = "resctrl is not mounted, so the masks follow the ways that sysfs shows; apply verifies them"
            yield make_note("resctrl-not-mounted", message, "mount resctrl through /etc/fstab to plan from its values")
        widths = {name: f"{make_full_mask(self.resctrl.caches[name].bits):x}" for name in self.resources}
        yield make_scalar_setting(
            RESCTRL_MOUNT, "resctrl", widths or "mounted", "the classes assume these full masks", "cache"
        )
        if len(self.by_msr) < len(self.splits):
            reason = "the default class excludes the real-time ways"
            yield make_setting(DefaultSchemata(self._build_schemata(None)), "resctrl:default", reason, "cache")
        for name in self.names:
            private: dict[str, list[str]] = {}
            for domain, split in self.splits.items():
                for resource in domain.resources if name in split.masks else ():
                    private.setdefault(resource, []).append(str(domain.id))
            group = Group(self._build_schemata(name), format_cpus(self.layout.vms[name].cpus), private)
            reason = f"every task on the cores of {name} " + (
                f"gets {self.limits[name]}% of the memory bandwidth" if name in self.limits else "uses a separate class"
            )
            yield make_setting(
                group, f"resctrl:{MANAGED_GROUP_PREFIX}{name}", reason, "cache", vm=self._get_guarded_vm(name)
            )

    def _build_schemata(self, name: str | None) -> Schemata:
        """Return the schemata of VM `name`, or of the default group. Listing every domain resets an earlier plan."""
        masks = {resource: dict(self.resctrl.default[resource]) for resource in self.resources}
        for domain, split in self.splits.items():
            for resource in domain.resources:
                masks.setdefault(resource, {})[domain.id] = split.masks.get(name or "", split.default)
        schemata = {
            resource: {str(n): f"{mask:x}" for n, mask in domains.items()} for resource, domains in masks.items()
        }
        if name in self.limits:
            schemata["MB"] = {str(number): str(self.limits[name]) for number in self.resctrl.default["MB"]}
        return schemata

    def _plan_registers(self) -> Planned:
        layout = self.layout
        for number, name in enumerate(self.names, start=1):
            cpus = layout.vms[name].cpus
            reason = f"{name} uses " + ("the best-effort ways" if name in self.limits else "dedicated ways")
            if self.uses_groups:
                yield self._make_msr_setting(name, self._make_mask_registers(name, 0), reason, class_of=min(cpus))
            else:
                yield self._make_msr_setting(
                    name, [*self._make_mask_registers(name, number), _make_association_register(cpus, number)], reason
                )
        others = layout.machine.cpus - union_cpus(layout.vms[name].cpus for name in self.names)
        registers = self._make_mask_registers(None, 0) + (
            [] if self.uses_groups else [_make_association_register(others, 0)]
        )
        yield self._make_msr_setting(None, registers, "the default class excludes the real-time ways")
        l3 = [(domain, split) for domain, split in self.by_msr.items() if domain.cache.level == 3]
        if l3 and self.cpu_model and self.cpu_model.has_gpu and layout.spec.host.tuning.confine_gpu:
            cpu, mask = select_access_cpu(layout, l3[0][0].cache.cpus), hex(l3[0][1].default)
            registers = [Register(hex(msr), cpu, mask) for msr in _GPU_MASKS]
            gpu = self._make_msr_setting(None, registers, "the integrated GPU uses only best-effort ways")
            yield replace(gpu, key=GPU_MASKS_KEY)

    def _make_mask_registers(self, name: str | None, number: int) -> list[Register]:
        return [
            Register(
                hex(MASK_REGISTERS[domain.cache.level] + number),
                select_access_cpu(self.layout, domain.cache.cpus),
                hex(split.masks.get(name or "", split.default)),
            )
            for domain, split in self.by_msr.items()
        ]

    def _make_msr_setting(
        self, name: str | None, registers: list[Register], reason: str, class_of: int | None = None
    ) -> Setting:
        value = Registers(registers, class_of, "cache" in self.layout.spec.optional)
        key = f"cache:{name}" if name else "cache-ways:default"
        return make_setting(value, key, reason, "cache", vm=self._get_guarded_vm(name))

    def _get_guarded_vm(self, name: str | None) -> str | None:
        return name if name in self.owners else None


def _make_association_register(cpus: Cpus, number: int) -> Register:
    return Register(hex(PQR_ASSOC), format_cpus(cpus), hex(number << CLASS_SHIFT), hex(CLASS_BITS))
