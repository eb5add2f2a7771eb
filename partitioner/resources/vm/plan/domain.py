"""Merging a VM's partition into a shipped template or the user's."""

from collections.abc import Iterator, Sequence

from lxml import etree

from partitioner.model.codec import compute_digest
from partitioner.model.finding import Finding, make_warning
from partitioner.model.plan import CHANNEL, VmPlan
from partitioner.model.units import GIB
from partitioner.model.xml import (
    MARK,
    RTPART_NAMESPACE,
    Element,
    add_element,
    ensure_element,
    format_domain,
    parse_domain,
    remove_elements,
)
from partitioner.resources.common.layout import Device, GuestFile, Layout, Planned
from partitioner.resources.common.settings import DOMAIN
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.cpu.plan.pool import Topology
from partitioner.resources.passthrough.plan.peripherals import enable_usb_controller
from partitioner.resources.storage.plan import configure_storage, plan_storage
from partitioner.resources.vm.plan.claims import check_claims
from partitioner.resources.vm.plan.display import configure_display
from partitioner.resources.vm.plan.fw_cfg import add_guest_files
from partitioner.resources.vm.plan.guest_memory import limit_address_bits, plan_hugetlbfs, plan_numa_access
from partitioner.resources.vm.plan.identity import configure_identity, plan_identities
from partitioner.resources.vm.plan.overlay import configure_partition
from partitioner.spec.types import VmSpec
from partitioner.system.paths import GUEST_INITRD, GUEST_KERNEL

_ELEMENT_ORDER = (
    "name",
    "uuid",
    "title",
    "description",
    "metadata",
    "memory",
    "memoryBacking",
    "vcpu",
    "cputune",
    "numatune",
)
_REALTIME_ELEMENTS = frozendict(
    {
        "cpu[@mode='host-passthrough']": '<cpu mode="host-passthrough">',
        "features/pmu[@state='off']": '<pmu state="off"/>',
    }
)


def plan_domains(layout: Layout, devices: Sequence[Device], files: Sequence[GuestFile]) -> Planned:
    topology = Topology(layout.machine)
    domains = {name: parse_domain(layout.spec.vms[name].base_xml) for name in layout.vms}
    yield from plan_hugetlbfs(layout)
    yield from plan_numa_access(layout)
    for name, domain in domains.items():
        vm_spec, vm = layout.spec.vms[name], layout.vms[name]
        if not vm_spec.template:
            _complete_shipped_template(domain, name, vm_spec, vm, layout)
            yield from _check_windows(name, vm_spec, vm)
        replaced = configure_partition(domain, name, layout, topology)
        if vm_spec.pmu:
            ensure_element(domain, "features/pmu").set("state", "on")
        domain.set("type", "kvm")
        domain.attrib.pop("id", "")
        ensure_element(domain, "name").text = name
        yield from configure_identity(domain, name, layout)
        yield from configure_display(domain, name, vm_spec)
        replaced += _attach_devices(domain, [device for device in devices if device.vm == name])
        _configure_devices(domain, vm_spec)
        limit_address_bits(domain, layout.machine.iommu_address_bits)
        add_guest_files(domain, {file.name: file.text for file in files if file.vm == name})
        if vm_spec.template:
            yield from _check_template(name, vm_spec, domain, replaced)
        yield make_scalar_setting(
            DOMAIN, f"domain:{name}", _format_with_digest(domain), f"libvirt's definition of {name}", "vm", vm=name
        )
    yield from check_claims(layout, domains)
    yield from plan_storage(domains)
    yield from plan_identities(layout, domains)


def _attach_devices(domain: Element, devices: Sequence[Device]) -> list[str]:
    """Add `devices` to `domain`, and return the paths of the template's devices that they replace."""
    parent = ensure_element(domain, "devices")
    removed = [element for device in devices if device.replaces for element in remove_elements(parent, device.replaces)]
    parent.extend(device.element for device in devices)
    return list(dict.fromkeys(f"devices/{element.tag!s}" for element in removed))


def _check_template(name: str, vm_spec: VmSpec, domain: Element, replaced: list[str]) -> Iterator[Finding]:
    if replaced:
        message = f"vm.{name}.template: the plan replaces {', '.join(f'<{path}>' for path in replaced)}"
        yield make_warning("template-replaced", message, "set these in the spec, and remove them from the template")
    missing = [example for path, example in _REALTIME_ELEMENTS.items() if domain.find(path) is None]
    missing = [example for example in missing if not (vm_spec.pmu and "pmu" in example)]
    if vm_spec.realtime and missing:
        message = f"vm.{name}.template lacks {' and '.join(missing)}, which libvirt advises for real-time guests"
        yield make_warning("template-not-realtime", message, "add that to the template")


def _check_windows(name: str, vm_spec: VmSpec, vm: VmPlan) -> Iterator[Finding]:
    if vm_spec.hardware.windows and (len(vm.vcpus) < 2 or vm.memory_bytes < 4 * GIB):
        message = f"vm.{name}: Windows 11's installer requires two vCPUs and 4 GiB"
        yield make_warning("windows-requirements", message, "raise `memory`, and `cores` or `vcpus`")


def _complete_shipped_template(domain: Element, name: str, vm_spec: VmSpec, vm: VmPlan, layout: Layout) -> None:
    """Add the elements that depend on the machine or the spec to a shipped template."""
    add_element(domain, "title", f"{layout.spec.name}: {name}")
    add_element(
        ensure_element(domain, "devices/serial"), "log", file=f"/var/log/libvirt/qemu/{name}-console.log", append="on"
    )
    if vm_spec.dedicated_housekeeping:
        add_element(ensure_element(domain, "features/kvm"), "hint-dedicated", state="on")
    if vm_spec.realtime and layout.machine.processor.has("nonstop_tsc") is not False:
        add_element(ensure_element(domain, "cpu"), "feature", policy="require", name="invtsc")
    if vm_spec.hardware.uefi and not vm_spec.hardware.windows:
        # With Secure Boot, an unsigned image would not start, and lockdown would block a signed one's debugfs.
        ensure_element(domain, "os").set("firmware", "efi")
        add_element(ensure_element(domain, "os/firmware"), "feature", enabled="no", name="secure-boot")
    if vm_spec.builtin:
        boot = ensure_element(domain, "os")
        add_element(boot, "kernel", GUEST_KERNEL)
        add_element(boot, "initrd", GUEST_INITRD)
        # It boots sooner without a search for buses that ACPI does not name, and without 31 ports' queues to set up.
        add_element(boot, "cmdline", " ".join(("console=ttyS0 quiet pci=lastbus=0 cryptomgr.notests", *vm.kernel_args)))
        add_element(ensure_element(domain, "devices"), "controller", type="virtio-serial", ports="4")


def _configure_devices(domain: Element, vm_spec: VmSpec) -> None:
    devices = ensure_element(domain, "devices")
    configure_storage(domain, vm_spec)
    enable_usb_controller(domain, bool(vm_spec.hardware.usb))
    remove_elements(devices, f"channel/target[@name='{CHANNEL}']/..")
    if vm_spec.agent:
        add_element(add_element(devices, "channel", type="unix"), "target", type="virtio", name=CHANNEL)
    add_element(devices, "memballoon", model="none")


def _format_with_digest(domain: Element) -> str:
    """Mark `domain` as managed, with a digest that identifies this definition, and return its XML."""
    remove_elements(domain, MARK)
    mark = etree.SubElement(
        ensure_element(domain, "metadata"), f"{{{RTPART_NAMESPACE}}}partition", nsmap={"rtpart": RTPART_NAMESPACE}
    )
    mark.set("name", domain.findtext("name") or "")
    domain[:] = sorted(
        domain,
        key=lambda child: _ELEMENT_ORDER.index(child.tag) if child.tag in _ELEMENT_ORDER else len(_ELEMENT_ORDER),
    )
    mark.set("digest", compute_digest(format_domain(domain)))
    return format_domain(domain)
