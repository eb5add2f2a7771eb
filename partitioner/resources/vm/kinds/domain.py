"""libvirt's definition of a VM, and the VM itself."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, override

from msgspec.structs import replace

from partitioner.agent.client import read_agent_status
from partitioner.model.claims import list_claims
from partitioner.model.domain_devices import is_loopback, list_listen_addresses, list_mac_addresses, normalise_uuid
from partitioner.model.finding import Finding, has_errors, make_error, make_warning
from partitioner.model.plan import CHANNEL
from partitioner.model.setting import Setting
from partitioner.model.units import KIB, format_size
from partitioner.model.xml import (
    MARK,
    Element,
    add_qemu_arguments,
    format_domain,
    get_attribute,
    parse_domain,
    select_elements,
)
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.vm.kinds.definitions import (
    ReadAppliedDomain,
    check_live_attachments,
    compare_definition,
    compare_live,
    is_managed,
    merge_with_current,
    record_definition,
    record_removal,
)
from partitioner.resources.vm.kinds.platform import check_platform_drift, pin_platform
from partitioner.resources.vm.kinds.retention import merge_definition
from partitioner.resources.vm.kinds.snapshots import check_memory_snapshots, check_undefinable
from partitioner.resources.vm.settings import DomainSnapshot, GuestKernelTuning
from partitioner.system.host import System
from partitioner.system.iommu import read_iommu_address_bits
from partitioner.system.vms import vm_state
from partitioner.system.vms.hypervisor import connect_hypervisor, read_qemu_pid
lazy from partitioner.resources.networks.kinds.networks import check_port_pools
lazy from partitioner.resources.vm.kinds.tuning import check_tuning
lazy from partitioner.resources.vm.plan.guest_memory import limit_address_bits


class Domain(Kind[str, DomainSnapshot]):
    writes = True
    survives_reboot = True

    def __init__(self, read_applied: ReadAppliedDomain) -> None:
        self._read_applied = read_applied

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        name, libvirt, planned = _get_vm_name(setting), connect_hypervisor(scope.system), parse_domain(expected)
        label = f"definition {get_attribute(planned, MARK, 'digest')}"
        defined = libvirt.get_definition(name)
        if defined is None:
            return evaluate_findings(
                None, [make_error("drift", f"libvirt has no domain {name}", scope.fix_command)], label
            )
        live, merge = libvirt.get_live_xml(name), merge_with_current(scope.system, planned, defined, self._read_applied)
        expected_partition = _read_partition(format_domain(merge.domain))
        findings = [
            make_mismatch_error(
                "drift", f"{subject} {name} differs in its {part}", expected_partition[part], found, remedy
            )
            for subject, xml, remedy in (
                ("the definition of", defined, scope.fix_command),
                ("the running", live, f"rtpart down {name} && rtpart up"),
            )
            if xml
            for part, found in _read_partition(xml).items()
            # The VM may have started before the user added a device that needs shared memory.
            if found != expected_partition[part] and not (xml is live and found == _read_partition(expected)[part])
        ]
        if libvirt.has_autostart(name):
            message = f"{name} has autostart enabled in libvirt, so it would start before the partition is applied"
            findings.append(make_error("drift", message, scope.fix_command))
        found = parse_domain(defined)
        findings += _check_devices(scope, name, merge.domain, found)
        findings += check_platform_drift(scope, name, expected, found)
        if not has_errors(findings) and (differences := compare_definition(scope.system, planned, found)):
            findings.append(
                make_error(
                    "drift", "\n".join([f"the definition of {name} was edited", *differences]), scope.fix_command
                )
            )
        if live and (exposed := _list_exposed_addresses(planned, parse_domain(live))):
            remedy = f"write `display = true` under [vm.{name}], or see /etc/libvirt/qemu.conf; then restart {name}"
            findings.append(make_warning("display-exposed", f"the display of {name} listens on {exposed}", remedy))
        result = evaluate_findings("another definition" if has_errors(findings) else label, findings, label)
        # These can fail the audit, but do not affect the state: `drift` requests a write, which must not revert them.
        reports = [*merge.findings, *check_memory_snapshots(scope, name)]
        if live:
            reports += check_live_attachments(scope.system, found, parse_domain(live))
        return replace(result, findings=(*result.findings, *reports))

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        libvirt, name = connect_hypervisor(system), _get_vm_name(setting)
        uuid_owner = libvirt.find_domain_name(_read_partition(expected)["uuid"])
        for other in dict.fromkeys(filter(None, (name, uuid_owner))):
            if (xml := libvirt.get_definition(other)) and not _is_managed_xml(xml):
                message = f"libvirt has a domain {other} that rtpart did not create"
                alternative = "rename the VM" if other == name else 'add `identity = "box"`'
                undefine = shlex.join(["virsh", "undefine", "--keep-nvram", "--keep-tpm", other])
                remedy = f"{alternative}, or save that domain as a `template` and run `{undefine}`"
                yield make_error(
                    "domain-exists", message + ("" if other == name else f", with the UUID of {name}"), remedy
                )
        if (xml := libvirt.get_definition(name)) and _read_partition(xml)["uuid"] != _read_partition(expected)["uuid"]:
            yield from check_undefinable(system, name)
        planned = parse_domain(expected)
        yield from check_port_pools(system, name, planned)
        if select_elements(planned, "memoryBacking[hugepages]/source[@type='memfd']") and libvirt.has_apparmor():
            message = f"{name} needs its RAM in a memfd for `blob`, and AppArmor denies a memfd with huge pages"
            yield make_error(
                "hugepages-unavailable", message, "remove `blob` from the template, or `hugepages` from the spec"
            )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> DomainSnapshot:
        libvirt, name = connect_hypervisor(system), _get_vm_name(setting)
        return DomainSnapshot(libvirt.get_definition(name), libvirt.has_autostart(name))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        libvirt, name = connect_hypervisor(system), _get_vm_name(setting)
        current, planned = libvirt.get_definition(name), parse_domain(expected)
        if current and not _is_managed_xml(current):
            return
        domain = merge_with_current(
            system, pin_platform(system, name, expected, current), current, self._read_applied
        ).domain
        _limit_address_bits(system, domain)
        _define_domain(system, domain, current, autostart=False)
        record_definition(system, planned, is_new=True)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: DomainSnapshot) -> None:
        libvirt, name = connect_hypervisor(system), _get_vm_name(setting)
        current, planned = libvirt.get_definition(name), parse_domain(expected)
        if current and not _is_managed_xml(current):
            return
        if snapshot.xml:
            domain = parse_domain(snapshot.xml)
            if current:
                # The user may have taken a snapshot since, for example between a crash and its recovery.
                domain = merge_definition(system, domain, planned, parse_domain(current)).domain
            _define_domain(system, domain, current, snapshot.autostart)
        elif current:
            record_removal(system, planned, current)
            libvirt.undefine_domain(name)


class Guest(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, name = scope.system, _get_vm_name(setting)
        vm, pid = scope.plan.vms[name], read_qemu_pid(system, name)
        state = connect_hypervisor(system).get_state(name) if pid else "off"
        if state != "running":
            if not pid and vm_state.has_failed(system, name):
                remedy = f"rtpart up {name}, which prints the cause if it fails again"
                return evaluate_findings(state, [make_error("vm-not-running", f"{name} failed to start", remedy)])
            if not pid and not vm_state.is_marked(system, name):
                return CheckResult("ok", "not started", expected="running once started")
            remedy = f"see /var/log/libvirt/qemu/{name}.log, then: rtpart down {name} && rtpart up"
            return evaluate_findings(
                state, [make_error("vm-not-running", f"{name} was started and is now {state}", remedy)]
            )
        findings = []
        in_use = re.search(r"^HugetlbPages:\s*(\d+)", system.read_text(f"/proc/{pid}/status") or "", re.MULTILINE)
        if vm.hugepage_bytes and (size := int(in_use[1]) * KIB if in_use else 0) < vm.memory_bytes:
            sizes = format_size(vm.memory_bytes), format_size(size)
            findings.append(
                make_mismatch_error(
                    "hugepages-short", f"{name}'s RAM in huge pages", *sizes, "rtpart down && rtpart up"
                )
            )
        findings += _check_running_domain(scope, name)
        if vm.agent:
            findings += _check_agent(scope, name)
        return evaluate_findings(state, findings)


class GuestTuning(Kind[GuestKernelTuning]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: GuestKernelTuning) -> CheckResult:
        name = _get_vm_name(setting)
        if not read_qemu_pid(scope.system, name):
            return CheckResult("ok", "not started")
        status = read_agent_status(scope.system, name)
        if status is None or status.silent or status.hello is None:
            return CheckResult("unknown", None)  # The `guest` setting reports the missing data.
        return check_tuning(scope, name, expected, status.hello)


def _define_domain(system: System, domain: Element, current: str | None, autostart: bool) -> None:
    libvirt, name, xml = connect_hypervisor(system), domain.findtext("name") or "", format_domain(domain)
    # libvirt cannot change the UUID of a defined domain.
    if current and _read_partition(current)["uuid"] != _read_partition(xml)["uuid"]:
        libvirt.undefine_domain(name)
    libvirt.define_domain(xml)
    libvirt.set_autostart(name, autostart)


def _limit_address_bits(system: System, domain: Element) -> None:
    """A plan that was made while the IOMMU was off has no limit. libvirt ignores `limit` before 9.3."""
    limit_address_bits(domain, read_iommu_address_bits(system))
    if (limit := get_attribute(domain, "cpu/maxphysaddr", "limit")) and not connect_hypervisor(system).is_at_least(
        9, 3
    ):
        add_qemu_arguments(domain, "-global", f"x86_64-cpu.host-phys-bits-limit={limit}")


def _check_running_domain(scope: Scope, name: str) -> Iterator[Finding]:
    """Only a restart corrects these, so they are not part of the `domain` setting, whose write they would fail."""
    libvirt, remedy = connect_hypervisor(scope.system), f"rtpart down {name} && rtpart up"
    planned, live = parse_domain(get_domain_xml(scope.plan)[name]), libvirt.get_live_xml(name)
    if live and (differences := compare_live(scope.system, planned, parse_domain(live))):
        yield make_error("drift", "\n".join([f"{name} was started from an edited definition", *differences]), remedy)
    if scope.plan.vms[name].role == "realtime" and libvirt.is_resumed_from_snapshot(name):
        yield make_error("rt-memory-snapshot", f"{name} was resumed from a snapshot, with stale inputs", remedy)


def _check_devices(scope: Scope, name: str, planned: Element, defined: Element) -> Iterator[Finding]:
    """`planned` already has the user's changes to storage."""

    def list_devices(domain: Element) -> list[str]:
        claims = list_claims(domain, "storage", "pci", "usb", "mdev", "port", "shmem")
        return [
            *list_mac_addresses(domain),
            *(claim.id for claim in claims if claim.element.getparent() is domain.find("devices")),
        ]

    if missing := [device for device in list_devices(planned) if device not in list_devices(defined)]:
        yield make_error("drift", f"the definition of {name} lacks {', '.join(missing)}", scope.fix_command)
    if exposed := _list_exposed_addresses(planned, defined):
        yield make_error(
            "display-exposed", f"the display of {name} is defined to listen on {exposed}", scope.fix_command
        )


def _list_exposed_addresses(planned: Element, found: Element) -> str:
    return ", ".join(
        address
        for address in list_listen_addresses(found)
        if address not in list_listen_addresses(planned) and not is_loopback(address)
    )


def _check_agent(scope: Scope, name: str) -> Iterator[Finding]:
    realtime = scope.plan.vms[name].role == "realtime"
    status = read_agent_status(scope.system, name)
    if status is None or not status.connected or status.silent:
        remedy = "rtpart up" if status is None else "start rtpart-agent in the guest, or set `agent = false`"
        yield (make_error if realtime else make_warning)(
            "no-data", f"no data is received from the agent in {name}", remedy
        )
    elif realtime:
        if status.preempt_rt is False:
            message = f"the kernel {status.kernel} in {name} is not PREEMPT_RT"
            yield make_error("kernel-not-rt", message, "boot a PREEMPT_RT kernel in the guest")
        if status.problem:
            yield make_error("loop-not-realtime", f"{name}: {status.problem}", "run the agent as root in the guest")


def _get_vm_name(setting: Setting) -> str:
    assert setting.vm
    return setting.vm


def _is_managed_xml(xml: str) -> bool:
    return is_managed(parse_domain(xml))


def _read_partition(xml: str) -> dict[str, Any]:
    """Return the partition's properties in the domain `xml`, in a form that libvirt's defaults do not affect."""
    domain = parse_domain(xml)

    def list_values(path: str, *names: str) -> list[str]:
        return sorted(":".join(element.get(name, "") for name in names) for element in domain.findall(path))

    return {
        "digest": "".join(list_values(MARK, "digest")),
        "uuid": normalise_uuid(domain.findtext("uuid")),
        "vCPU count": domain.findtext("vcpu"),
        "topology": list_values("cpu/topology", "sockets", "cores", "threads"),
        "vCPU pinning": list_values("cputune/vcpupin", "vcpu", "cpuset"),
        "vCPU policy": list_values("cputune/vcpusched", "vcpus", "scheduler", "priority"),
        "emulator pinning": list_values("cputune/emulatorpin", "cpuset"),
        "I/O thread pinning": list_values("cputune/iothreadpin", "iothread", "cpuset"),
        "memory": domain.findtext("memory"),
        "memory backing": sorted(str(element.tag) for element in domain.findall("memoryBacking/*")),
        "page size": list_values("memoryBacking/hugepages/page", "size"),
        "NUMA binding": list_values("numatune/memory", "mode", "nodeset"),
        "watchdog": list_values("devices/watchdog[@model='i6300esb']", "action"),
        "balloon": list_values("devices/memballoon", "model"),
        "channel": list_values(f"devices/channel/target[@name='{CHANNEL}']", "name"),
    }
