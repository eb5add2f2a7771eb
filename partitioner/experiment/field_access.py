"""Finding the guest images that an experiment would start with a path to real equipment."""

from collections.abc import Iterator

from partitioner.experiment.design import Arm
from partitioner.model.claims import list_claims
from partitioner.model.finding import Finding, make_error
from partitioner.model.plan import Plan
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.spec.types import Spec


def check_field_access(arm: Arm, plan: Plan) -> Iterator[Finding]:
    """Yield an error for each user image that `arm` would start with a field connection.

    The built-in guest runs none of the user's software, and a bare-metal arm starts no VM.
    """
    if arm.spec is None or arm.request.bare_metal:
        return
    for name, vm in arm.spec.vms.items():
        if not vm.builtin and (connections := list(_list_connections(arm.spec, plan, name))):
            message = (
                f"the experiment would start and stop {name}'s own image, unattended and also without isolation,"
                f" while it can reach equipment through {', '.join(connections)}"
            )
            remedy = (
                "remove those from the experiment's spec; or make the equipment safe,"
                " and add `allow_field_ports = true` to the experiment"
            )
            yield make_error("field-ports-not-allowed", message, remedy)


def _list_connections(spec: Spec, plan: Plan, name: str) -> Iterator[str]:
    """Yield the field connections of VM `name`. A best-effort VM's devices, such as its GPU, are excluded."""
    yield from (f"nic.{nic_name}" for nic_name, nic in spec.nics.items() if name == nic.vm or name in nic.attach)
    if not spec.vms[name].realtime:
        return
    for network_name, network in spec.networks.items():
        if name in network.vms and network.mode in ("nat", "bridge"):
            yield f"network.{network_name}"
    if parse_domain(spec.vms[name].base_xml).find("devices/interface") is not None:
        yield "an <interface> of its template"
    for claim in list_claims(parse_domain(get_domain_xml(plan)[name]), "pci", "usb", "port", "device", "unknown"):
        yield f"{claim.id} ({claim.kind})"
