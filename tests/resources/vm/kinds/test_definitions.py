"""Edits of a managed domain in libvirt: storage is retained, and everything else is drift."""

import os
import struct

import pytest
from lxml import etree

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.registry import get_kind
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.model.xml import add_element, format_domain, parse_domain, remove_elements
from partitioner.resources.passthrough.plan.peripherals import enable_usb_controller
from partitioner.system.vms.hypervisor import Hypervisor, connect_hypervisor
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, get_failure_codes, make_best_effort_vm, make_realtime_vm, make_spec

RECORD = "/var/lib/rtpart/definitions/plc.json"
DATA_DISK = "<disk type='file'><source file='/srv/data.img'/><target dev='vdb' bus='virtio'/></disk>"
DONGLE = "<hostdev mode='subsystem' type='usb'><source><vendor id='0x1234'/><product id='0x1'/></source></hostdev>"


def make_disk_spec(**plc_keys):
    plc = make_realtime_vm(**{"agent": False, "disk": "/srv/base.img"} | plc_keys)
    return make_spec({"plc": plc, "hmi": make_best_effort_vm(disk="/dev/sdc", iso="/srv/setup.iso")})


def apply_spec(host, **plc_keys):
    return apply_plan(host, make_disk_spec(**plc_keys), "spec.toml", accepted=["plc"])


@pytest.fixture
def host(tmp_path):
    host = boot_for_spec(ModelHost(tmp_path / "host"), make_disk_spec())
    for name in ("base.img", "data.img", "other.img", "setup.iso"):
        host.put_file(f"/srv/{name}", name)
    host.plan = apply_spec(host).generation.plan
    return host


def edit_definition(host, edit, name="plc"):
    domain = parse_domain(connect_hypervisor(host).get_definition(name))
    edit(domain)
    connect_hypervisor(host).define_domain(format_domain(domain))


def attach_device(host, xml, name="plc"):
    edit_definition(host, lambda domain: domain.find("devices").append(etree.fromstring(xml)), name)


def set_disk(host, path, image_format="raw"):
    def edit_source(domain):
        domain.find("devices/disk/source").set("file", path)
        domain.find("devices/disk/driver").set("type", image_format)

    edit_definition(host, edit_source)


def create_overlay(host, path="/srv/base.snap", backing="/srv/base.img"):
    """What `virsh snapshot-create-as --disk-only` does."""
    host.resolve_path(path).write_bytes(struct.pack(">4sIQI", b"QFI\xfb", 3, 20, len(backing)) + backing.encode())
    set_disk(host, path, "qcow2")


def inject_drift(host, name="plc"):
    edit_definition(host, lambda domain: setattr(domain.find("on_crash"), "text", "destroy"), name)


def list_disks(host, name="plc"):
    return parse_domain(connect_hypervisor(host).get_definition(name)).xpath("devices/disk/source/@file")


def create_snapshot(host, name):
    connect_hypervisor(host)._find_domain(name).snapshotCreateXML(
        "<domainsnapshot><name>before update</name></domainsnapshot>"
    )


def test_reconcile_follows_chain_of_overlays(host):
    create_overlay(host)
    create_overlay(host, "/srv/base.snap2", "base.snap")
    assert (audit_host(host).ok, get_codes(audit_host(host)), reconcile_partition(host)[1].written) == (
        True,
        ["disk-overlay"],
        (),
    )
    inject_drift(host)
    assert reconcile_partition(host)[1].written == ("domain:plc",)
    assert (list_disks(host), audit_host(host).ok) == (["/srv/base.snap2"], True)
    assert "type='qcow2'" in connect_hypervisor(host).get_definition("plc")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"memory": "1GiB"}, "/srv/base.snap"),
        ({"disk_bus": "sata"}, "/srv/base.snap"),
        ({"disk": "/srv/base.snap", "disk_format": "qcow2"}, "/srv/base.snap"),
        ({"disk": "/srv/other.img"}, "/srv/other.img"),
    ],
)
def test_apply_follows_overlay_unless_spec_names_another_disk(host, keys, expected):
    create_overlay(host)
    apply_spec(host, **keys)
    assert (list_disks(host), audit_host(host).ok) == ([expected], True)


def test_overlay_outlasts_undo_and_undefine(host):
    create_overlay(host)
    undo_plan(host)
    apply_spec(host)
    assert list_disks(host) == ["/srv/base.snap"]
    connect_hypervisor(host).undefine_domain("plc")
    reconcile_partition(host)
    assert (list_disks(host), audit_host(host).ok) == (["/srv/base.snap"], True)


@pytest.mark.parametrize(
    "make_obsolete",
    [
        lambda host: host.remove_file("/srv/base.snap"),
        lambda host: os.utime(host.resolve_path("/srv/base.snap"), (0, 0)),
    ],
)
def test_apply_after_undo_ignores_deleted_or_outdated_overlay(host, make_obsolete):
    create_overlay(host)
    undo_plan(host)
    make_obsolete(host)
    apply_spec(host)
    assert list_disks(host) == ["/srv/base.img"]


def test_rollback_retains_overlay_that_was_created_after_the_snapshot_of_the_setting(host):
    setting = next(setting for setting in host.plan.settings if setting.key == "domain:plc")
    old = get_kind("domain").take_snapshot(host, setting)
    create_overlay(host)
    get_kind("domain").restore_snapshot(host, setting, old)
    assert list_disks(host) == ["/srv/base.snap"]


def test_missing_overlay_is_reported_and_not_replaced_with_base(host):
    create_overlay(host)
    host.remove_file("/srv/base.snap")
    inject_drift(host)
    reconcile_partition(host)
    assert (list_disks(host), "disk-missing" in get_codes(audit_host(host))) == (["/srv/base.snap"], True)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda host: attach_device(host, DATA_DISK), ["/srv/base.img", "/srv/data.img"]),
        (lambda host: set_disk(host, "/srv/other.img"), ["/srv/other.img"]),
        (lambda host: edit_definition(host, lambda domain: remove_elements(domain, "devices/disk")), []),
    ],
)
def test_changed_storage_fails_audit_and_is_never_reverted(host, change, expected):
    change(host)
    assert (audit_host(host).ok, set(get_codes(audit_host(host)))) == (False, {"guest-storage-changed"})
    inject_drift(host)
    changes = reconcile_partition(host)[1]
    assert (changes.written, set(get_codes(changes)), list_disks(host)) == (
        ("domain:plc",),
        {"guest-storage-changed"},
        expected,
    )
    apply_spec(host, memory="1GiB")
    assert (list_disks(host), set(get_codes(audit_host(host)))) == (expected, {"guest-storage-changed"})


def test_audit_passes_when_spec_adopts_replaced_disk(host):
    set_disk(host, "/srv/other.img")
    apply_spec(host, disk="/srv/other.img")
    assert (list_disks(host), get_codes(audit_host(host))) == (["/srv/other.img"], [])


def test_attached_disk_gets_another_target_when_plan_takes_its_name(host):
    attach_device(host, DATA_DISK.replace("vdb", "sda").replace("virtio", "sata"))
    apply_spec(host, iso="/srv/setup.iso")
    assert sorted(list_disks(host)) == ["/srv/base.img", "/srv/data.img", "/srv/setup.iso"]


def test_attached_disk_of_another_vm_is_disk_shared(host):
    attach_device(host, DATA_DISK.replace("data", "base"), "hmi")
    assert "disk-shared" in get_codes(audit_host(host))


def test_added_host_device_fails_audit_and_is_retained(host):
    edit_definition(host, lambda domain: enable_usb_controller(domain, True))
    attach_device(host, DONGLE)
    inject_drift(host)
    reconcile_partition(host)
    assert (get_codes(audit_host(host)), "0x1234" in connect_hypervisor(host).get_definition("plc")) == (
        ["guest-device-added"],
        True,
    )


def test_ejected_medium_stays_ejected_without_finding(host):
    edit_definition(host, lambda domain: remove_elements(domain, "devices/disk[@device='cdrom']/source"), "hmi")
    host.remove_file("/srv/setup.iso")
    inject_drift(host, "hmi")
    reconcile_partition(host)
    assert (list_disks(host, "hmi"), get_codes(audit_host(host))) == ([], [])


def test_audit_fails_when_next_start_would_leave_overlay_of_running_vm(host):
    create_overlay(host)
    host.start_vm(host.plan, "plc")
    set_disk(host, "/srv/base.img")
    assert set(get_codes(audit_host(host))) == {"guest-storage-changed"}


EDITS = {
    "hint-dedicated": lambda domain: remove_elements(domain, "features/kvm/hint-dedicated"),
    "poll-control": lambda domain: remove_elements(domain, "features/kvm/poll-control"),
    "pmu": lambda domain: domain.find("features/pmu").set("state", "on"),
    "cmdline": lambda domain: add_element(domain.find("os"), "cmdline", "quiet"),
    "timer": lambda domain: domain.find("clock/timer[@name='hpet']").set("present", "yes"),
    "feature": lambda domain: remove_elements(domain, "cpu/feature"),
    "quota": lambda domain: add_element(domain.find("cputune"), "quota", 1000),
    "hard_limit": lambda domain: add_element(add_element(domain, "memtune"), "hard_limit", 1 << 20),
}
DEVICE_EDITS = {
    "cache": lambda domain: domain.find("devices/disk/driver").set("cache", "unsafe"),
    "sound": lambda domain: add_element(domain.find("devices"), "sound", model="ich9"),
    "serial": lambda domain: remove_elements(domain, "devices/serial/log"),
}


@pytest.mark.parametrize(
    ("name", "has_baseline"), [*((name, True) for name in EDITS | DEVICE_EDITS), *((name, False) for name in EDITS)]
)
def test_edited_definition_fails_audit_and_is_reverted(host, name, has_baseline):
    original = connect_hypervisor(host).get_definition("plc")
    if not has_baseline:
        host.remove_file(RECORD)
        assert audit_host(host).ok
    edit_definition(host, (EDITS | DEVICE_EDITS)[name])
    (finding,) = audit_host(host).findings
    assert (finding.code, name in finding.message) == ("drift", True)
    reconcile_partition(host)
    assert (connect_hypervisor(host).get_definition("plc"), audit_host(host).ok) == (original, True)


def test_vm_started_from_edited_definition_fails_audit_until_restart(host):
    edit_definition(host, EDITS["pmu"])
    host.start_vm(host.plan, "plc")
    assert reconcile_partition(host)[1].written == ("domain:plc",)
    assert "started from an edited definition" in audit_host(host).findings[0].message
    host.stop_vm("plc")
    assert audit_host(host).ok


def test_default_added_by_libvirt_upgrade_is_not_drift(host, monkeypatch):
    monkeypatch.setattr(Hypervisor, "get_version", lambda _: "99.0.0")
    attach_device(host, "<panic model='isa'/>")
    assert (audit_host(host).ok, reconcile_partition(host)[1].written) == (True, ())
    edit_definition(host, DEVICE_EDITS["sound"])
    assert get_codes(audit_host(host)) == ["drift"]


def test_apply_refuses_to_remove_vm_with_snapshot(host):
    create_snapshot(host, "hmi")
    before = host.capture_state()
    with pytest.raises(Refused) as caught:
        apply_plan(host, make_spec({"plc": make_realtime_vm(agent=False, disk="/srv/base.img")}), "spec.toml")
    (finding,) = caught.value.findings
    assert (finding.code, host.capture_state()) == ("domain-has-snapshots", before)
    assert "virsh snapshot-delete hmi --metadata --snapshotname 'before update'" in finding.remedy


def test_memory_snapshot_of_realtime_vm_is_reported(host):
    create_snapshot(host, "plc")
    assert get_codes(audit_host(host)) == []
    connect_hypervisor(host)._find_domain("plc").snapshotLookupByName("before update").delete()
    for name in ("plc", "hmi"):
        host.start_vm(host.plan, name)
        create_snapshot(host, name)
    assert (audit_host(host).ok, get_codes(audit_host(host))) == (True, ["rt-memory-snapshot"])
    domain = connect_hypervisor(host)._find_domain("plc")
    domain.destroy()
    domain.revertToSnapshot(domain.snapshotLookupByName("before update"))
    assert (audit_host(host).ok, set(get_codes(audit_host(host)))) == (False, {"rt-memory-snapshot"})


def test_undo_refuses_vm_with_snapshot_and_changes_nothing(host):
    create_snapshot(host, "plc")
    before = host.capture_state()
    assert (get_failure_codes(Refused, undo_plan, host), host.capture_state()) == (["domain-has-snapshots"], before)


def test_renamed_vm_follows_newest_overlay(host):
    create_overlay(host)
    renamed = make_spec(
        {"press": make_realtime_vm(agent=False, disk="/srv/base.img"), "hmi": make_best_effort_vm(disk="/dev/sdc")}
    )
    apply_plan(host, renamed, "spec.toml", accepted=["press"])
    assert list_disks(host, "press") == ["/srv/base.snap"]
    apply_spec(host)
    create_overlay(host, "/srv/base.snap2", "base.snap")
    undo_plan(host)
    apply_spec(host)
    assert list_disks(host) == ["/srv/base.snap2"]
