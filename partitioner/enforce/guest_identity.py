"""Protecting the user's guests: their disks, and the hardware identity that their licences depend on."""

from collections.abc import Collection, Iterator

from lxml import etree
from msgspec.structs import replace

from partitioner.enforce.applied_domains import read_applied_domain
from partitioner.enforce.check import check_setting
from partitioner.enforce.journal import read_journal
from partitioner.machine.probe import read_identity
from partitioner.model.claims import list_claims
from partitioner.model.domain_devices import read_domain_identity
from partitioner.model.finding import Finding, make_error, make_warning, suggest_name
from partitioner.model.plan import Plan
from partitioner.model.xml import Element, parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.kind import Scope
from partitioner.resources.common.settings import DOMAIN
from partitioner.resources.storage.settings import VmStorage
from partitioner.resources.vm.kinds.definitions import merge_with_current, record_definition
from partitioner.resources.vm.kinds.platform import (
    CHANGED,
    Record,
    compute_file_checksum,
    get_machine_type,
    is_offered,
    list_recorded_vms,
    read_live_loader,
    read_record,
    resolve_machine_type,
    write_record,
)
from partitioner.resources.vm.kinds.snapshots import check_undefinable
from partitioner.resources.vm.settings import GUEST_PLATFORM
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor


def check_guest_preconditions(scope: Scope, accepted: Collection[str]) -> Iterator[Finding]:
    """Yield the guests' precondition errors. `accepted` names the VMs whose identity and platform may change."""
    plan = scope.plan
    for name in accepted:
        if name not in plan.vms:
            yield make_error("vm-unknown", f"the spec has no VM {name}", suggest_name(name, plan.vms))
    for name in plan.vms:
        yield from (
            error for error in check_start_preconditions(scope, name) if error.code != CHANGED or name not in accepted
        )
    yield from check_identity_changes(scope.system, plan, scope.fix_command, accepted)
    yield from check_removed_domains(scope.system, plan.vms)


def check_removed_domains(system: System, remaining: Collection[str] = ()) -> Iterator[Finding]:
    """Report each applied domain that is not in `remaining` and that libvirt would refuse to undefine."""
    for entry in read_journal(system).originals:
        setting = entry.setting
        if setting.kind == DOMAIN.name and setting.vm and setting.vm not in remaining and not entry.snapshot.get("xml"):
            yield from check_undefinable(system, setting.vm)


def check_start_preconditions(scope: Scope, name: str) -> Iterator[Finding]:
    for setting in scope.plan.settings:
        if setting.vm == name and setting.kind in (VmStorage.KIND, GUEST_PLATFORM.name):
            yield from (finding for finding in check_setting(scope, setting).findings if finding.severity == "error")


def check_identity_changes(system: System, plan: Plan, fix: str, accepted: Collection[str] = ()) -> Iterator[Finding]:
    for name, domain in _parse_user_domains(plan).items():
        if name not in accepted and (changes := list(_describe_changes(system, name, domain))):
            message = "\n".join([f"{name} would detect different hardware, which can invalidate a licence", *changes])
            remedy = f"revert these changes, or accept them with: {fix} --accept-guest-change {name}"
            yield make_error("guest-identity-change", message, remedy)


def _describe_changes(system: System, name: str, domain: Element) -> Iterator[str]:
    if record := read_record(system, name):
        before, after = dict(record.identity), read_domain_identity(domain)
        if record.machine_type:
            before["machine type"] = record.machine_type
            after["machine type"] = resolve_machine_type(system, get_machine_type(domain), record.machine_type) or "pc"
        yield from (
            f"{aspect}: {old_value} becomes {after[aspect]}"
            for aspect, old_value in before.items()
            if old_value != after[aspect]
        )
    new = [disk for disk in _list_exclusive_disks(domain) if not record or disk not in record.disks]
    for other in list_recorded_vms(system) if new else ():
        other_record = read_record(system, other)
        for disk in (disk for disk in new if other_record and disk in other_record.disks):
            yield f"{disk} was {other}'s, and the UUID, machine type, firmware variables and TPM stay with that name"


def _list_exclusive_disks(domain: Element) -> tuple[str, ...]:
    """Symbolic links are not resolved, because the kernel's names for block devices can change at each boot."""
    disks = (claim for claim in list_claims(domain, "storage") if claim.media[0].role == "disk")
    return tuple(sorted(claim.id for claim in disks if claim.media[0].writable and not claim.media[0].shareable))


def accept_changes(system: System, plan: Plan, accepted: Collection[str]) -> None:
    """Record the new identity of the VMs in `accepted`. A machine type or firmware that is still valid stays pinned."""
    for name, domain in _parse_user_domains(plan).items():
        if name in accepted:
            new, machine_identity = read_domain_identity(domain), read_identity(system)
            record = read_record(system, name) or Record(machine_identity=machine_identity, identity=new)
            record, machine = (
                replace(record, machine_identity=machine_identity, disks=_list_exclusive_disks(domain)),
                record.machine_type,
            )
            if resolve_machine_type(system, get_machine_type(domain), machine) != machine or not is_offered(
                system, machine
            ):
                record = replace(record, machine_type=None)
            sha256 = compute_file_checksum(system, record.loader)
            if sha256 is None or not record.firmware or new["firmware"] != record.identity["firmware"]:
                record, sha256 = replace(record, firmware=(), loader=None), None
            write_record(system, name, replace(record, identity=new, loader_sha256=sha256))


def record_guests(system: System, plan: Plan) -> Iterator[Finding]:
    """Record libvirt's definition of each guest after `plan` is applied, and warn about unplanned storage."""
    for name, planned in ((name, parse_domain(xml)) for name, xml in get_domain_xml(plan).items()):
        try:
            changes = merge_with_current(
                system, planned, connect_hypervisor(system).get_definition(name), read_applied_domain
            ).findings
            yield from (
                replace(finding, severity="warning") if finding.severity == "error" else finding for finding in changes
            )
            record_definition(system, planned)
        except OSError as failure:
            yield make_warning(
                "write-failed",
                f"cannot record the definition of {name}: {failure}",
                "free disk space, then: rtpart reconcile",
            )
    for name, domain in _parse_user_domains(plan).items():
        try:
            if xml := connect_hypervisor(system).get_definition(name):
                write_record(system, name, _make_record(system, domain, parse_domain(xml), read_record(system, name)))
        except OSError as exception:
            message = f"cannot record the identity of {name}, so a change to it would not be detected: {exception}"
            yield make_warning("write-failed", message, "free disk space, then: rtpart up")


def _make_record(system: System, planned: Element, defined: Element, earlier: Record | None) -> Record:
    loader = defined.findtext("os/loader") or None
    if loader is None and defined.find("os[@firmware]") is not None:
        loader = (earlier and earlier.loader) or read_live_loader(system, defined.findtext("name") or "")
    firmware_elements = (
        element
        for tag in ("loader", "nvram")
        for element in defined.findall(f"os/{tag}")
        if element.text or len(element)
    )
    return Record(
        machine_identity=earlier.machine_identity if earlier else read_identity(system),
        identity=read_domain_identity(planned),
        machine_type=get_machine_type(defined),
        firmware=tuple(etree.tostring(element, encoding="unicode") for element in firmware_elements),
        loader=loader,
        loader_sha256=earlier.loader_sha256
        if earlier and earlier.loader == loader
        else compute_file_checksum(system, loader),
        disks=_list_exclusive_disks(planned),
    )


def _parse_user_domains(plan: Plan) -> dict[str, Element]:
    """Return the domains other than the built-in guest, which has no state that depends on its hardware."""
    return {name: parse_domain(xml) for name, xml in get_domain_xml(plan).items() if not plan.vms[name].builtin}
