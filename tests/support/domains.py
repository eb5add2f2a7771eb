"""Planned domains, validated by libvirt's schema and its test driver."""

from functools import cache

import libvirt
from lxml import etree

from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from tests.support.machines import make_machine
from tests.support.specs import plan_spec

DOMAIN_MACHINE = make_machine(6, smt=True, numbering="offset")


@cache
def load_schema(name="domain"):
    return etree.RelaxNG(file=f"/usr/share/libvirt/schemas/{name}.rng")


def assert_libvirt_accepts(xml):
    load_schema().assertValid(etree.fromstring(xml))
    domain = libvirt.open("test:///default").defineXML(xml)
    try:
        return parse_domain(domain.XMLDesc())
    finally:
        domain.undefine()


def plan_domain_xml(vm, machine=DOMAIN_MACHINE, **top):
    return get_domain_xml(plan_spec(machine, {"vm": vm}, **top))["vm"]


def define_planned_domain(vm, machine=DOMAIN_MACHINE, **top):
    """Return the planned domain of `vm`, after checking that libvirt accepts it."""
    xml = plan_domain_xml(vm, machine, **top)
    assert_libvirt_accepts(xml)
    return parse_domain(xml)


def write_template(directory, devices="", top="", os="", machine="q35"):
    path = directory / "template.xml"
    path.write_text(
        f"<domain type='kvm'><name>mine</name>{top}<os><type arch='x86_64' machine='{machine}'>hvm</type>{os}</os>"
        f"<devices>{devices}</devices></domain>"
    )
    return str(path)
