"""The claims of <qemu:commandline> and <qemu:override>, which libvirt passes to QEMU without interpreting them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from partitioner.model.claims.base import Claim, Medium, make_device_claims, make_storage_claim, normalise_path
from partitioner.model.xml import QEMU, Element, parse_number

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]+):)?([0-9a-f]+):([0-9a-f]+)\.([0-7])")
_DISK_OPTIONS = ("hda", "hdb", "hdc", "hdd", "fda", "fdb", "sd", "mtdblock", "pflash", "cdrom")
_TRUE = ("on", "yes", "true", "y")
Properties = dict[str, str]


def list_qemu_options(command_line: Element) -> Iterator[tuple[str, str]]:
    """Yield each option without its dashes, and its value or ""."""
    arguments = [argument.get("value", "") for argument in command_line.findall(f"{{{QEMU}}}arg")]
    for index, argument in enumerate(arguments):
        if argument.startswith("-"):
            value = "".join(arguments[index + 1 : index + 2])
            yield argument.lstrip("-"), "" if value.startswith("-") else value


def read_command_line_claims(vm: str, command_line: Element) -> Iterator[Claim]:
    for option, value in list_qemu_options(command_line):
        if option == "set":
            group, _, assignment = value.partition(".")
            option, value = group, assignment.partition(".")[2]
        if option in _DISK_OPTIONS:
            properties = {"file": value, "media": "cdrom" if option == "cdrom" else "disk"}
            yield from _read_drive(vm, command_line, properties)
        elif option in ("serial", "parallel") and value.startswith("/dev/"):
            yield from make_device_claims(command_line, value)
        elif option == "readconfig":
            yield Claim("unknown", f"-{option} {value}", command_line)
        else:
            yield from _read_option(vm, command_line, option, _parse_properties(value))


def read_override_claims(override: Element) -> Iterator[Claim]:
    for frontend in override.iter(f"{{{QEMU}}}frontend"):
        properties = {node.get("name", ""): node.get("value", "") for node in frontend.iter(f"{{{QEMU}}}property")}
        yield from _read_device(override, properties)


def _parse_properties(value: str) -> Properties:
    """Parse JSON or QEMU's key=value syntax, in which ",," is a comma. A leading value with no key is the `driver`."""
    if value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return dict(_flatten_json(json.loads(value)))
    properties: Properties = {}
    for index, item in enumerate(re.findall(r"(?:[^,]|,,)+", value)):
        key, separator, text = item.replace(",,", ",").partition("=")
        properties |= {key: text} if separator else {key: "on"} if index else {"driver": key}
    return properties


def _flatten_json(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _flatten_json(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _read_option(vm: str, element: Element, option: str, properties: Properties) -> Iterator[Claim]:
    driver = properties.get("driver") or properties.get("qom-type") or properties.get("type", "")
    match option:
        case "device" | "global":
            yield from _read_device(element, properties)
        case "drive":
            yield from _read_drive(vm, element, properties)
        case "blockdev":
            # Here `file` names another node.
            yield from _read_drive(vm, element, {key: value for key, value in properties.items() if key != "file"})
        case "fsdev" | "virtfs" if path := properties.get("path"):
            yield make_storage_claim(element, Medium(vm, path, "directory", None, not _is_read_only(properties)))
        case "display" | "spice" if driver == "egl-headless" or properties.get("gl", "off") != "off":
            yield Claim("gpu", properties.get("rendernode", ""), element)
        case "object" if driver == "memory-backend-file":
            yield Claim("shmem", normalise_path(properties.get("mem-path", "")), element)
        case "object":
            yield from make_device_claims(element, properties.get("evdev"))
        case "chardev" | "tpmdev" if driver in ("serial", "tty", "parallel", "parport", "passthrough"):
            yield from make_device_claims(element, properties.get("path"))
        case "netdev" | "nic" if driver == "vhost-user":
            yield Claim("vhost-user", "", element)
        case "netdev" | "nic" if driver == "af-xdp":
            yield Claim("port", properties.get("ifname", ""), element)
        case "netdev" | "nic":
            yield from make_device_claims(element, properties.get("vhostdev"))


def _read_device(element: Element, properties: Properties) -> Iterator[Claim]:
    driver = properties.get("driver", "")
    source = (properties.get("host") or properties.get("sysfsdev", "")).rstrip("/").rpartition("/")[2].lower()
    if match := _PCI_ADDRESS.fullmatch(source):
        numbers = (int(part or "0", 16) for part in match.groups())
        yield Claim("pci", "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers), element)
    elif "sysfsdev" in properties:
        yield Claim("mdev", source.replace("-", ""), element)
    elif driver == "usb-host":
        yield _read_usb_host(element, properties)
    elif driver.startswith("vfio-"):
        yield Claim("unknown", f"-device {driver}", element)
    if re.search(r"-(gl|rutabaga)\b|^vhost-user-(gpu|vga)", driver) or properties.get("virgl") in _TRUE:
        yield Claim("gpu", "", element)
    if driver.startswith("vhost-user-"):
        yield Claim("vhost-user", "", element)
    if properties.get("blob") in _TRUE:
        yield Claim("udmabuf", "", element)
    yield from make_device_claims(element, properties.get("evdev"))


def _read_usb_host(element: Element, properties: Properties) -> Claim:
    keys = ("vendorid", "productid", "hostbus", "hostaddr")
    vendor, product, bus, number = (parse_number(properties.get(key, "")) for key in keys)
    if match := re.fullmatch(r"/dev/bus/usb/(\d+)/(\d+)", properties.get("hostdevice", "")):
        bus, number = map(int, match.groups())
    if bus and "hostport" in properties:
        return Claim("usb", f"{bus}-{properties['hostport']}", element, optional=True)
    if bus and number:
        return Claim("usb", f"{bus}/{number}", element, optional=True)
    if vendor and product:
        return Claim("usb", f"{vendor:04x}:{product:04x}", element, optional=True)
    return Claim("unknown", "-device usb-host", element)


def _read_drive(vm: str, element: Element, properties: Properties) -> Iterator[Claim]:
    role = "cdrom" if properties.get("media") == "cdrom" else "disk"
    writable = role == "disk" and not _is_read_only(properties) and properties.get("snapshot") not in _TRUE
    for key, value in properties.items():
        if value and (key == "file" or key.rpartition(".")[2] == "filename"):
            if protocol := re.match(r"([\w+-]+):(//)?(.*)", value):
                value = f"{protocol[1]}://{'/' * (protocol[1] == 'rbd')}{protocol[3]}"
            is_top = not key.startswith("backing.")
            image_format = "qcow2" if is_top and "qcow2" in map(properties.get, ("format", "driver")) else None
            yield make_storage_claim(element, Medium(vm, value, role, image_format, writable and is_top))
        elif key.rpartition(".")[2] == "driver" and value in ("nbd", "rbd", "iscsi", "gluster", "nfs", "ssh", "nvme"):
            yield Claim("unknown", f"a block device with driver={value}", element)


def _is_read_only(properties: Properties) -> bool:
    return any(properties.get(key) in _TRUE for key in ("readonly", "read-only"))
