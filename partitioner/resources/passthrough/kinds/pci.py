"""A PCI device that libvirt passes through to a VM at each start."""

from collections.abc import Iterator
from typing import override

from msgspec import Struct
from msgspec.structs import replace

from partitioner.machine.devices import PCI, read_iommu_groups, read_nics, read_pci_device
from partitioner.machine.facts import Machine, Nic
from partitioner.machine.sysfs import NODE
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.common.values import find_settings
from partitioner.resources.passthrough.settings import PciFunction
from partitioner.system.host import System


class PortsSnapshot(Struct, frozen=True, omit_defaults=True):
    nics: list[Nic] = []


class PciDeviceKind(Kind[PciFunction, PortsSnapshot]):
    """Nothing is written. The snapshot records the device's ports, which the host cannot read while VFIO has it."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: PciFunction) -> CheckResult:
        system, address = scope.system, expected.address
        if expected.may_be_absent and not system.exists(f"{PCI}/{address}"):
            # This fails the audit. The state is `ok` because `drift` would fail the apply and block other VMs at boot.
            message = f"{setting.vm} needs the PCI device {address}, which does not exist"
            return CheckResult(
                "ok", "absent", (make_error("device-unknown", message, "create that function, or correct the address"),)
            )
        findings = list(_check_identity(system, setting, expected)) or list(_check_isolation(scope, setting, address))
        driver = (system.read_link(f"{PCI}/{address}/driver") or "no driver").rpartition("/")[2]
        return evaluate_findings(f"bound to {driver}", findings, f"{expected.id} for {setting.vm}")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: PciFunction) -> PortsSnapshot:
        return PortsSnapshot(_read_ports(system, expected.address))

    @override
    def restore_hidden_facts(
        self, setting: Setting, expected: PciFunction, snapshot: PortsSnapshot, machine: Machine
    ) -> Machine:
        address = expected.address
        replaced = all((device.address, device.id) != (address, expected.id) for device in machine.pci)
        if replaced or any(nic.pci_address == address for nic in machine.nics):
            return machine
        nics = (*machine.nics, *snapshot.nics)
        return replace(machine, nics=tuple(sorted(nics, key=lambda nic: nic.name)))


def _read_ports(system: System, address: str) -> list[Nic]:
    nics = read_nics(system, system.list_numbered(NODE, "node"))
    return [nic for nic in nics if nic.pci_address == address]


def _check_identity(system: System, setting: Setting, expected: PciFunction) -> Iterator[Finding]:
    ports = _read_ports(system, expected.address)
    device, macs = read_pci_device(system, expected.address), [nic.mac for nic in ports if nic.mac]
    is_different = device.id != expected.id or (macs and macs != expected.macs)
    if is_different and not expected.may_be_absent:
        subject = f"the device at {expected.address} is not the one that was planned for {setting.vm}"
        planned, found = [expected.id, *expected.macs], [device.id, *macs]
        yield make_mismatch_error(
            "device-identity-changed",
            subject,
            planned,
            found,
            "reinstall the planned device, or apply the spec again to accept this one",
        )
    for nic in ports:
        if nic.uses:
            message = f"{nic.name} is planned for {setting.vm}, but now {' and '.join(nic.uses)}"
            yield make_error("nic-is-management", message, f"remove {nic.name} from the host's network configuration")


def _check_isolation(scope: Scope, setting: Setting, address: str) -> Iterator[Finding]:
    members = next((group for group in (read_iommu_groups(scope.system) or {}).values() if address in group), None)
    if members is None:
        yield make_error(
            "iommu-unavailable", f"{address} is in no IOMMU group", "enable VT-d or AMD-Vi in the firmware"
        )
        return
    vm_addresses = {
        function.address
        for other, function in find_settings(scope.plan.settings, PciFunction)
        if other.vm == setting.vm
    }
    if others := [
        member for member in members if member not in vm_addresses and not read_pci_device(scope.system, member).bridge
    ]:
        message = f"{address} shares its IOMMU group with {', '.join(others)}"
        yield make_error(
            "iommu-group-shared", message, f"pass the entire group to {setting.vm}, or use another port or slot"
        )
