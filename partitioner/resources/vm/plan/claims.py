"""Guards on the claims of all planned domains together. `passthrough` guards PCI devices, and `storage` disks."""

from collections.abc import Iterator, Mapping

from partitioner.model.claims import is_qemu_option, list_claim_ids, list_claims
from partitioner.model.claims.base import EXCLUSIVE_KINDS
from partitioner.model.finding import Finding, make_error, make_warning, suggest_name
from partitioner.model.xml import QEMU, Element
from partitioner.resources.common.domains import list_host_uses
from partitioner.resources.common.layout import Layout
lazy from partitioner.model.claims.command_line import list_qemu_options

_PARTITION_OPTIONS = ("m", "smp", "numa", "mem-path")
_LABELS = frozendict(
    {"usb": "USB device", "mdev": "mediated device", "port": "network port", "vhost-user": "vhost-user socket"}
)


def check_claims(layout: Layout, domains: Mapping[str, Element]) -> Iterator[Finding]:
    findings = list(_check_exclusive(layout, domains))
    for name, domain in domains.items():
        findings += _check_ports(layout, name, domains)
        findings += _check_shared_memory(layout, name, domain)
        findings += _check_supported(name, domain)
    yield from dict.fromkeys(findings)


def _check_exclusive(layout: Layout, domains: Mapping[str, Element]) -> Iterator[Finding]:
    owners: dict[tuple[str, str], str] = {}
    for name, domain in domains.items():
        claims = [(kind, claim_id) for kind in EXCLUSIVE_KINDS for claim_id in list_claim_ids(domain, kind)]
        claims += (("usb", usb_id) for usb_id in layout.spec.vms[name].hardware.usb)
        for kind, claim_id in claims:
            if claim_id and kind != "pci" and (owner := owners.setdefault((kind, claim_id), name)) != name:
                message = f"vm.{name}: {owner} claims the {_LABELS.get(kind, 'device')} {claim_id} too"
                alternative = ', or select two identical devices by port, as in `usb = "1-2"`' if kind == "usb" else ""
                yield make_error("device-assigned-twice", message, f"keep one of the two{alternative}")


def _check_ports(layout: Layout, name: str, domains: Mapping[str, Element]) -> Iterator[Finding]:
    nics = {nic.name: nic for nic in layout.machine.nics}
    for claim in list_claims(domains[name], "port", "macvtap"):
        nic, key = nics.get(claim.id), f"vm.{name}.template"
        users = [
            f"vm.{other}"
            for other, domain in domains.items()
            if (nic and nic.pci_address in list_claim_ids(domain, "pci"))
            or (claim.kind == "macvtap" and claim.id in list_claim_ids(domain, "port"))
        ]
        if claim.kind == "port":
            users += (f"nic.{port_name}" for port_name, port in layout.ports.items() if port.device == claim.id)
            if nic is None:
                message = f"{key} claims the network port {claim.id}, which this machine does not show"
                yield make_warning("device-unknown", message, suggest_name(claim.id, nics))
            elif uses := list_host_uses(nic, domains[name]):
                message = f"{key}: the host would lose {nic.name}, which {' and '.join(uses)}"
                yield make_error(
                    "nic-is-management",
                    message,
                    "choose another port, or remove it from the host's network configuration",
                )
        if users:
            message = f"{key} uses the network port {claim.id}, which {users[0]} claims too"
            yield make_error("device-assigned-twice", message, "keep one of the two")


def _check_shared_memory(layout: Layout, name: str, domain: Element) -> Iterator[Finding]:
    for region_name, region in layout.spec.shared_memory.items():
        if name not in region.vms and f"/dev/shm/rtpart-{region_name}" in list_claim_ids(domain, "shmem"):
            message = f"vm.{name}.template maps the memory of shmem.{region_name}, whose `vms` does not list {name}"
            yield make_error(
                "device-assigned-twice", message, f"add {name} to shmem.{region_name}.vms, or remove the device"
            )


def _check_supported(name: str, domain: Element) -> Iterator[Finding]:
    key = f"vm.{name}.template"
    for claim in list_claims(domain):
        if claim.kind == "memory":
            message = f"{key}: <memory model='{claim.id}'> needs the memory layout that the plan replaces"
            yield make_error("template-unsupported", message, "remove the device; attach persistent data as a <disk>")
        elif claim.kind == "unknown":
            message = f"{key}: rtpart cannot check which host resources the qemu:arg `{claim.id}` uses"
            yield make_warning("template-qemu-arg", message, "use a libvirt element for that device")
        elif is_qemu_option(claim) and claim.kind in ("pci", "usb", "mdev", "storage", "device"):
            message = f"{key}: a qemu:arg uses {claim.id}, so libvirt neither prepares it nor lets QEMU open it"
            yield make_warning("template-qemu-arg", message, "use a libvirt element, such as <hostdev> or <disk>")
    for command_line in domain.findall(f"{{{QEMU}}}commandline"):
        for option, _ in list_qemu_options(command_line):
            if option in _PARTITION_OPTIONS:
                message = f"{key}: the qemu:arg -{option} would override the planned vCPUs or memory"
                yield make_error(
                    "template-unsupported", message, "remove it, and set `memory`, `cores` or `vcpus` instead"
                )
