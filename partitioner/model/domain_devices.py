"""Reading a guest's hardware from its domain XML, in a normalised form."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from pathlib import PurePosixPath

from partitioner.model.address import parse_host
from partitioner.model.claims import list_claim_ids, list_claims
from partitioner.model.claims.base import Medium
from partitioner.model.finding import Finding, make_error
from partitioner.model.units import KIB, format_size
from partitioner.model.xml import Element, add_element, get_attribute, make_element, select_elements

HARD_DISKS = "devices/disk[not(@device) or @device='disk' or @device='lun']"
DISPLAY_SERVERS = "devices/graphics[@type='vnc' or @type='spice' or @type='rdp']"


def list_media(domain: Element) -> Iterator[Medium]:
    """Return the host files and block devices that `domain` needs to start, without their backing images."""
    top_images = (claim.media[0] for claim in list_claims(domain, "storage") if not claim.optional)
    return (medium for medium in top_images if medium.is_local and medium.role != "directory")


def check_overlap(first: tuple[PurePosixPath, Medium], second: tuple[PurePosixPath, Medium]) -> Iterator[Finding]:
    """Report a write conflict between two (location, medium) pairs. A location may contain the other one."""
    (outer_location, outer), (inner_location, inner) = sorted((first, second), key=lambda use: len(use[0].parts))
    if not inner_location.is_relative_to(outer_location) or inner.role == "directory":
        return
    if outer.role == "directory":
        if outer.writable and outer.vm != inner.vm:
            message = f"{outer.vm} can write to the directory {outer.path}, which contains {inner.vm}'s {inner.path}"
            yield make_error("disk-shared", message, "export another directory, or add <readonly/> to the <filesystem>")
    elif (outer.writable or inner.writable) and not (outer.shareable and inner.shareable):
        one, other = sorted((outer, inner), key=lambda medium: medium.vm)
        message = f"{one.vm}'s {one.path} and {other.vm}'s {other.path} are the same storage, and it is written to"
        yield make_error("disk-shared", message, "use a separate copy for each VM")


def list_mac_addresses(domain: Element) -> list[str]:
    return sorted(mac.get("address", "").lower() for mac in domain.findall("devices/interface/mac"))


def normalise_uuid(text: str | None) -> str:
    """Return `text` in lower case and without dashes, as libvirt ignores both."""
    return (text or "").strip().replace("-", "").lower()


def read_domain_identity(domain: Element) -> dict[str, str]:
    """Return the properties of `domain` that a licence can be bound to."""
    disks = [get_attribute(disk, "target", "bus") or "default" for disk in select_elements(domain, HARD_DISKS)]
    adapters = [element.get("model", "default") for element in domain.findall("devices/controller[@type='scsi']")]
    uefi = get_attribute(domain, "os", "firmware") == "efi" or get_attribute(domain, "os/loader", "type") == "pflash"
    features = [element.get("name", "") for element in domain.findall("os/firmware/feature[@enabled='yes']")]
    parts: dict[str, Sequence[str | None]] = {
        "UUID": [normalise_uuid(domain.findtext("uuid"))],
        "MAC addresses": list_mac_addresses(domain),
        "vCPU count": [domain.findtext("vcpu")],
        "CPU model": [get_attribute(domain, "cpu", "mode"), domain.findtext("cpu/model")],
        "RAM": [format_size(int(domain.findtext("memory") or 0) * KIB)],
        "disk controller": sorted({*disks, *adapters}),
        "firmware": ["uefi" if uefi else "bios", *sorted(features), domain.findtext("os/loader")],
        "TPM": [get_attribute(domain, "devices/tpm/backend", "type")],
    }
    return {part: " ".join(filter(None, values)) or "none" for part, values in parts.items()}


def list_listen_addresses(domain: Element) -> list[str]:
    """Return the addresses and networks that the displays of `domain` listen on."""
    found = []
    for server in select_elements(domain, DISPLAY_SERVERS):
        found += [listen.get("address") or listen.get("network") for listen in server.findall("listen")]
        found.append(server.get("listen"))
    return sorted({address for address in found if address})


def is_loopback(address: str) -> bool:
    try:
        return ip_address(parse_host(address)).is_loopback
    except ValueError:
        return False


def list_pci_addresses(domain: Element) -> list[str]:
    """Return the host addresses of the PCI functions that `domain` claims, as in 0000:03:00.0."""
    return list_claim_ids(domain, "pci")


def find_usb_devices(domain: Element) -> dict[str, Element]:
    """Return the USB devices of `domain` by the ID of their claim, as in 0529:0001."""
    return {claim.id: claim.element for claim in list_claims(domain, "usb")}


def is_usb_port(usb_id: str) -> bool:
    """Whether `usb_id` is a port such as 1-2.3, and not a vendor and product."""
    return "-" in usb_id


def make_usb_hostdev(usb_id: str) -> Element:
    """Return an optional <hostdev> for `usb_id`, so that the VM starts while the device is unplugged."""
    hostdev = make_element("hostdev", mode="subsystem", type="usb", managed="yes")
    source = add_element(hostdev, "source", startupPolicy="optional")
    for part, number in zip(("vendor", "product"), usb_id.split(":"), strict=True):
        add_element(source, part, id=f"0x{number}")
    return hostdev
