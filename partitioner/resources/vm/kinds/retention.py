"""A three-way merge of domain XML that retains the user's changes to storage, and the host devices that they added."""

from collections.abc import Iterator
from copy import deepcopy

from msgspec import Struct

from partitioner.model.claims import is_qemu_option, list_claims
from partitioner.model.claims.base import EXCLUSIVE_KINDS, Claim
from partitioner.model.finding import Finding, make_error, make_note, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.xml import QEMU, Element, ensure_element, get_attribute, remove_elements, select_elements
from partitioner.resources.storage.kinds.images import list_chain, locate_image
from partitioner.system.host import System
lazy from partitioner.resources.storage.plan import find_free_target

_DRIVES = "devices/disk[@device='cdrom']"
_SOURCE_TAGS = ("source", "backingStore", "auth", "encryption")


class Attachment(Struct, frozen=True):
    """A claim that a merge retains, other than the medium in a CD drive."""

    claim: Claim
    key: str
    """Equal for all names of one resource."""
    backing_keys: tuple[str, ...]

    @property
    def is_storage(self) -> bool:
        return self.claim.kind == "storage" or self.claim.element.tag in ("disk", "filesystem")

    @property
    def label(self) -> str:
        return (
            self.claim.id if self.claim.kind == "storage" else f"<{self.claim.element.tag!s}> {self.claim.id}".strip()
        )


class Merge(Struct, frozen=True):
    domain: Element
    overlays: list[Element] = []
    """The current <disk> elements that are overlays of planned disks."""
    findings: list[Finding] = []


def merge_definition(system: System, planned: Element, previous: Element, current: Element) -> Merge:
    """Return a copy of `planned` with the user's changes. `current` is libvirt's, and was defined from `previous`."""
    merge, name = Merge(deepcopy(planned)), planned.findtext("name") or ""
    expected, found = list_attachments(system, merge.domain), list_attachments(system, current)
    previous_keys = {attachment.key for attachment in list_attachments(system, previous)}
    expected_keys, found_keys = ({attachment.key for attachment in group} for group in (expected, found))
    absent = {attachment.key: attachment for attachment in expected if attachment.key not in found_keys}
    dropped_keys = previous_keys - expected_keys
    added = []
    for attachment in found:
        if attachment.key in expected_keys:
            _copy_backing_chain(attachment, expected)
        elif base := _find_base(attachment, absent):
            del absent[base.key]
            _copy_source(attachment.claim.element, base.claim.element)
            merge.overlays.append(attachment.claim.element)
            message = f"{name} uses {attachment.label}, which is an overlay of the planned {base.label}"
            remedy = f"none is needed; to merge the overlay, see `virsh blockcommit {name} --help`"
            merge.findings.append(make_note("disk-overlay", message, remedy))
        elif attachment.key not in dropped_keys and (dropped_keys - found_keys).isdisjoint(attachment.backing_keys):
            added.append(attachment)
    removed = [attachment for key, attachment in absent.items() if attachment.is_storage and key in previous_keys]
    merge.findings.extend(_report_changes(name, added, removed))
    _apply_changes(merge.domain, current, added, removed)
    merge.findings.extend(_merge_drives(name, merge.domain, previous, current))
    return merge


def list_attachments(system: System, domain: Element) -> list[Attachment]:
    attachments = []
    for claim in list_claims(domain, "storage", "tpm-state", *EXCLUSIVE_KINDS):
        if claim.element.tag not in ("nvram", "pstore") and claim.element.get("device") != "cdrom":
            keys = [str(locate_image(system, image)) for image in list_chain(system, claim)]
            attachments.append(Attachment(claim, keys[0] if keys else f"{claim.kind}:{claim.id}", tuple(keys[1:])))
    return attachments


def _find_base(overlay: Attachment, candidates: dict[str, Attachment]) -> Attachment | None:
    bases = (candidates[key] for key in overlay.backing_keys if key in candidates)
    return next((base for base in bases if base.claim.element.tag == overlay.claim.element.tag == "disk"), None)


def _report_changes(name: str, added: list[Attachment], removed: list[Attachment]) -> Iterator[Finding]:
    remedy = f"make the same change in the spec or template and apply it, or revert it with `virsh edit {name}`"
    for attachment in added:
        code: FindingCode = "guest-storage-changed" if attachment.is_storage else "guest-device-added"
        yield make_error(code, f"the definition of {name} has {attachment.label}, which is not in the plan", remedy)
    for attachment in removed:
        yield make_error(
            "guest-storage-changed", f"the definition of {name} lacks the planned {attachment.label}", remedy
        )


def _apply_changes(domain: Element, current: Element, added: list[Attachment], removed: list[Attachment]) -> None:
    # One drive needs several arguments, so the command line is retained as a whole.
    for tag in (f"{{{QEMU}}}commandline", f"{{{QEMU}}}override"):
        if any(attachment.claim.element.tag == tag for attachment in (*added, *removed)):
            remove_elements(domain, tag)
            domain.extend(map(deepcopy, current.findall(tag)))
    added_devices, removed_devices = (
        list(dict.fromkeys(attachment.claim.element for attachment in group if not is_qemu_option(attachment.claim)))
        for group in (added, removed)
    )
    for device in removed_devices:
        target = _get_target(device)
        if target and (successors := [other for other in added_devices if _get_target(other) == target]):
            _copy_source(successors[0], device)
            added_devices.remove(successors[0])
        else:
            ensure_element(domain, "devices").remove(device)
    for device in added_devices:
        _copy_device(device, current, domain)
    if any(attachment.claim.kind == "vhost-user" for attachment in added):
        if current.find("memoryBacking/access[@mode='shared']") is not None:
            ensure_element(domain, "memoryBacking/access").set("mode", "shared")
        if domain.find("memoryBacking/hugepages") is None and (
            source := get_attribute(current, "memoryBacking/source", "type")
        ):
            ensure_element(domain, "memoryBacking/source").set("type", source)


def _merge_drives(name: str, domain: Element, previous: Element, current: Element) -> Iterator[Finding]:
    """CD drives are matched by target, because they may be empty. Ejecting a medium is not reported."""
    planned_drives, previous_drives, current_drives = map(_list_drives, (domain, previous, current))
    for target in sorted(planned_drives.keys() | current_drives.keys()):
        planned, before, found = (drives.get(target) for drives in (planned_drives, previous_drives, current_drives))
        sources = [None if drive is None else drive[1] for drive in (planned, before, found)]
        if sources[0] != sources[1] or sources[0] == sources[2]:
            continue
        if planned and found:
            _copy_source(found[0], planned[0])
        elif planned:
            ensure_element(domain, "devices").remove(planned[0])
        elif found:
            _copy_device(found[0], current, domain)
        if found and found[1]:
            message = f"the CD drive {target} of {name} contains {found[1]}, which is not in the plan"
            yield make_warning(
                "guest-storage-changed",
                message,
                f"add it to `iso`, or: virsh change-media {name} {target} --eject --config",
            )


def _list_drives(domain: Element) -> dict[str, tuple[Element, str]]:
    """Map each target to the drive and its medium, which is "" for an empty drive."""
    sources = {claim.element: claim.id for claim in list_claims(domain, "storage")}
    return {_get_target(drive) or "": (drive, sources.get(drive, "")) for drive in select_elements(domain, _DRIVES)}


def _get_target(device: Element) -> str | None:
    return get_attribute(device, "target", "dev") if device.tag == "disk" else None


def _copy_source(origin: Element, disk: Element) -> None:
    disk.set("type", origin.get("type", "file"))
    for tag in _SOURCE_TAGS:
        remove_elements(disk, tag)
        disk.extend(map(deepcopy, origin.findall(tag)))
    if image_format := get_attribute(origin, "driver", "type"):
        ensure_element(disk, "driver").set("type", image_format)
    elif (driver := disk.find("driver")) is not None:
        driver.attrib.pop("type", "")


def _copy_backing_chain(found: Attachment, expected: list[Attachment]) -> None:
    """An explicit chain overrides the image's header."""
    if (chain := found.claim.element.find("backingStore[source]")) is not None:
        for disk in (attachment.claim.element for attachment in expected if attachment.key == found.key):
            remove_elements(disk, "backingStore")
            disk.append(deepcopy(chain))


def _copy_device(origin: Element, current: Element, domain: Element) -> None:
    """Add `origin` and its controller to `domain`, without a name, address or boot order that conflicts there."""
    device, devices = deepcopy(origin), ensure_element(domain, "devices")
    if (target := _get_target(device)) and target in map(_get_target, devices):
        ensure_element(device, "target").set("dev", find_free_target(domain, target[:2]))
        remove_elements(device, "address")
    for tag in ("address", "boot"):
        used = [
            dict(element.attrib)
            for element in devices.findall(f"*/{tag}[@type='pci']" if tag == "address" else "*/boot")
        ]
        if any(dict(element.attrib) in used for element in device.findall(tag)):
            remove_elements(device, tag)
    if domain.find("os/boot") is not None:
        remove_elements(device, "boot")
    bus = device.get("type") if device.tag == "hostdev" else get_attribute(device, "target", "bus")
    if bus in ("scsi", "usb"):
        remove_elements(devices, f"controller[@type='{bus}'][@model='none']")
        indexes = {controller.get("index", "0") for controller in devices.findall(f"controller[@type='{bus}']")}
        controllers = current.findall(f"devices/controller[@type='{bus}']")
        devices.extend(deepcopy(controller) for controller in controllers if controller.get("index") not in indexes)
    devices.append(device)
