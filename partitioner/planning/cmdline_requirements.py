"""What a plan requires of the kernel, in the feature names that the rules of `parameters` use."""

from collections.abc import Iterator, Mapping, Sequence

from partitioner.model.cpus import parse_cpus, union_cpus
from partitioner.model.plan import VmPlan
from partitioner.model.setting import Setting
from partitioner.model.units import GIB
from partitioner.resources.cache.settings import RESCTRL_MOUNT, Group
from partitioner.resources.common.settings import Registers
from partitioner.resources.common.values import (
    find_scalar_settings,
    find_settings,
    make_scalar_setting,
)
from partitioner.resources.kernel.plan.cmdline_rules import Requirements
from partitioner.resources.kernel.settings import KERNEL_CMDLINE, ONLINE_CPUS
from partitioner.resources.memory.plan import HOST_RESERVE
from partitioner.resources.memory.settings import HUGEPAGE_POOL
from partitioner.resources.networks.settings import NETWORK
from partitioner.resources.passthrough.settings import USB_DEVICE, PciFunction
from partitioner.resources.power.settings import GpuLimit, Policy, UncoreLimits
from partitioner.resources.ptp.settings import PPS
from partitioner.resources.tsn.settings import AspmPolicy, PortIrqScheduling, QdiscTree, VhostScheduling
lazy from partitioner.resources.common.layout import Layout

_FEATURES_BY_KIND = frozendict(
    {
        Policy.KIND: ("cpufreq",),
        GpuLimit.KIND: ("gpu",),
        HUGEPAGE_POOL.name: ("hugepages",),
        Registers.KIND: ("msr-write", "module:msr"),
        NETWORK.name: ("module:bridge", "module:tun"),
        AspmPolicy.KIND: ("aspm",),
        PortIrqScheduling.KIND: ("msi",),
        PciFunction.KIND: ("iommu", "msi", "module:vfio", "module:vfio_pci", "module:vfio_iommu_type1"),
        PPS.name: ("module:pps_gen_tio",),
        RESCTRL_MOUNT.name: ("resctrl",),
        UncoreLimits.KIND: ("module:intel_uncore_frequency", "module:intel_uncore_frequency_common"),
        USB_DEVICE.name: ("usb",),
        VhostScheduling.KIND: ("module:vhost", "module:vhost_net", "module:macvlan", "module:macvtap"),
    }
)
_FEATURES_BY_KEY = frozendict(
    {
        "cmdline:nohz_full": "nohz_full",
        "/pm_qos_resume_latency_us": "cpuidle",
        "/sys/kernel/debug/": "debugfs",
        "/machinecheck/": "mce",
    }
)
_QDISCS = ("taprio", "mqprio", "etf", "cbs")


def make_cmdline_setting(layout: Layout, settings: Sequence[Setting]) -> Setting:
    """Store the features that depend on the machine, so that an audit needs no probe to evaluate the rules."""
    features = set(_get_plan_features(settings, layout.vms))
    reason = "no kernel argument defeats the plan or disables a driver that it uses"
    machine_features = sorted(set(_get_machine_features(layout, features)))
    return make_scalar_setting(KERNEL_CMDLINE, "kernel:cmdline", machine_features, reason, "kernel", phase="boot")


def get_requirements(settings: Sequence[Setting], vms: Mapping[str, VmPlan]) -> Requirements:
    """A stored plan without a `KERNEL_CMDLINE` setting has only the features that its other settings imply."""
    features = set(_get_plan_features(settings, vms))
    features.update(feature for _, stored in find_scalar_settings(settings, KERNEL_CMDLINE) for feature in stored)
    online_cpus = union_cpus(parse_cpus(cpu_list) for _, cpu_list in find_scalar_settings(settings, ONLINE_CPUS))
    if len(online_cpus) > 1:
        features.add("smp")
    isolated_cpus = union_cpus(vm.cpus for vm in vms.values() if vm.role == "realtime")
    memory_bytes = HOST_RESERVE + sum(vm.memory_bytes for vm in vms.values())
    return Requirements(frozenset(features), online_cpus, isolated_cpus, memory_bytes)


def _get_plan_features(settings: Sequence[Setting], vms: Mapping[str, VmPlan]) -> Iterator[str]:
    yield "module:kvm"
    for vm in vms.values():
        if vm.role == "realtime":
            yield "realtime"
            if vm.cpus - union_cpus(vcpu.cpus for vcpu in vm.vcpus):
                yield from ("realtime-smt", "smt")
        if vm.hugepage_bytes == GIB:
            yield "hugepages:1GiB"
        if any(vm.nodes):
            yield "numa"
        if "rtpart.pmu=1" in vm.kernel_args:
            yield "pmu"
    enforced = [setting for setting in settings if setting.enforced]
    for setting in enforced:
        yield from _FEATURES_BY_KIND.get(setting.kind, ())
        yield from (feature for fragment, feature in _FEATURES_BY_KEY.items() if fragment in setting.key)
    for _, group in find_settings(enforced, Group):
        # With code and data prioritisation, the resources are named L3CODE and L3DATA.
        yield from (f"resctrl:{resource[:2]}" for resource in group.schemata)
    for _, qdiscs in find_settings(enforced, QdiscTree):
        yield from (f"module:sch_{qdisc.kind}" for qdisc in qdiscs.tree if qdisc.kind in _QDISCS)


def _get_machine_features(layout: Layout, plan_features: set[str]) -> Iterator[str]:
    machine = layout.machine
    vendor = {"GenuineIntel": "intel", "AuthenticAMD": "amd"}.get(machine.processor.vendor or "")
    if vendor:
        yield f"module:kvm_{vendor}"
    if "iommu" in plan_features:
        yield f"{vendor or 'intel'}_iommu"
    if "cpuidle" in plan_features and vendor == "intel":
        yield "intel_idle"
    if any(len(core.cpus) > 1 for core in machine.cores):
        yield "smt"
    if len(machine.nodes) > 1 and "hugepages" in plan_features:
        yield "numa"
    for scaling in machine.frequencies.scaling if "cpufreq" in plan_features else ():
        driver = scaling.driver.replace("-", "_")
        yield from (driver, f"module:{driver}")
        if scaling.epp and vendor == "intel":
            yield "hwp"
    for port in layout.ports.values():
        if port.driver and not port.vm:
            yield f"module:{port.driver.replace('-', '_')}"
        if port.pci_id and not port.vm:
            yield f"device:{port.pci_id}"
