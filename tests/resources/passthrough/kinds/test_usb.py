import shutil

import pytest
from lxml import etree

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.model.finding import CheckFailed, Refused
from partitioner.model.xml import format_domain, parse_domain
from partitioner.resources.storage.kinds import storage
from partitioner.system.usb import USB
from partitioner.system.vms.hypervisor import Hypervisor
from tests.support.domains import write_template
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, get_failure_codes, make_best_effort_vm, make_spec

DONGLE = make_spec({"hmi": make_best_effort_vm(disk="/dev/sdb", usb=["0529:0001"])})


def add_usb_device(host, port, number=5, product="0001", device_class="ff"):
    files = {"idVendor": "0529", "idProduct": product, "busnum": 1, "devnum": number, "bDeviceClass": device_class}
    for name, text in files.items():
        host.put_file(f"{USB}/{port}/{name}", text)


@pytest.mark.parametrize(
    ("devices", "code"),
    [
        ([{"product": "0002"}], "device-unknown"),
        ([{}, {}], "device-identity-changed"),
        ([{"device_class": "09"}], "device-is-hub"),
    ],
)
def test_apply_refuses_absent_ambiguous_or_hub_usb_device(tmp_path, devices, code):
    host = ModelHost(tmp_path)
    for number, device in enumerate(devices):
        add_usb_device(host, f"1-{number}", **device)
    with pytest.raises(Refused) as caught:
        apply_plan(host, DONGLE, "spec.toml")
    assert get_codes(caught.value) == [code]


def test_unplugged_usb_device_fails_audit_and_is_reattached(tmp_path, monkeypatch):
    host, device_numbers, live_xml = ModelHost(tmp_path), [5], Hypervisor.get_live_xml
    add_usb_device(host, "1-2")
    host.start_vm(apply_plan(host, DONGLE, "spec.toml").generation.plan, "hmi")

    def add_address(libvirt, name):
        return live_xml(libvirt, name).replace("<product ", f"<address bus='1' device='{device_numbers[0]}'/><product ")

    monkeypatch.setattr(Hypervisor, "get_live_xml", add_address)
    monkeypatch.setattr(Hypervisor, "detach_device", lambda *_: device_numbers.clear())
    monkeypatch.setattr(
        Hypervisor, "attach_device", lambda *_: device_numbers.append(host.read_text(f"{USB}/1-3/devnum"))
    )
    assert audit_host(host).ok
    shutil.rmtree(host.resolve_path(f"{USB}/1-2"))
    assert get_codes(reconcile_partition(host)[1])[0] == get_codes(audit_host(host))[0] == "device-unknown"
    add_usb_device(host, "1-3", 6)
    assert get_codes(audit_host(host)) == ["device-identity-changed"]
    reconcile_partition(host)
    assert (device_numbers, audit_host(host).ok) == (["6"], True)


def test_identical_devices_go_to_their_vms_by_port_and_follow_a_replug(tmp_path, monkeypatch):
    host, attached, live_xml = ModelHost(tmp_path), {}, Hypervisor.get_live_xml
    add_usb_device(host, "1-2", 5)
    add_usb_device(host, "1-3.1", 6)
    vms = {"a": make_best_effort_vm(disk="/dev/sdb", usb="1-2"), "b": make_best_effort_vm(disk="/dev/sdc", usb="1-3.1")}
    plan = apply_plan(host, make_spec(vms), "spec.toml").generation.plan

    def get_live_xml(libvirt, name):
        domain = parse_domain(live_xml(libvirt, name))
        assert domain.xpath("devices/controller[@type='usb']/@model") == ["qemu-xhci"]
        domain.find("devices").extend([etree.fromstring(attached[name])] if name in attached else [])
        return format_domain(domain)

    def reconcile_and_get_numbers():
        reconcile_partition(host)
        assert get_codes(audit_host(host)) == []
        return [etree.fromstring(attached[name]).find("source/address").get("device") for name in vms]

    for name in vms:
        host.start_vm(plan, name)
    monkeypatch.setattr(Hypervisor, "get_live_xml", get_live_xml)
    monkeypatch.setattr(Hypervisor, "detach_device", lambda _, name, xml: attached.pop(name))
    monkeypatch.setattr(Hypervisor, "attach_device", lambda _, name, xml: attached.setdefault(name, xml))
    assert reconcile_and_get_numbers() == ["5", "6"]
    add_usb_device(host, "1-2", 7)
    assert get_codes(audit_host(host)) == ["device-identity-changed"]
    assert reconcile_and_get_numbers() == ["7", "6"]


def test_device_selected_by_port_and_by_id_is_assigned_twice(tmp_path):
    host = ModelHost(tmp_path)
    add_usb_device(host, "1-2")
    vms = {"a": make_best_effort_vm(usb="1-2"), "b": make_best_effort_vm(usb="0529:0001")}
    assert get_failure_codes(CheckFailed, apply_plan, host, make_spec(vms), "spec.toml")[0] == "device-assigned-twice"


def test_template_cannot_take_usb_device_that_carries_host_disk(tmp_path, monkeypatch):
    host = ModelHost(tmp_path / "host")
    add_usb_device(host, "1-2")
    host.resolve_path("/sys/block").mkdir(exist_ok=True)
    host.resolve_path("/sys/block/sdd").symlink_to("../devices/usb1/1-2/1-2:1.0/host6/block/sdd")
    monkeypatch.setattr(storage, "is_claimed", lambda _, path: path == "/dev/sdd")
    vm = make_best_effort_vm(
        template=write_template(
            tmp_path, "<hostdev type='usb'><source><address bus='1' device='5'/></source></hostdev>"
        )
    )
    assert get_failure_codes(Refused, apply_plan, host, make_spec({"hmi": vm}), "spec.toml") == ["disk-in-use"]
