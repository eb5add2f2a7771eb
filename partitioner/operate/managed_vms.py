"""The VMs that `down` and `status` act on. They are found even if the state directory is damaged or missing."""

from msgspec import Struct
from msgspec.structs import replace

from partitioner.enforce.journal import NOT_APPLIED, Journal, find_damaged_state, read_generation, read_journal
from partitioner.model.cpus import Cpus, parse_cpus, union_cpus
from partitioner.model.finding import Failure, Finding, Refused
from partitioner.model.plan import CHANNEL, Plan, Role
from partitioner.system.host import System
from partitioner.system.paths import RUN
from partitioner.system.state_files import StateDamaged
from partitioner.system.vms.hypervisor import connect_hypervisor, list_running_domains
lazy from partitioner.model.xml import MARK, get_attribute, parse_domain


class ManagedVm(Struct, frozen=True):
    role: Role
    cpus: Cpus
    agent: bool


class ManagedVms(Struct, frozen=True):
    vms: dict[str, ManagedVm]
    findings: tuple[Finding, ...]
    """Warnings about the state directory."""
    plan: Plan | None = None
    """None if `vms` was read from libvirt."""
    journal: Journal = Journal()


def find_managed_vms(system: System) -> ManagedVms:
    """Return the VMs of the applied plan or, if no plan can be read, rtpart's domains that have run in this boot."""
    failure: Failure = Refused(NOT_APPLIED)
    try:
        journal = read_journal(system)
        if journal.current:
            plan = read_generation(system, journal.current).plan
            vms = {name: ManagedVm(vm.role, vm.cpus, vm.agent) for name, vm in plan.vms.items()}
            return ManagedVms(vms, _make_warnings(*find_damaged_state(system, journal)), plan, journal)
    except StateDamaged as damage:
        failure = damage
    names = sorted({*list_running_domains(system), *system.list_directory(f"{RUN}/started")})
    # Only root may query libvirt.
    vms = {name: vm for name in names if system.is_root() and (vm := _read_domain(system, name))}
    if not vms and not isinstance(failure, StateDamaged):
        raise failure
    return ManagedVms(vms, _make_warnings(*failure.findings))


def _make_warnings(*findings: Finding) -> tuple[Finding, ...]:
    return tuple(replace(finding, severity="warning") for finding in findings)


def _read_domain(system: System, name: str) -> ManagedVm | None:
    """Return None for a domain that rtpart did not define."""
    xml = connect_hypervisor(system).get_definition(name)
    if xml is None or get_attribute(domain := parse_domain(xml), MARK, "name") != name:
        return None
    is_realtime = any(domain.find(path) is not None for path in ("cputune/vcpusched", "memoryBacking/locked"))
    return ManagedVm(
        "realtime" if is_realtime else "best-effort",
        union_cpus(parse_cpus(pin.get("cpuset", "")) for pin in domain.findall("cputune/vcpupin")),
        domain.find(f"devices/channel/target[@name='{CHANNEL}']") is not None,
    )
