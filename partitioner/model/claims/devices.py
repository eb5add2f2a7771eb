"""The claims of libvirt's native elements."""

from collections.abc import Iterator

from partitioner.model.claims.base import Claim, Medium, make_device_claims, make_storage_claim, normalise_path
from partitioner.model.xml import Element, get_attribute, parse_number, select_elements

_CHARACTER_DEVICES = "(. | backend)[@type='dev']/source[@path]"
_OPENGL = "self::graphics[@type='egl-headless' or gl/@enable='yes'] | self::video[model/acceleration/@accel3d='yes']"


def read_device_claims(vm: str, device: Element) -> Iterator[Claim]:
    """`device` is a child of <devices>."""
    match device.tag:
        case "disk":
            yield from _read_disk(vm, device)
        case "hostdev":
            yield from _read_hostdev(vm, device)
        case "interface":
            yield from _read_interface(device)
        case "filesystem":
            yield from _read_filesystem(vm, device)
        case "memory":
            yield Claim("memory", device.get("model", "dimm"), device)
            if path := device.findtext("source/path"):
                yield make_storage_claim(device, Medium(vm, path.strip(), "disk", "raw", True))
        case "pstore" if path := device.findtext("path"):
            yield make_storage_claim(device, Medium(vm, path.strip(), "nvram", None, True))
        case "shmem":
            yield Claim("shmem", normalise_path(f"/dev/shm/{device.get('name', '')}"), device)
        case "input":
            yield from make_device_claims(device, _get_source(device, "dev", "evdev"))
        case "tpm" if get_attribute(device, "backend", "type") == "passthrough":
            yield from make_device_claims(device, get_attribute(device, "backend/device", "path") or "/dev/tpm0")
        case "tpm":
            yield Claim("tpm-state", "", device)
        case "rng":
            yield from make_device_claims(device, device.findtext("backend[@model='random']"))
        case "graphics" | "video":
            yield from _read_display(device)
    for source in select_elements(device, _CHARACTER_DEVICES):
        yield from make_device_claims(device, source.get("path"))


def read_nvram_claims(vm: str, nvram: Element) -> Iterator[Claim]:
    if path := (nvram.text or "").strip() or _locate_source(nvram):
        yield make_storage_claim(nvram, Medium(vm, path, "nvram", None, True))


def _read_disk(vm: str, disk: Element) -> Iterator[Claim]:
    match disk.get("type"):
        case "nvme":
            yield from _read_pci_address(disk)
        case "vhostuser":
            yield Claim("vhost-user", _get_source(disk, "path"), disk)
        case "vhostvdpa":
            yield from make_device_claims(disk, _get_source(disk, "dev"))
        case _ if path := _locate_source(disk):
            role = "directory" if disk.get("type") == "dir" else "cdrom" if disk.get("device") == "cdrom" else "disk"
            writable = role != "cdrom" and disk.find("readonly") is None and disk.find("transient") is None
            shareable = disk.find("shareable") is not None
            media = [Medium(vm, path, role, get_attribute(disk, "driver", "type"), writable, shareable)]
            for image in select_elements(disk, "backingStore/descendant-or-self::backingStore | source/dataStore"):
                if path := _locate_source(image):
                    is_written = writable and image.tag == "dataStore"
                    media.append(Medium(vm, path, role, get_attribute(image, "format", "type"), is_written, shareable))
            yield make_storage_claim(disk, *media, optional=_get_source(disk, "startupPolicy") == "optional")


def _locate_source(parent: Element) -> str:
    """Return the Medium.path of `parent`'s <source>, or "" if it has none."""
    if path := _get_source(parent, "file", "dev", "dir"):
        return path
    if volume := _get_source(parent, "volume"):
        return f"volume://{_get_source(parent, 'pool')}/{volume}"
    if not (protocol := _get_source(parent, "protocol")):
        return ""
    name, server = _get_source(parent, "name").lstrip("/"), ""
    if protocol == "iscsi":
        name += "" if "/" in name else "/0"
    # An IQN is global, and one Ceph cluster has many monitors, so the server does not identify those images.
    elif protocol != "rbd" and (host := parent.find("source/host")) is not None:
        port = host.get("port", "10809") if protocol == "nbd" and host.get("name") else None
        server = ":".join(filter(None, (host.get("name", "").lower() or host.get("socket"), port)))
    return f"{protocol}://{server}/{name}"


def _read_hostdev(vm: str, hostdev: Element) -> Iterator[Claim]:
    def claim_disk(path: str) -> Claim:
        writable, shareable = hostdev.find("readonly") is None, hostdev.find("shareable") is not None
        return make_storage_claim(hostdev, Medium(vm, path, "disk", "raw", writable, shareable))

    match hostdev.get("type"):
        case "pci":
            yield from _read_pci_address(hostdev)
        case "usb":
            yield from _read_usb_source(hostdev)
        case "mdev":
            uuid = get_attribute(hostdev, "source/address", "uuid") or ""
            yield Claim("mdev", uuid.replace("-", "").lower(), hostdev)
        case "scsi" if _get_source(hostdev, "protocol") == "iscsi":
            yield claim_disk(_locate_source(hostdev))
        case "scsi":
            adapter = (get_attribute(hostdev, "source/adapter", "name") or "").removeprefix("scsi_host")
            numbers = _read_numbers(hostdev, "source/address", "bus", "target", "unit")
            yield claim_disk(f"scsi://{':'.join((adapter, *map(str, numbers)))}")
        case "scsi_host":
            yield claim_disk(f"vhost-scsi://{_get_source(hostdev, 'wwpn').lower()}")
        case "storage" if path := hostdev.findtext("source/block"):
            yield claim_disk(path.strip())
        case "misc":
            yield from make_device_claims(hostdev, hostdev.findtext("source/char"))
        case "net" if port := hostdev.findtext("source/interface"):
            yield Claim("port", port.strip(), hostdev)


def _read_interface(interface: Element) -> Iterator[Claim]:
    match interface.get("type"):
        case "hostdev" if interface.find("source/vendor") is not None or select_elements(
            interface, "source/*[@type='usb']"
        ):
            yield from _read_usb_source(interface)
        case "hostdev":
            yield from _read_pci_address(interface)
        case "direct":
            is_exclusive = _get_source(interface, "mode") == "passthrough"
            yield Claim("port" if is_exclusive else "macvtap", _get_source(interface, "dev"), interface)
        case "network":
            yield Claim("network", _get_source(interface, "network"), interface)
        case "vhostuser":
            yield Claim("vhost-user", _get_source(interface, "path"), interface)
        case "vdpa":
            yield from make_device_claims(interface, _get_source(interface, "dev"))


def _read_filesystem(vm: str, filesystem: Element) -> Iterator[Claim]:
    if get_attribute(filesystem, "driver", "type") == "virtiofs":
        yield Claim("vhost-user", _get_source(filesystem, "socket"), filesystem)
    if path := _locate_source(filesystem):
        role = "directory" if _get_source(filesystem, "dir") else "disk"
        yield make_storage_claim(filesystem, Medium(vm, path, role, None, filesystem.find("readonly") is None))


def _read_display(device: Element) -> Iterator[Claim]:
    if select_elements(device, _OPENGL):
        yield Claim("gpu", str(device.xpath("string(.//@rendernode)")), device)
    if get_attribute(device, "driver", "name") == "vhostuser":
        yield Claim("vhost-user", "", device)
    if get_attribute(device, "model", "blob") == "on":
        yield Claim("udmabuf", "", device)


def format_pci_address(address: Element) -> str | None:
    """Format an <address> as 0000:03:00.0. None if it is invalid."""
    numbers = _read_numbers(address, ".", "domain", "bus", "slot", "function")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers) if numbers else None


def _read_pci_address(device: Element) -> Iterator[Claim]:
    for address in filter(None, map(format_pci_address, device.findall("source/address"))):
        yield Claim("pci", address, device)


def _read_usb_source(device: Element) -> Iterator[Claim]:
    """Prefer the address only if the device has no ID: libvirt adds an address to each device of a running domain."""
    ids = [*_read_numbers(device, "source/vendor", "id"), *_read_numbers(device, "source/product", "id")]
    optional = _get_source(device, "startupPolicy") == "optional"
    if len(ids) == 2:
        yield Claim("usb", "{:04x}:{:04x}".format(*ids), device, optional=optional)
    elif numbers := _read_numbers(device, "source/address", "bus", "device"):
        port = get_attribute(device, "source/address", "port")
        yield Claim("usb", f"{numbers[0]}-{port}" if port else "{}/{}".format(*numbers), device, optional=optional)


def _get_source(device: Element, *names: str) -> str:
    """Return the first of the attributes `names` that `device`'s <source> has, or ""."""
    return next(filter(None, (get_attribute(device, "source", name) for name in names)), "")


def _read_numbers(device: Element, path: str, *names: str) -> list[int]:
    """An absent attribute is 0. Returns [] if the element is absent or invalid, which libvirt will refuse."""
    element = device.find(path)
    parsed = [] if element is None else [parse_number(element.get(name) or "0") for name in names]
    return [] if None in parsed else [number for number in parsed if number is not None]
