from collections import Counter
from pathlib import Path

import pytest
from lxml import etree

from partitioner.model.xml import make_element, parse_domain, remove_elements
from partitioner.planning import planner
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.layout import Device
from partitioner.system.paths import get_shipped_path
from tests.support.data import DATA, PROJECT
from tests.support.domains import (
    DOMAIN_MACHINE,
    assert_libvirt_accepts,
    define_planned_domain,
    load_schema,
    plan_domain_xml,
)
from tests.support.golden import assert_golden
from tests.support.machines import make_machine
from tests.support.specs import get_codes, make_best_effort_vm, make_realtime_vm, plan_spec

CASES = {
    "realtime": make_realtime_vm(cores=2),
    "realtime-shared": make_realtime_vm(housekeeping="shared", agent=False, disk="/dev/sdb"),
    "realtime-cpu-pm": make_realtime_vm(guest_idle="cpu-pm", memory="2GiB", hugepages="1GiB"),
    "best-effort": make_best_effort_vm(cores=2),
    "best-effort-huge-pages": make_best_effort_vm(hugepages="2MiB"),
    "best-effort-shared": make_best_effort_vm(cores="shared", vcpus=3, disk="/srv/hmi.qcow2"),
    "windows": make_best_effort_vm(
        os="windows", memory="4GiB", disk="/srv/hmi.qcow2", iso="/srv/win11.iso", usb="0eef:0001"
    ),
}


@pytest.mark.parametrize("path", sorted(get_shipped_path("vm-templates").glob("*.xml")), ids=lambda path: path.name)
def test_shipped_template_is_valid_libvirt_xml(path):
    assert assert_libvirt_accepts(path.read_text()).findtext("name") == path.stem


@pytest.mark.parametrize("name", CASES)
def test_domain_xml_matches_golden_file_and_libvirt_accepts_it(name):
    xml = plan_domain_xml(CASES[name])
    assert_libvirt_accepts(xml)
    assert_golden(PROJECT / "tests" / "golden" / f"{name}.xml", xml.encode())


def test_realtime_domain_follows_libvirt_guidance():
    domain = assert_libvirt_accepts(plan_domain_xml(make_realtime_vm()))
    for path in (
        "cputune/vcpupin[@vcpu='0'][@cpuset='4']",
        "cputune/vcpupin[@vcpu='1'][@cpuset='5']",
        "cputune/vcpusched[@vcpus='1'][@scheduler='fifo']",
        "cputune/emulatorpin[@cpuset='0-3,6-9']",
        "memoryBacking/hugepages/page",
        "memoryBacking/locked",
        "memoryBacking/nosharepages",
        "numatune/memory[@mode='strict'][@nodeset='0']",
        "cpu[@mode='host-passthrough']/feature[@name='tsc-deadline']",
        "cpu/topology[@threads='1']",
        "features/pmu[@state='off']",
        "devices/memballoon[@model='none']",
        "devices/controller[@type='usb'][@model='none']",
    ):
        assert domain.find(path) is not None, path


def test_windows_gets_uefi_tpm_enlightenments_and_supported_devices():
    domain = define_planned_domain(CASES["windows"], network={"link": {"vms": ["vm"]}})
    for path in (
        "os[@firmware='efi']/firmware/feature[@name='secure-boot'][@enabled='yes']",
        "devices/tpm/backend[@version='2.0'][@persistent_state='yes']",
        "features/hyperv[vpindex][synic]/stimer",
        "clock/timer[@name='hypervclock'][@present='yes']",
        "devices/interface/model[@type='e1000e']",
    ):
        assert domain.find(path) is not None, path
    assert domain.xpath("devices//*[@bus='virtio' or @type='virtio']") == []
    assert get_codes(plan_spec(DOMAIN_MACHINE, {"vm": CASES["windows"] | {"memory": "2GiB"}})) == [
        "windows-requirements"
    ]


def test_names_and_paths_stay_text():
    text = """a&b <c>"d' ]]> ü"""
    domain = assert_libvirt_accepts(plan_domain_xml(make_realtime_vm(disk=f"/srv/{text}.img"), name=text))
    assert domain.findtext("title") == f"{text}: vm"
    assert domain.find("devices/disk/source").get("file") == f"/srv/{text}.img"


def test_planned_device_replaces_template_device_in_one_vm(monkeypatch):
    def plan_device(layout):
        yield Device("plc", make_element("controller", type="usb", model="qemu-xhci"), "controller[@type='usb']")

    monkeypatch.setattr(planner, "_AFTER_DOMAINS", (plan_device,))
    models = {
        name: parse_domain(xml).xpath("devices/controller[@type='usb']/@model")
        for name, xml in get_domain_xml(plan_spec(DOMAIN_MACHINE)).items()
    }
    assert models == {"plc": ["qemu-xhci"], "hmi": ["none"]}


def test_vcpu_count_is_capped_at_addressable_limit():
    assert parse_domain(plan_domain_xml(make_best_effort_vm(), make_machine(256, smt=True))).findtext("vcpu") == "255"


def test_template_keeps_unmanaged_elements(tmp_path):
    template = tmp_path / "mine.xml"
    template.write_bytes(
        b"\xef\xbb\xbf\r\n<?xml version='1.0' encoding='UTF-8'?>\r\n<domain type='kvm' id='4'><name>old</name>"
        b"<uuid>11111111-2222-3333-4444-555555555555</uuid><!-- mine --><memory>1</memory><iothreads>2</iothreads>"
        b"<memoryBacking><access mode='shared'/></memoryBacking><os><type arch='x86_64'>hvm</type></os>"
        b"<devices><sound model='ich9'/></devices></domain>"
    )
    result = plan_spec(DOMAIN_MACHINE, {"vm": make_realtime_vm(template=str(template))})
    assert get_codes(result) == ["template-identity", "template-replaced", "template-not-realtime"]
    assert "<!-- mine -->" in get_domain_xml(result)["vm"]
    domain = assert_libvirt_accepts(get_domain_xml(result)["vm"])
    assert domain.findtext("uuid") == "11111111-2222-3333-4444-555555555555"
    assert len(domain.findall("cputune/iothreadpin")) == 2
    assert None not in (domain.find("devices/sound"), domain.find("memoryBacking/access"))


@pytest.mark.parametrize("path", sorted(DATA.glob("domains/*.xml")), ids=lambda path: path.name)
@pytest.mark.parametrize("role", [make_realtime_vm, make_best_effort_vm])
def test_real_domains_keep_their_devices_and_stay_valid(path: Path, role):
    def list_devices(domain):
        return [
            etree.canonicalize(element, strip_text=True) for element in domain.xpath("devices/*[not(self::memballoon)]")
        ]

    original, planned = (
        parse_domain(path.read_text()),
        parse_domain(plan_domain_xml(role(template=str(path), agent=False))),
    )
    assert list_devices(planned) == list_devices(original)
    assert load_schema().validate(planned) or not load_schema().validate(original)


@pytest.mark.parametrize("path", sorted(DATA.glob("domains/*.xml")), ids=lambda path: path.name)
def test_real_domains_lose_only_managed_elements(path: Path):
    def collect_facts(domain):
        """Each element with its path, attributes and text, and each comment."""
        owned = "name vcpu vcpus cputune numatune memory currentMemory maxMemory memoryBacking"
        for part in (*owned.split(), "cpu/topology", "cpu/numa", "devices/memballoon"):
            remove_elements(domain, part)
        return Counter(
            (
                *(str(up.tag) for up in (element, *element.iterancestors())),
                *sorted(element.items()),
                (element.text or "").strip(),
            )
            for element in domain.iterdescendants()
        )

    original, planned = (
        parse_domain(path.read_text()),
        parse_domain(plan_domain_xml(make_realtime_vm(template=str(path)))),
    )
    assert not collect_facts(original) - collect_facts(planned)


@pytest.mark.parametrize("path", sorted(DATA.glob("domains/*.xml")), ids=lambda path: path.name)
def test_real_domains_take_every_key_and_stay_valid(path: Path):
    keys = {"disk": "/srv/a.qcow2", "iso": "/srv/a.iso", "display": True, "usb": "0529:0001", "identity": "box"}
    links = {"network": {"link": {"vms": ["vm"]}}, "shmem": {"io": {"vms": ["vm"], "size": "1M"}}}
    planned = parse_domain(plan_domain_xml(make_best_effort_vm(template=str(path), **keys), **links))
    assert load_schema().validate(planned) or not load_schema().validate(parse_domain(path.read_text()))
    assert not (planned.xpath("os/boot") and planned.xpath("devices/*/boot"))
    assert len(names := planned.xpath("devices/disk/target/@dev")) == len(set(names))
