"""A guest's identity: its UUID and its MAC addresses."""

from collections.abc import Iterator, Mapping
from uuid import UUID, uuid5

from partitioner.machine.facts import Machine
from partitioner.model.domain_devices import list_mac_addresses, normalise_uuid
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.plan import VmPlan
from partitioner.model.xml import Element, ensure_element, parse_domain
from partitioner.resources.common.addresses import derive_mac_address
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.vm.settings import GUEST_PLATFORM
from partitioner.spec.types import VmSpec

_NAMESPACE = UUID("6f1c1f0e-52d5-4c0b-9a55-7d3b0c6e8a41")
_SMBIOS_UUID = "sysinfo/system/entry[@name='uuid']"


def select_guest_uuid(name: str, vm_spec: VmSpec, machine: Machine, previous: VmPlan | None) -> str:
    """Return the template's UUID, or one derived from `machine.identity`, so that a cloned host gets a new one."""
    template_uuid = _get_template_uuid(parse_domain(vm_spec.base_xml))
    if template_uuid and not vm_spec.hardware.renew_identity:
        return template_uuid
    if machine.identity is None and previous and previous.uuid != template_uuid:
        return previous.uuid
    return str(uuid5(_NAMESPACE, f"{machine.identity}/{name}"))


def configure_identity(domain: Element, name: str, layout: Layout) -> Iterator[Finding]:
    """Set the UUID and the template's MAC addresses. libvirt would generate a missing one at each definition."""
    renew = layout.spec.vms[name].hardware.renew_identity
    if not renew and (_get_template_uuid(domain) or list_mac_addresses(domain)):
        message = f"vm.{name}.template: its UUID and MAC addresses are kept, so all machines that use it share them"
        yield make_warning("template-identity", message, 'for more than one machine, add `identity = "box"`')
    # libvirt refuses a domain whose two UUIDs differ.
    for element in (ensure_element(domain, "uuid"), *domain.findall(_SMBIOS_UUID)):
        element.text = layout.vms[name].uuid
    for index, interface in enumerate(domain.findall("devices/interface")):
        mac = ensure_element(interface, "mac")
        if renew or not mac.get("address"):
            mac.set("address", derive_mac_address(layout.machine, name, f"interface {index}"))


def plan_identities(layout: Layout, domains: Mapping[str, Element]) -> Planned:
    owners: dict[str, str] = {}
    for name, domain in domains.items():
        for value in (normalise_uuid(domain.findtext("uuid")), *list_mac_addresses(domain)):
            if (first := owners.setdefault(value, name)) != name:
                message = f"vm.{name}.template: {first} has the {'MAC address' if ':' in value else 'UUID'} {value} too"
                yield make_error("guest-identity-shared", message, f'add `identity = "box"` under [vm.{name}]')
        if not layout.spec.vms[name].builtin:
            reason = f"{name} keeps the machine type and the firmware that it was installed on"
            yield make_scalar_setting(GUEST_PLATFORM, f"platform:{name}", "as first defined", reason, "device", vm=name)


def _get_template_uuid(domain: Element) -> str:
    return (domain.findtext("uuid") or domain.findtext(_SMBIOS_UUID) or "").strip()
