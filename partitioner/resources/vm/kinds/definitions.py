"""What a VM's definition is expected to be: the plan's XML as libvirt formatted it, with the user's storage."""

import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from lxml import etree
from msgspec import Struct

from partitioner.model.claims.base import Claim
from partitioner.model.codec import decode_json, encode_json
from partitioner.model.finding import Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.xml import (
    MARK,
    QEMU,
    Element,
    add_element,
    ensure_element,
    format_domain,
    get_attribute,
    make_element,
    parse_domain,
)
from partitioner.model.xml_difference import compare_domains, compare_sections
from partitioner.resources.storage.kinds.images import list_chain, stat_image
from partitioner.resources.vm.kinds.retention import Merge, list_attachments, merge_definition
from partitioner.system.host import System
from partitioner.system.paths import STATE
from partitioner.system.vms.hypervisor import connect_hypervisor

_DIRECTORY = f"{STATE}/definitions"
# libvirt does not rewrite these when it starts a domain.
_LIVE_SECTIONS = (
    *("features", "clock", "os/kernel", "os/initrd", "os/cmdline", "sysinfo"),
    *(f"{{{QEMU}}}{tag}" for tag in ("commandline", "override", "capabilities")),
)
# Nor these when it defines one.
_DEFINED_SECTIONS = (*_LIVE_SECTIONS, "cpu", "cputune", "numatune", "memtune", "memoryBacking", "iothreads", "pm")


type ReadAppliedDomain = Callable[[System, str], str | None]
"""Returns the planned XML that the named VM was last defined from."""


class Baseline(Struct, frozen=True):
    """libvirt's output, immediately after rtpart defined the domain."""

    xml: str
    libvirt_version: str


class DefinitionRecord(Struct, frozen=True):
    baselines: dict[str, Baseline] = {}
    """By the digest of the planned XML: the latest, and the one before it for a rollback."""
    overlays: tuple[str, ...] = ()
    """The <disk> elements that were overlays of planned disks. They outlast the domain, and `undo`."""


def is_managed(domain: Element) -> bool:
    """A user's copy of a managed domain has the mark too, but with another name in it."""
    return get_attribute(domain, MARK, "name") == domain.findtext("name")


def merge_with_current(
    system: System, planned: Element, current_xml: str | None, read_applied: ReadAppliedDomain
) -> Merge:
    """Return `planned` with the storage that the VM uses now, or the overlays that it used when it was undefined."""
    name = planned.findtext("name") or ""
    if current_xml is None:
        return _merge_recorded_overlays(system, planned)
    if not is_managed(current := parse_domain(current_xml)):
        return Merge(planned)
    previous = planned
    if _get_digest(current) != _get_digest(planned) and (applied_xml := read_applied(system, name)):
        previous = parse_domain(applied_xml)
    return merge_definition(system, planned, previous, current)


def compare_definition(system: System, planned: Element, defined: Element) -> list[str]:
    """Without a baseline from this version of libvirt, only the sections that libvirt never rewrites are compared."""
    expected, is_exact = _get_expected(system, planned)
    expected = merge_definition(system, expected, expected, defined).domain
    return compare_domains(expected, defined) if is_exact else compare_sections(expected, defined, _DEFINED_SECTIONS)


def compare_live(system: System, planned: Element, live: Element) -> list[str]:
    expected, _ = _get_expected(system, planned)
    return compare_sections(merge_definition(system, expected, expected, live).domain, live, _LIVE_SECTIONS)


def check_live_attachments(system: System, defined: Element, live: Element) -> Iterator[Finding]:
    """Report what the running VM has and its next start will not have, and the reverse for storage."""
    name = defined.findtext("name")
    next_start, running = (
        {
            attachment.key: attachment
            for attachment in list_attachments(system, domain)
            # libvirt rewrites these when it starts the domain.
            if not attachment.claim.element.xpath("self::interface | transient | source[@startupPolicy='optional']")
            and (attachment.is_storage or attachment.claim.element.tag == "hostdev")
        }
        for domain in (defined, live)
    )
    remedy = f"before {name} stops, make `virsh dumpxml {name}` and its --inactive form agree"
    for key, attachment in (next_start | running).items():
        code: FindingCode = "guest-storage-changed" if attachment.is_storage else "guest-device-added"
        if key not in next_start:
            yield make_error(code, f"the running {name} has {attachment.label}, and its next start will not", remedy)
        elif key not in running and attachment.is_storage:
            yield make_error(
                code, f"the running {name} lacks {attachment.label}, and its next start will have it", remedy
            )


def record_definition(system: System, planned: Element, is_new: bool = False) -> None:
    """Record the current overlays, and the baseline if the definition `is_new` or is correct and has none."""
    name, libvirt = planned.findtext("name") or "", connect_hypervisor(system)
    if (xml := libvirt.get_definition(name)) is None or not is_managed(defined := parse_domain(xml)):
        return
    record, digest = _read_record(system, name), _get_digest(planned)
    baselines = record.baselines
    if is_new or not (_get_expected(system, planned)[1] or compare_definition(system, planned, defined)):
        others = [(key, baseline) for key, baseline in baselines.items() if key != digest]
        baselines = dict([*others[-1:], (digest, Baseline(format_domain(defined), libvirt.get_version()))])
    _write_record(system, name, DefinitionRecord(baselines, _format_overlays(system, planned, xml)))


def record_removal(system: System, planned: Element, current_xml: str) -> None:
    """Call this before the domain is undefined."""
    name, overlays = planned.findtext("name") or "", _format_overlays(system, planned, current_xml)
    try:
        _write_record(system, name, DefinitionRecord(overlays=overlays))
    except OSError:
        # Only the overlays must be recorded. An outdated baseline is harmless, and must not block an undo.
        if overlays != _read_record(system, name).overlays:
            raise


def _format_overlays(system: System, planned: Element, current_xml: str) -> tuple[str, ...]:
    overlays = merge_definition(system, planned, planned, parse_domain(current_xml)).overlays
    return tuple(etree.tostring(disk, encoding="unicode") for disk in overlays)


def _merge_recorded_overlays(system: System, planned: Element) -> Merge:
    """Follow the newest recorded overlay of each planned disk. All records count, because a VM may be renamed."""
    names = (name.removesuffix(".json") for name in system.list_directory(_DIRECTORY) if name.endswith(".json"))
    recorded, selected = make_element("domain"), make_element("domain")
    add_element(recorded, "devices").extend(
        etree.fromstring(disk) for name in names for disk in _read_record(system, name).overlays
    )
    overlays = [(_get_write_time(system, overlay.claim), overlay) for overlay in list_attachments(system, recorded)]
    planned_keys = {attachment.key for attachment in list_attachments(system, planned)} if overlays else set()
    base_keys = set(planned_keys)
    for write_time, overlay in sorted(overlays, key=lambda pair: pair[0] or 0, reverse=True):
        if write_time is not None and overlay.key not in planned_keys and base_keys.intersection(overlay.backing_keys):
            base_keys.difference_update(overlay.backing_keys)
            ensure_element(selected, "devices").append(overlay.claim.element)
    return merge_definition(system, planned, make_element("domain"), selected)


def _get_write_time(system: System, overlay: Claim) -> int | None:
    """Return the overlay's mtime in ns. None if it is gone, or a backing file was written later, as by a commit."""
    top, *backing = (stat_image(system, image.path) for image in list_chain(system, overlay))
    files = (status for status in backing if status and stat.S_ISREG(status.st_mode))
    return None if top is None or any(status.st_mtime_ns > top.st_mtime_ns for status in files) else top.st_mtime_ns


def _get_expected(system: System, planned: Element) -> tuple[Element, bool]:
    """Return the baseline, or else `planned`; and whether the installed libvirt formatted it."""
    baseline = _read_record(system, planned.findtext("name") or "").baselines.get(_get_digest(planned))
    if baseline is None:
        return planned, False
    return parse_domain(baseline.xml), baseline.libvirt_version == connect_hypervisor(system).get_version()


def _get_digest(domain: Element) -> str:
    return get_attribute(domain, MARK, "digest") or ""


def _read_record(system: System, name: str) -> DefinitionRecord:
    """A damaged record counts as absent: the next reconcile rebuilds it from the definition."""
    with suppress(msgspec.DecodeError):
        return decode_json(system.read_bytes(_get_path(name)) or b"{}", DefinitionRecord)
    return DefinitionRecord()


def _write_record(system: System, name: str, record: DefinitionRecord) -> None:
    if record == _read_record(system, name):
        return
    if record == DefinitionRecord():
        system.remove_file(_get_path(name))
    else:
        # The XML may contain a display password.
        system.save_file(_get_path(name), encode_json(record), 0o600)


def _get_path(name: str) -> str:
    return f"{_DIRECTORY}/{name}.json"
