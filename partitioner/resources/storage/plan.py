"""A guest's disks and install media."""

from collections.abc import Mapping
from itertools import combinations, count, product
from pathlib import PurePosixPath
from string import ascii_lowercase

from partitioner.model.claims import list_claims
from partitioner.model.claims.base import normalise_path
from partitioner.model.domain_devices import HARD_DISKS, check_overlap, list_media, list_pci_addresses
from partitioner.model.xml import Element, add_element, ensure_element, get_attribute, remove_elements, select_elements
from partitioner.resources.common.layout import Planned
from partitioner.resources.common.values import make_setting
from partitioner.resources.storage.settings import VmStorage
from partitioner.spec.types import Disk, VmSpec

_PREFIXES = frozendict({"virtio": "vd", "sata": "sd"})


def configure_storage(domain: Element, vm_spec: VmSpec) -> None:
    """Add the disk and ISOs of `vm_spec`. The disk boots first, so an installer runs only while it is empty."""
    if vm_spec.disk:
        # Windows does not include virtio drivers.
        _configure_disk(domain, vm_spec.disk, "sata" if vm_spec.hardware.windows else "virtio")
    for index, iso in enumerate(vm_spec.hardware.isos):
        drive = add_element(ensure_element(domain, "devices"), "disk", device="cdrom")
        _set_source(drive, iso)
        add_element(drive, "target", dev=_find_free_name(domain, "sata"), bus="sata")
        add_element(drive, "readonly")
        if index == 0:
            _append_boot_device(domain, drive, "cdrom")


def plan_storage(domains: Mapping[str, Element]) -> Planned:
    claims = (claim for domain in domains.values() for claim in list_claims(domain, "storage"))
    uses = [(PurePosixPath(normalise_path(medium.path)), medium) for claim in claims for medium in claim.media]
    yield from dict.fromkeys(finding for pair in combinations(uses, 2) for finding in check_overlap(*pair))
    for name, domain in domains.items():
        if list_claims(domain, "storage", "pci", "usb"):
            storage = VmStorage(list(list_media(domain)), list_pci_addresses(domain))
            reason = f"the disks of {name} exist, and neither the host nor another VM uses them"
            yield make_setting(storage, f"storage:{name}", reason, "device", vm=name)


def _configure_disk(domain: Element, disk: Disk, default_bus: str) -> None:
    """A template's first disk keeps its controller and address, and gets the new source."""
    element = next(iter(select_elements(domain, HARD_DISKS)), None)
    if element is None:
        element = add_element(ensure_element(domain, "devices"), "disk", device="disk")
        add_element(element, "driver", name="qemu", cache="none")
        if domain.find("devices/*/boot") is not None or domain.find("os/boot") is not None:
            _append_boot_device(domain, element, "hd")
    bus = get_attribute(element, "target", "bus")
    if element.find("target") is None or disk.bus not in (None, bus):
        for tag in ("target", "address"):
            remove_elements(element, tag)
        bus = disk.bus or default_bus
        add_element(element, "target", dev=_find_free_name(domain, bus), bus=bus)
    _set_source(element, disk)


def _set_source(element: Element, disk: Disk) -> None:
    element.set("type", "block" if disk.block else "file")
    ensure_element(element, "driver").set("type", disk.format)
    for tag in ("source", "backingStore", "auth"):
        remove_elements(element, tag)
    add_element(element, "source", **{"dev" if disk.block else "file": disk.path})


def _find_free_name(domain: Element, bus: str) -> str:
    return find_free_target(domain, _PREFIXES[bus])


def find_free_target(domain: Element, prefix: str) -> str:
    """Return the first disk name that starts with `prefix` and that `domain` does not use, such as vdb."""
    taken = {target.get("dev") for target in domain.findall("devices/disk/target")}
    names = (prefix + "".join(end) for size in count(1) for end in product(ascii_lowercase, repeat=size))
    return next(name for name in names if name not in taken)


def _append_boot_device(domain: Element, device: Element, kind: str) -> None:
    """Make `device` boot last. libvirt accepts either <boot order> on devices or <os><boot dev>, not both."""
    if orders := [boot.get("order", "") for boot in domain.findall("devices/*/boot")]:
        add_element(device, "boot", order=max((int(order) for order in orders if order.isdecimal()), default=0) + 1)
        return
    listed = [boot.get("dev") for boot in domain.findall("os/boot")]
    for boot_kind in [kind] if listed else ["hd", kind]:
        if boot_kind not in listed:
            add_element(ensure_element(domain, "os"), "boot", dev=boot_kind)
