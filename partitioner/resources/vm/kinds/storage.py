"""The storage that a VM will start with."""

from typing import override

from partitioner.model.claims import list_claim_ids, list_claims
from partitioner.model.domain_devices import list_media
from partitioner.model.finding import Finding
from partitioner.model.setting import Setting
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.storage.kinds.images import (
    list_chain,
    stat_image,
)
from partitioner.resources.storage.kinds.storage import check_host_use, check_image, check_overlaps, list_images
from partitioner.resources.storage.settings import VmStorage
from partitioner.resources.vm.kinds.definitions import ReadAppliedDomain, merge_with_current
from partitioner.system.usb import find_usb_ports
from partitioner.system.vms.hypervisor import connect_hypervisor, list_running_domains


class Storage(Kind[VmStorage]):
    """Checks the storage that the VM will start with, which includes overlays and disks that the user attached."""

    def __init__(self, read_applied: ReadAppliedDomain) -> None:
        self._read_applied = read_applied

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: VmStorage) -> CheckResult:
        system, name, libvirt = scope.system, setting.vm, connect_hypervisor(scope.system)
        assert name
        effective = {
            vm: merge_with_current(system, parse_domain(xml), libvirt.get_definition(vm), self._read_applied).domain
            for vm, xml in get_domain_xml(scope.plan).items()
        }
        for vm in sorted(list_running_domains(system) - scope.plan.vms.keys()):
            effective[vm] = parse_domain(libvirt.get_live_xml(vm) or "<domain/>")
        domain = effective.pop(name)
        findings: list[Finding] = []
        for claim in list_claims(domain, "storage"):
            images = list_chain(system, claim)
            if not claim.optional or stat_image(system, images[0].path):
                findings += (finding for image in images for finding in check_image(system, image))
        other_images = [image for other in effective.values() for image in list_images(system, other)]
        findings += check_overlaps(system, list_images(system, domain), other_images)
        usb_ports = (port for usb_id in list_claim_ids(domain, "usb") for port in find_usb_ports(system, usb_id))
        for device in (*list_claim_ids(domain, "pci"), *usb_ports):
            findings += check_host_use(system, device, f"{name} would take {device}")
        paths = [medium.path for medium in list_media(domain)]
        return evaluate_findings("unusable" if findings else paths, dict.fromkeys(findings), paths or "none")
