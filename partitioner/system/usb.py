"""The USB devices that are plugged in."""

from partitioner.system.host import System

USB = "/sys/bus/usb/devices"


def find_usb_ports(system: System, usb_id: str) -> list[str]:
    """Return the ports of the devices that match `usb_id`: VENDOR:PRODUCT, BUS/DEVICE, or a port such as 1-2.3."""
    ports = (port for port in system.list_directory(USB) if system.exists(f"{USB}/{port}/idVendor"))
    return [
        port for port in ports if usb_id in (port, _read_id(system, port), "/".join(read_usb_address(system, port)))
    ]


def read_usb_address(system: System, port: str) -> tuple[str, str]:
    """Return the bus number and the device number, which changes each time that the device is plugged in."""
    return system.read_text(f"{USB}/{port}/busnum") or "", system.read_text(f"{USB}/{port}/devnum") or ""


def _read_id(system: System, port: str) -> str:
    return ":".join(system.read_text(f"{USB}/{port}/{file}") or "" for file in ("idVendor", "idProduct"))
