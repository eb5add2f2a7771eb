"""A USB device that is passed through to a VM, selected by its vendor and product or by its port."""

from collections.abc import Iterator
from typing import override

from partitioner.model.claims import list_claim_ids
from partitioner.model.domain_devices import find_usb_devices, is_usb_port, make_usb_hostdev
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.model.xml import Element, add_element, format_domain, get_attribute, make_element, parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.storage.kinds.storage import check_host_use
from partitioner.system.host import System
from partitioner.system.usb import USB, find_usb_ports, read_usb_address
from partitioner.system.vms.hypervisor import connect_hypervisor

_HUB_CLASS = 9


class UsbDeviceKind(Kind[str]):
    """A device gets a new number each time it is plugged in or resets itself, and QEMU keeps using the old one."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, usb_id = scope.system, expected
        ports = find_usb_ports(system, usb_id)
        findings = list(self.check_preconditions(system, setting, expected))
        findings += _check_other_claims(scope, setting, expected, ports)
        is_running, hostdev = _find_live_hostdev(system, setting, expected)
        if is_running and not findings:
            numbers = list(read_usb_address(system, ports[0]))
            if (
                hostdev is None
                or [get_attribute(hostdev, "source/address", key) for key in ("bus", "device")] != numbers
            ):
                message = f"the USB device {usb_id} is plugged in, and the running {setting.vm} does not have it"
                findings.append(make_error("device-identity-changed", message, scope.fix_command))
        return evaluate_findings(f"on port {', '.join(ports)}" if ports else "unplugged", findings)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        subject, ports = f"{setting.vm}'s USB device {expected}", find_usb_ports(system, expected)
        controller = "pass the USB controller through with `pci`"
        if not ports:
            yield make_error("device-unknown", f"{subject} is not plugged in", "plug it in, or see `lsusb`")
        elif len(ports) > 1:
            message = f"{subject} could be any of those on ports {', '.join(ports)}"
            yield make_error("device-identity-changed", message, f'select one by its port, as in `usb = "{ports[0]}"`')
        elif system.read_int(f"{USB}/{ports[0]}/bDeviceClass", 16) == _HUB_CLASS:
            message = f"{subject} is a hub, which cannot be passed through"
            yield make_error("device-is-hub", message, f"list the devices behind it, or {controller}")
        else:
            yield from check_host_use(system, ports[0], f"{setting.vm} would take {expected}")

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        assert setting.vm
        is_running, hostdev = _find_live_hostdev(system, setting, expected)
        if is_running and not any(self.check_preconditions(system, setting, expected)):
            if hostdev is not None:
                connect_hypervisor(system).detach_device(setting.vm, format_domain(hostdev))
            connect_hypervisor(system).attach_device(setting.vm, format_domain(_make_hostdev(system, expected)))


def _find_live_hostdev(system: System, setting: Setting, usb_id: str) -> tuple[bool, Element | None]:
    """Return whether the VM runs, and its live <hostdev> for `usb_id`."""
    assert setting.vm
    xml = connect_hypervisor(system).get_live_xml(setting.vm)
    if xml is None:
        return False, None
    if is_usb_port(usb_id):
        return True, parse_domain(xml).find(f"devices/hostdev/alias[@name='{_get_alias(usb_id)}']/..")
    return True, find_usb_devices(parse_domain(xml)).get(usb_id)


def _make_hostdev(system: System, usb_id: str) -> Element:
    if not is_usb_port(usb_id):
        return make_usb_hostdev(usb_id)
    hostdev, (bus, device) = (
        make_element("hostdev", mode="subsystem", type="usb", managed="yes"),
        read_usb_address(system, usb_id),
    )
    add_element(add_element(hostdev, "source", startupPolicy="optional"), "address", bus=bus, device=device)
    add_element(hostdev, "alias", name=_get_alias(usb_id))
    return hostdev


def _get_alias(port: str) -> str:
    return f"ua-rtpart-usb-{port.replace('.', '_')}"


def _check_other_claims(scope: Scope, setting: Setting, port: str, ports: list[str]) -> Iterator[Finding]:
    """The planner cannot tell that a port and a vendor and product select the same device."""
    if not is_usb_port(port):
        return
    for name, xml in get_domain_xml(scope.plan).items():
        for usb_id in list_claim_ids(parse_domain(xml), "usb"):
            if set(ports) & set(find_usb_ports(scope.system, usb_id)):
                message = f"{name} claims the USB device on {setting.vm}'s port {port} too, as {usb_id}"
                yield make_error(
                    "device-assigned-twice", message, "keep one of the two, or select both devices by port"
                )
