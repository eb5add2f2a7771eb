"""The planner's entry point."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from partitioner.machine.facts import Machine
from partitioner.model.finding import Finding, Refused, has_errors
from partitioner.model.plan import HostPlan, Plan
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan
from partitioner.planning.ablation import disable_settings, relax_layout
from partitioner.planning.cmdline import complete_cmdline, list_kernel_args
from partitioner.resources.cache.plan.classes import add_l3_masks
from partitioner.resources.common.layout import Device, GuestFile, Layout, PassedDevice, Planned
from partitioner.resources.cpu.plan.checks import check_requests, collect_explicit_claims
from partitioner.resources.cpu.plan.irqs import plan_irqs
from partitioner.resources.cpu.plan.neighbours import plan_neighbours
from partitioner.resources.cpu.plan.placement import place_vms
from partitioner.resources.cpu.plan.pool import HOST, Topology
from partitioner.resources.cpu.plan.scheduler import plan_scheduler, plan_threads
from partitioner.resources.kernel.plan.boot import plan_boot
from partitioner.resources.kernel.plan.kvm import plan_kvm
from partitioner.resources.kernel.plan.sysctls import plan_sysctls
from partitioner.resources.memory.plan import check_memory, plan_memory
from partitioner.resources.networks.plan import plan_links
from partitioner.resources.passthrough.plan.pci import plan_passthrough
from partitioner.resources.passthrough.plan.peripherals import plan_peripherals
from partitioner.resources.power.plan.uncore_idle import plan_tuning
from partitioner.resources.ptp.plan.guest import add_guest_time, plan_guest_time
from partitioner.resources.ptp.plan.host import plan_timescale, plan_timesync
from partitioner.resources.services.plan.monitor import plan_monitor
from partitioner.resources.services.plan.protection import plan_protection
from partitioner.resources.services.plan.startup import make_boot_entry_setting, plan_startup
from partitioner.resources.tsn.plan.host import plan_network
from partitioner.resources.tsn.plan.ports import add_port_locality, resolve_ports
from partitioner.resources.vm.plan.domain import plan_domains
from partitioner.resources.vm.plan.vcpus import plan_guest_tuning, plan_vm
from partitioner.spec.types import Spec

# Settings are applied in this order, and restored in reverse.
_RESOURCES: Sequence[Callable[[Layout], Planned]] = (
    plan_startup,  # first, so that a boot after a power cut finds a unit that rolls back the rest
    plan_neighbours,
    plan_boot,
    plan_kvm,
    plan_memory,
    plan_scheduler,
    plan_sysctls,
    plan_tuning,
    plan_irqs,
    plan_timescale,
    plan_network,
    plan_timesync,
    plan_links,
    plan_peripherals,
)
# These follow the domains, which contain the devices of all resources.
_AFTER_DOMAINS: Sequence[Callable[[Layout], Planned]] = (
    plan_threads,
    plan_guest_tuning,
    plan_guest_time,
    plan_protection,
    plan_monitor,
)
_SEVERITIES = ("error", "warning", "note")


def make_plan(spec: Spec, machine: Machine, previous: Plan | None = None) -> Plan:
    """Plan `spec` for `machine`, keeping the placement of `previous` where possible. It does no I/O.

    Raises Refused with all findings if any is an error.
    """
    findings = list(check_memory(spec, machine))
    ports = resolve_ports(spec, machine, findings)
    try:
        layout = _compute_layout(add_port_locality(spec, machine), machine, ports, previous)
    except Refused as refusal:
        raise Refused(*_sort_by_severity([*refusal.findings, *findings])) from None
    relaxed_layout = relax_layout(layout)
    host_items = [item for plan_resource in _RESOURCES for item in plan_resource(layout)]
    guest_items = [item for plan_resource in _AFTER_DOMAINS for item in plan_resource(relaxed_layout)]
    host_items += plan_passthrough(
        layout, [item for item in (*host_items, *guest_items) if isinstance(item, PassedDevice)]
    )
    files = [item for item in (*host_items, *guest_items) if isinstance(item, GuestFile)]
    devices = [item for item in (*host_items, *guest_items) if isinstance(item, Device)]
    planned = [*host_items, *plan_domains(relaxed_layout, devices, files), *guest_items]
    settings = list(disable_settings((item for item in planned if isinstance(item, Setting)), spec.without))
    settings, cmdline_findings = complete_cmdline(layout, settings)
    findings += [item for item in planned if isinstance(item, Finding)]
    findings += cmdline_findings
    if has_errors(findings):
        raise Refused(*_sort_by_severity(findings))
    kernel_args = list_kernel_args(settings)
    return Plan(
        name=spec.name,
        findings=_sort_by_severity(findings),
        host=HostPlan(layout.host_cpus),
        kernel_args=kernel_args,
        failed_audit=spec.host.failed_audit,
        vms=relax_layout(replace(layout, vms=add_l3_masks(layout))).vms,
        nics=layout.ports,
        settings=(*settings, make_boot_entry_setting(kernel_args)),
    )


def _compute_layout(spec: Spec, machine: Machine, ports: dict[str, PortPlan], previous: Plan | None) -> Layout:
    topology = Topology(machine)
    errors: list[Finding] = []
    explicit_claims = collect_explicit_claims(spec, topology, errors)
    errors += check_requests(spec, topology, explicit_claims)
    if errors:
        raise Refused(*errors)
    claims = place_vms(spec, topology, explicit_claims, previous)
    host_cpus, previous_vms = claims[HOST].cpus, previous.vms if previous else {}
    vms = {
        name: plan_vm(name, vm, claims[name], machine, host_cpus, previous_vms.get(name))
        for name, vm in spec.vms.items()
    }
    vms = {name: add_guest_time(name, vm, spec, ports) for name, vm in vms.items()}
    return Layout(spec, machine, host_cpus, vms, ports=ports)


def _sort_by_severity(findings: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity)))
