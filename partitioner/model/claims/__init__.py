"""The inventory of a domain's claims: each host device, GPU, storage and shared memory that its XML uses.

Guards read this inventory and do not search the XML themselves.
"""

from partitioner.model.claims.base import Claim, ClaimKind
from partitioner.model.claims.devices import read_device_claims, read_nvram_claims
from partitioner.model.xml import QEMU, Element, select_elements
lazy from partitioner.model.claims.command_line import read_command_line_claims, read_override_claims


def list_claims(domain: Element, *kinds: ClaimKind) -> list[Claim]:
    """Return the claims of `kinds`, or all claims if no kind is given."""
    vm = domain.findtext("name") or ""
    claims = [claim for device in select_elements(domain, "devices/*") for claim in read_device_claims(vm, device)]
    for nvram in domain.findall("os/nvram"):
        claims += read_nvram_claims(vm, nvram)
    for command_line in domain.findall(f"{{{QEMU}}}commandline"):
        claims += read_command_line_claims(vm, command_line)
    for override in domain.findall(f"{{{QEMU}}}override"):
        claims += read_override_claims(override)
    return [claim for claim in claims if not kinds or claim.kind in kinds]


def list_claim_ids(domain: Element, kind: ClaimKind) -> list[str]:
    return list(dict.fromkeys(claim.id for claim in list_claims(domain, kind)))


def is_qemu_option(claim: Claim) -> bool:
    """Whether the claim bypasses libvirt, which then neither prepares the resource nor grants access to it."""
    return str(claim.element.tag).startswith(f"{{{QEMU}}}")
