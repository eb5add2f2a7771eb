"""Passing PCI devices through to VMs with VFIO."""

from collections.abc import Iterator, Sequence

from lxml import etree

from partitioner.machine.facts import Machine, Nic
from partitioner.model.domain_devices import list_pci_addresses
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.xml import add_element, parse_domain
from partitioner.resources.common.layout import Device, Layout, PassedDevice, Planned
from partitioner.resources.common.values import make_setting
from partitioner.resources.kernel.plan.boot import make_kernel_arg_setting
from partitioner.resources.passthrough.settings import PciFunction

_PARTS = ("domain", "bus", "slot", "function")


def plan_passthrough(layout: Layout, devices: Sequence[PassedDevice]) -> Planned:
    machine = layout.machine
    if not devices:
        return
    if machine.kernel.features.get("VFIO_PCI") is False:
        message = f"kernel {machine.kernel.release} has no CONFIG_VFIO_PCI, so it cannot pass a device through"
        yield make_error(
            "kernel-feature-missing", message, "boot a kernel with that option, such as Debian's linux-image-rt-amd64"
        )
    if machine.processor.vendor != "AuthenticAMD":
        yield make_kernel_arg_setting("intel_iommu", "on", "passing a device through needs the IOMMU")
    yield make_kernel_arg_setting("iommu", "pt", "host devices bypass address translation")
    owners: dict[str, PassedDevice] = {}
    for passed in devices:
        if (first := owners.setdefault(passed.address, passed)) is not passed:
            message = f"{passed.key}: {first.key} claims {passed.address} too"
            yield make_error("device-assigned-twice", message, "keep one of the two")
    for passed in owners.values():
        nics = [nic for nic in machine.nics if nic.pci_address == passed.address]
        ids = [device.id for device in machine.pci if device.address == passed.address]
        ids += (nic.pci_id for nic in nics)
        if not ids and passed.may_be_absent:
            message = f"{passed.key} passes {passed.address} through, which this machine does not show"
            yield make_warning("device-unknown", message, "correct the address, or create that function before `up`")
        elif not ids and machine.pci:
            yield make_error(
                "device-unknown", f"{passed.key}: the machine has no device {passed.address}", "see `lspci -D`"
            )
        yield from (finding for nic in nics for finding in _check_unused(passed, nic))
        yield from _check_group(machine, passed, owners)
        yield from _plan_hostdev(layout, passed)
        macs = [nic.mac for nic in nics if nic.mac]
        function = PciFunction(
            passed.address, next(iter(ids), None), macs, may_be_absent=passed.may_be_absent and not ids
        )
        reason = f"libvirt binds this device to VFIO while {passed.vm} runs"
        yield make_setting(function, f"pci:{passed.address}", reason, "vm", vm=passed.vm)


def _plan_hostdev(layout: Layout, passed: PassedDevice) -> Iterator[Device]:
    """Yield a <hostdev> unless the template already claims the device, so that its guest address is kept."""
    parts = tuple(int(part, 16) for part in passed.address.replace(".", ":").split(":"))
    base = parse_domain(layout.spec.vms[passed.vm].base_xml)
    if passed.address not in list_pci_addresses(base):
        hostdev = etree.Element("hostdev", mode="subsystem", type="pci", managed="yes")
        add_element(hostdev, "driver", name="vfio")
        add_element(add_element(hostdev, "source"), "address", **dict(zip(_PARTS, map(hex, parts), strict=True)))
        yield Device(passed.vm, hostdev)


def _check_unused(passed: PassedDevice, nic: Nic) -> Iterator[Finding]:
    if nic.uses:
        message = f"{passed.key}: the host would lose {nic.name}, which {' and '.join(nic.uses)}"
        yield make_error(
            "nic-is-management",
            message,
            "choose another port, or remove this one from the host's network configuration",
        )


def _check_group(machine: Machine, passed: PassedDevice, owners: dict[str, PassedDevice]) -> Iterator[Finding]:
    """While the IOMMU is off there are no groups, so only the audit after the reboot can check them."""
    bridges = {device.address for device in machine.pci if device.bridge}
    for group, members in (machine.iommu_groups or {}).items():
        others = [
            member
            for member in members
            if member not in bridges and (member not in owners or owners[member].vm != passed.vm)
        ]
        if passed.address in members and others:
            names = {nic.pci_address: f" ({nic.name})" for nic in machine.nics}
            listed = ", ".join(member + names.get(member, "") for member in others)
            message = f"{passed.key}: {passed.address} shares IOMMU group {group} with {listed}"
            remedy = f"pass the entire group to {passed.vm}, or use a port or slot in a separate group"
            yield make_error("iommu-group-shared", message, remedy)
