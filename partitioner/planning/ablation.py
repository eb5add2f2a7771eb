"""A partition with some features disabled, for comparison in an experiment. Placement does not change."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from partitioner.model.plan import Vcpu, VmPlan
from partitioner.model.setting import Setting
from partitioner.resources.common.layout import Layout
from partitioner.resources.common.settings import CPU_MASK
from partitioner.resources.cpu.settings import TaskExclusion, VmThreads
from partitioner.resources.memory.settings import BestEffortPages
from partitioner.spec.types import STARTUP

FEATURES = ("isolation", "exclusive_cores", "scheduling", "memory", "irq", "cache", "frequency", "idle")
_ISOLATING_PARAMETERS = (
    "isolcpus",
    "nohz_full",
    "irqaffinity",
    "skew_tick",
    "tsc",
    "kvm.kvmclock_periodic_sync",
    "kvm_intel.ple_gap",
    "kvm_amd.pause_filter_count",
)
"""Only planned arguments are matched: `host.kernel_args` is added after the features are disabled."""
_FEATURES_BY_KIND: Mapping[str, str | None] = frozendict(
    {
        BestEffortPages.KIND: "memory",
        TaskExclusion.KIND: "exclusive_cores",
        CPU_MASK.name: "exclusive_cores",
        VmThreads.KIND: None,
    }
)
"""The kinds whose feature does not follow from their resource."""


def relax_layout(layout: Layout) -> Layout:
    """Return the layout for the domains and their threads without the disabled features. Loop vCPUs stay pinned."""
    disabled_features, all_cpus = layout.spec.without, layout.machine.cpus

    def relax_vm(vm: VmPlan) -> VmPlan:
        if "exclusive_cores" in disabled_features:
            vm = replace(
                vm, vcpus=tuple(vcpu if vcpu.cpus <= vm.realtime_cpus else Vcpu(all_cpus) for vcpu in vm.vcpus)
            )
        if "scheduling" in disabled_features:
            vm = replace(vm, vcpus=tuple(Vcpu(vcpu.cpus) for vcpu in vm.vcpus))
        if "memory" in disabled_features:
            vm = replace(vm, hugepage_bytes=None, nodes=frozenset())
        return replace(vm, l3_mask=None) if "cache" in disabled_features else vm

    host_cpus = all_cpus if "exclusive_cores" in disabled_features else layout.host_cpus
    return replace(layout, host_cpus=host_cpus, vms={name: relax_vm(vm) for name, vm in layout.vms.items()})


def disable_settings(settings: Iterable[Setting], disabled_features: frozenset[str]) -> Iterator[Setting]:
    """Mark the settings of `disabled_features` as not enforced, so that every audit and run still reports them."""
    for setting in settings:
        if (feature := _get_feature(setting)) not in disabled_features:
            yield setting
        elif feature != STARTUP:
            yield replace(setting, enforced=False, why=f"an experiment disabled `{feature}`")


def _get_feature(setting: Setting) -> str | None:
    if setting.phase == "boot":
        return "isolation" if setting.key.removeprefix("cmdline:") in _ISOLATING_PARAMETERS else None
    return _FEATURES_BY_KIND.get(setting.kind, "scheduling" if setting.resource == "cpu" else setting.resource)
