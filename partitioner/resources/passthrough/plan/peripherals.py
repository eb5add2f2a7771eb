"""The host's GPUs, PCI cards and USB devices that are passed through to a guest."""

from partitioner.machine.facts import Machine
from partitioner.model.claims import list_claims
from partitioner.model.domain_devices import find_usb_devices, is_usb_port, list_pci_addresses, make_usb_hostdev
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.xml import Element, parse_domain
from partitioner.resources.common.layout import Device, Layout, PassedDevice, Planned
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.passthrough.settings import USB_DEVICE

_DISPLAY_CLASS, _SOUND_CLASS = "03", "0403"
_INTEGRATED_GPU = "0000:00:02"


def plan_peripherals(layout: Layout) -> Planned:
    for name, vm_spec in layout.spec.vms.items():
        base = parse_domain(vm_spec.base_xml)
        yield from _plan_pci(layout, name, base)
        for claim in list_claims(base, "gpu", "mdev") if layout.realtime else ():
            # The XML does not name a mediated device's parent. On x86 that is nearly always a GPU.
            device = f"mediated device {claim.id}" if claim.kind == "mdev" else claim.id or "OpenGL on the host"
            yield _warn_of_gpu(f"vm.{name}.template", device, uses_vfio=claim.kind == "mdev")
        present = find_usb_devices(base)
        for usb_id in vm_spec.hardware.usb:
            # libvirt cannot select a port, so the `usb` setting hot-plugs that device when the VM has started.
            if usb_id not in present and not is_usb_port(usb_id):
                yield Device(name, make_usb_hostdev(usb_id))
            reason = f"this USB device is attached to {name}, also after it is plugged in again"
            yield make_scalar_setting(
                USB_DEVICE, f"usb:{usb_id}", usb_id, reason, "device", phase="vm-started", vm=name
            )


def enable_usb_controller(domain: Element, has_usb_devices: bool) -> None:
    """Replace a USB controller of model `none` with xHCI if a device needs it."""
    if has_usb_devices or find_usb_devices(domain) or domain.find("devices/*[@bus='usb']") is not None:
        for controller in domain.findall("devices/controller[@type='usb'][@model='none']"):
            controller.attrib.update({"model": "qemu-xhci", "ports": "15"})


def _plan_pci(layout: Layout, name: str, base: Element) -> Planned:
    machine, hardware = layout.machine, layout.spec.vms[name].hardware
    classes = {device.address: device.class_code or "" for device in machine.pci}
    claims = dict.fromkeys(hardware.pci, "pci")
    if hardware.gpu:
        claims |= dict.fromkeys((hardware.gpu, *_find_audio_functions(machine, hardware.gpu)), "gpu")
        if (found := classes.get(hardware.gpu)) and not found.startswith(_DISPLAY_CLASS):
            message = f"vm.{name}.gpu: {hardware.gpu} is not a display adapter"
            yield make_error("device-not-gpu", message, "see `lspci -D`; other devices go under `pci`")
    for address in list_pci_addresses(base):
        claims.setdefault(address, "template")
    for address, key in claims.items():
        yield PassedDevice(f"vm.{name}.{key}", address, name, may_be_absent=key == "template")
        if layout.realtime and (address == hardware.gpu or _is_gpu(classes, address)):
            yield _warn_of_gpu(f"vm.{name}.{key}", address, uses_vfio=True)


def _is_gpu(classes: dict[str, str], address: str) -> bool:
    """An absent function counts if it can be a GPU's virtual function: same slot, or same bus except on bus 0."""
    if address in classes:
        return classes[address].startswith(_DISPLAY_CLASS)
    bus, slot = address.rpartition(":")[0], address.rpartition(".")[0]
    gpus = [other for other, class_code in classes.items() if class_code.startswith(_DISPLAY_CLASS)]
    return slot == _INTEGRATED_GPU or any(gpu.startswith(slot if bus.endswith(":00") else bus) for gpu in gpus)


def _warn_of_gpu(key: str, device: str, uses_vfio: bool) -> Finding:
    message = f"{key}: a GPU ({device}) shares the cache, the memory bus and the power budget with the loops"
    remedy = "run `rtpart measure` while the guest draws its heaviest screen"
    if uses_vfio:
        message += ". If its IOMMU cannot force snooping, the guest's WBINVD flushes the L3 despite any cache mask"
        remedy += ", and across a reboot of that guest"
    return make_warning("gpu-interference", message, remedy)


def _find_audio_functions(machine: Machine, gpu: str) -> list[str]:
    """Return the HDMI audio function of `gpu`. An APU's later functions are the host's USB and audio."""
    sound = f"{gpu.removesuffix('.0')}.1"
    return [device.address for device in machine.pci if (device.address, device.class_code) == (sound, _SOUND_CLASS)]
