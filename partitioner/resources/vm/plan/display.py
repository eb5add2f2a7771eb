"""A guest's display, and the address that it listens on."""

from collections.abc import Iterator

from partitioner.model.domain_devices import DISPLAY_SERVERS, is_loopback, list_listen_addresses
from partitioner.model.finding import Finding, make_warning
from partitioner.model.xml import Element, add_element, ensure_element, remove_elements, select_elements
from partitioner.spec.types import VmSpec


def configure_display(domain: Element, name: str, vm_spec: VmSpec) -> Iterator[Finding]:
    devices, display = ensure_element(domain, "devices"), vm_spec.hardware.display
    is_enabled = display is not None and display.listen != "none"
    if is_enabled and not select_elements(domain, DISPLAY_SERVERS):
        add_element(devices, "graphics", type="vnc")
        if devices.find("input[@type='tablet']") is None:
            add_element(devices, "input", type="tablet", bus="usb")
    # A template's server is kept, because its SPICE devices depend on it. Only its address changes.
    for index, server in enumerate(select_elements(domain, DISPLAY_SERVERS) if display else ()):
        assert display
        _set_listen_address(server, display.listen, None if index else display.port)
    # The GRUB of Debian's images hangs at its menu on a machine with no video adapter.
    needs_video = not (vm_spec.builtin or vm_spec.template or vm_spec.hardware.gpu)
    if (is_enabled or needs_video) and devices.find("video") is None:
        add_element(add_element(devices, "video"), "model", type="vga")
    if exposed := [address for address in list_listen_addresses(domain) if not is_loopback(address)]:
        message = f"vm.{name}: the display listens on {', '.join(exposed)}, without authentication"
        remedy = "write `display = true` and connect through SSH, or require TLS in /etc/libvirt/qemu.conf"
        yield make_warning("display-exposed", message, remedy)


def _set_listen_address(server: Element, listen: str, port: int | None) -> None:
    remove_elements(server, "listen")
    on_address = listen not in ("none", "socket")
    for key in ("listen", "socket", *(() if on_address else ("port", "tlsPort", "autoport", "websocket"))):
        server.attrib.pop(key, "")
    if not on_address:
        add_element(server, "listen", type=listen)
        return
    # The address is explicit, because qemu.conf can change the default.
    add_element(server, "listen", type="address", address=listen)
    if port:
        server.attrib.update({"port": str(port), "autoport": "no"})
    elif "port" not in server.attrib:
        server.set("autoport", "yes")
