"""The virtual hardware that a guest was installed on. Its record is kept after `undo`, like the guest's disk."""

import hashlib
from collections.abc import Iterator
from typing import Literal, override

import msgspec
from lxml import etree
from msgspec import Struct, field

from partitioner.machine.probe import read_identity
from partitioner.model.codec import decode_json, encode_json
from partitioner.model.domain_devices import read_domain_identity
from partitioner.model.finding import CannotRun, Finding, make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.model.xml import Element, ensure_element, get_attribute, parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.system.host import System
from partitioner.system.paths import STATE
from partitioner.system.vms.hypervisor import connect_hypervisor

CHANGED: FindingCode = "guest-platform-changed"
_DIRECTORY = f"{STATE}/guests"
# libvirt replaces each of these with the newest version that QEMU has at the time.
_FAMILIES = frozendict({"q35": "-q35-", "pc": "-i440fx-", None: "-i440fx-"})
# libvirt fills these in if they are absent, and otherwise keeps them as written.
_PINNED_PATHS = frozendict(
    {
        "CPU mode": "cpu/@mode",
        "CPU model": "cpu[not(@mode) or @mode='custom']/model",
        "TPM": "devices/tpm/backend/@type",
        "firmware": "os/loader",
        "firmware's variables": "os/nvram",
    }
)


class Record(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    machine_identity: str | None = field(name="box")
    identity: dict[str, str]
    machine_type: str | None = None
    firmware: tuple[str, ...] = ()
    """The <loader> and <nvram> that libvirt chose."""
    loader: str | None = None
    loader_sha256: str | None = None
    disks: tuple[str, ...] = ()
    """The disks that only this VM writes to. They identify the guest after a rename."""


class GuestPlatform(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, name = scope.system, setting.vm
        assert name
        accept = f"{scope.fix_command} --accept-guest-change {name}"
        findings = list(_check_host_support(system, name, parse_domain(get_domain_xml(scope.plan)[name])))
        record = read_record(system, name)
        if record is None:
            return evaluate_findings("not defined yet", findings)
        findings += (
            make_error(
                CHANGED, f"{name} was installed with {missing}", f"reinstall that, or accept the change with: {accept}"
            )
            for missing in _describe_missing(system, record.machine_type, record.loader)
        )
        if record.loader_sha256 and compute_file_checksum(system, record.loader) not in (None, record.loader_sha256):
            message = f"{name}'s firmware {record.loader} has changed: it may not boot, or ask for its BitLocker key"
            remedy = f"restart {name} with access to its console, then: {accept}"
            findings.append(make_warning(CHANGED, message, remedy))
        if (
            record.loader
            and not record.firmware
            and (loader := read_live_loader(system, name)) not in (None, record.loader)
        ):
            message = f"{name} was installed with the firmware {record.loader}, and runs with {loader}"
            findings.append(make_warning(CHANGED, f"{message}: it may ask for its BitLocker key", accept))
        if record.machine_identity != read_identity(system):
            message = f"{name} has the UUID and MAC addresses of the machine that this system was copied from"
            findings.append(make_warning("guest-identity-cloned", message, accept))
        return evaluate_findings(", ".join(filter(None, (record.machine_type, record.loader))), findings)


def read_record(system: System, name: str) -> Record | None:
    data = system.read_bytes(_get_record_path(name))
    try:
        return None if data is None else decode_json(data, Record)
    except msgspec.DecodeError as exception:
        remedy = "use the version of rtpart that wrote it; if it is damaged, remove it"
        raise CannotRun(make_error("state-unreadable", f"{_get_record_path(name)}: {exception}", remedy)) from None


def list_recorded_vms(system: System) -> list[str]:
    return [name.removesuffix(".json") for name in system.list_directory(_DIRECTORY) if name.endswith(".json")]


def write_record(system: System, name: str, record: Record) -> None:
    if system.read_bytes(_get_record_path(name)) != encode_json(record):
        system.save_file(_get_record_path(name), encode_json(record))


def compute_file_checksum(system: System, path: str | None) -> str | None:
    data = system.read_bytes(path) if path else None
    return None if data is None else hashlib.sha256(data).hexdigest()


def get_machine_type(domain: Element) -> str | None:
    return get_attribute(domain, "os/type", "machine")


def resolve_machine_type(system: System, requested: str | None, earlier: str | None) -> str | None:
    """Return `earlier` if `requested` is an alias of its family, and otherwise `requested`."""
    family = _get_family(system, requested)
    return earlier if earlier and family and family in earlier else requested


def _get_family(system: System, machine: str | None) -> str | None:
    """Return the part that all versions of the alias `machine` have in their name. None if it is not an alias."""
    if machine is None or machine in _FAMILIES:
        return _FAMILIES[machine]
    canonical = connect_hypervisor(system).get_canonical_machine(machine)
    return canonical and next((family for family in _FAMILIES.values() if family in canonical), canonical)


def read_live_loader(system: System, name: str) -> str | None:
    """Before 9.2, libvirt selects the firmware at each start, and only the running domain shows it."""
    xml = connect_hypervisor(system).get_live_xml(name)
    return parse_domain(xml).findtext("os/loader") or None if xml else None


def is_offered(system: System, machine: str | None) -> bool:
    offered = connect_hypervisor(system).list_machine_types()
    return not machine or not offered or machine in offered


def pin_platform(system: System, name: str, xml: str, current: str | None) -> Element:
    """Return `xml` with the machine type and firmware that libvirt selected earlier, so that upgrades keep them."""
    domain, record = parse_domain(xml), read_record(system, name)
    earlier = record.machine_type if record else None
    if earlier is None and current and is_offered(system, defined := get_machine_type(parse_domain(current))):
        earlier = defined
    if machine := resolve_machine_type(system, get_machine_type(domain), earlier):
        ensure_element(domain, "os/type").set("machine", machine)
    if record and record.identity["firmware"] == read_domain_identity(domain)["firmware"]:
        for element in map(etree.fromstring, record.firmware):
            if domain.find(f"os/{element.tag!s}") is None:
                ensure_element(domain, "os").append(element)
    return domain


def check_platform_drift(scope: Scope, name: str, xml: str, defined: Element) -> Iterator[Finding]:
    """Report the platform differences in `defined` that redefining the domain from `xml` would fix."""
    planned = pin_platform(scope.system, name, xml, None)
    expected, found = get_machine_type(planned), get_machine_type(defined)
    is_alias = _get_family(scope.system, expected) is not None
    if not is_alias and found != expected:
        yield make_error(
            CHANGED, f"{name} is defined as a {found} machine, and should be a {expected}", scope.fix_command
        )
    for part, path in _PINNED_PATHS.items():
        expected_value, found_value = (str(domain.xpath(f"normalize-space({path})")) for domain in (planned, defined))
        if expected_value and found_value != expected_value:
            yield make_mismatch_error(
                CHANGED,
                f"the definition of {name} differs in its {part}",
                expected_value,
                found_value or None,
                scope.fix_command,
            )
    # After the user accepts the loss of a machine type or firmware, libvirt selects a new one.
    machine = found if is_alias else None
    loader = None if planned.findtext("os/loader") else defined.findtext("os/loader")
    for missing in _describe_missing(scope.system, machine, loader):
        yield make_error(CHANGED, f"{name} is defined with {missing}", scope.fix_command)


def _describe_missing(system: System, machine: str | None, loader: str | None) -> Iterator[str]:
    if not is_offered(system, machine):
        yield f"the machine type {machine}, which this QEMU does not support"
    if loader and not system.exists(loader):
        yield f"the firmware {loader}, which does not exist"


def _check_host_support(system: System, name: str, domain: Element) -> Iterator[Finding]:
    needs = {
        "os[@firmware='efi']": ("os/enum[@name='firmware'][value='efi']", "UEFI firmware", "ovmf"),
        "devices/tpm/backend[@type='emulator']": ("devices/tpm/enum[value='emulator']", "a TPM", "swtpm swtpm-tools"),
    }
    for path, (capability, feature, packages) in needs.items():
        if domain.find(path) is not None and connect_hypervisor(system).has_capability(capability) is False:
            message = f"{name} needs {feature}, which libvirt does not provide"
            yield make_error("guest-platform-missing", message, f"apt-get install {packages}")
    loader = domain.findtext("os/loader")
    for missing in _describe_missing(
        system, get_machine_type(domain), loader if loader and loader.startswith("/") else None
    ):
        yield make_error(
            "guest-platform-missing", f"{name}'s template names {missing}", "install that, or change the template"
        )


def _get_record_path(name: str) -> str:
    return f"{_DIRECTORY}/{name}.json"
