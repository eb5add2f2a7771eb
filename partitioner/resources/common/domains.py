"""The planned domain XML, which several resources read."""

import re

from partitioner.machine.facts import Nic
from partitioner.model.plan import Plan
from partitioner.model.xml import Element, select_elements
from partitioner.resources.common.settings import DOMAIN
from partitioner.resources.common.values import (
    find_scalar_settings,
)


def get_domain_xml(plan: Plan) -> dict[str, str]:
    """Return the domain XML by VM name."""
    return {setting.vm: xml for setting, xml in find_scalar_settings(plan.settings, DOMAIN) if setting.vm}


def list_host_uses(nic: Nic, domain: Element) -> list[str]:
    """Return `nic.uses` without the macvtap that `domain` itself has on the port while it runs."""
    targets = (re.escape(target.get("dev", "")) for target in select_elements(domain, "devices/interface/target[@dev]"))
    macvtap_use = "is under ({})".format("|".join((r"macvtap\d+", *targets)))
    return [use for use in nic.uses if not re.fullmatch(macvtap_use, use)]
