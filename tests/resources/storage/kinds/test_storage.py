import os
import struct

import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import JOURNAL
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.resources.storage.kinds import storage
from partitioner.system.vms.hypervisor import Hypervisor, connect_hypervisor
from tests.support.domains import write_template
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, make_best_effort_vm, make_spec


@pytest.fixture
def host(tmp_path):
    host = ModelHost(tmp_path / "host")
    host.put_file("/srv/a.img", "a")
    host.put_file("/srv/b.img", "b")
    return host


def write_overlay(host, path, backing):
    host.resolve_path(path).write_bytes(struct.pack(">4sIQI", b"QFI\xfb", 3, 20, len(backing)) + backing.encode())


def make_disk_spec(*disks):
    return make_spec({f"vm{number}": make_best_effort_vm(disk=disk, vcpus=1) for number, disk in enumerate(disks)})


def get_refusal_text(host, spec):
    """Return the text of the only finding, after checking that nothing changed."""
    with pytest.raises(Refused) as caught:
        apply_plan(host, spec, "spec.toml")
    assert (host.exists(JOURNAL), connect_hypervisor(host).get_definition("vm0")) == (False, None)
    (finding,) = caught.value.findings
    return f"{finding.code} {finding.message} {finding.remedy}"


@pytest.mark.parametrize(
    ("make", "expected_text"),
    [
        (lambda path: None, "disk-missing"),
        (lambda path: path.symlink_to("nowhere"), "disk-missing"),
        (lambda path: path.mkdir(), "neither a file nor a block device"),
        (os.mkfifo, "neither a file nor a block device"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>404"), "is not a qcow2 image"),
    ],
)
def test_missing_or_unreadable_disk_is_refused_before_any_change(host, make, expected_text):
    make(host.resolve_path("/srv/c.qcow2"))
    assert expected_text in get_refusal_text(host, make_disk_spec("/srv/c.qcow2"))


def test_disk_in_directory_inaccessible_to_qemu_is_refused(host, monkeypatch):
    monkeypatch.setattr(Hypervisor, "get_qemu_user", lambda _: (64055, 64055))
    host.resolve_path("/").chmod(0o755)
    host.resolve_path("/srv").chmod(0o700)
    assert "cannot search /srv" in get_refusal_text(host, make_disk_spec("/srv/a.img"))


def test_overlay_with_missing_base_is_refused(host):
    write_overlay(host, "/srv/c.qcow2", "gone.img")
    assert "disk-missing vm0's disk /srv/gone.img" in get_refusal_text(host, make_disk_spec("/srv/c.qcow2"))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_disk_shared_through_link_is_refused(host, link):
    link(host.resolve_path("/srv/a.img"), host.resolve_path("/srv/other.img"))
    assert get_refusal_text(host, make_disk_spec("/srv/a.img", "/srv/other.img")).startswith("disk-shared")


def test_overlays_may_share_a_base_that_no_vm_writes_to(host):
    for name in "cd":
        write_overlay(host, f"/srv/{name}.qcow2", "a.img")
    assert get_refusal_text(host, make_disk_spec("/srv/c.qcow2", "/srv/a.img")).startswith("disk-shared")
    apply_plan(host, make_disk_spec("/srv/c.qcow2", "/srv/d.qcow2"), "spec.toml")
    assert audit_host(host).ok


def test_disk_of_running_unmanaged_vm_is_refused(host):
    connect_hypervisor(host).define_domain(
        "<domain type='test'><name>theirs</name><memory>1024</memory><os><type>hvm</type></os><devices>"
        "<disk type='file'><source file='/srv/a.img'/><target dev='vda'/></disk></devices></domain>"
    )
    connect_hypervisor(host).start_domain("theirs")
    host.put_file("/run/libvirt/qemu/theirs.xml", "")
    host.put_file("/run/libvirt/qemu/theirs.pid", 1)
    assert "theirs's /srv/a.img" in get_refusal_text(host, make_disk_spec("/srv/a.img"))


@pytest.mark.parametrize("link", ["/sys/block/nvme0n1", "/sys/block/nvme0n1/device/nvme0"])
def test_controller_of_host_disk_is_detected(host, monkeypatch, link):
    host.resolve_path(link).parent.mkdir(parents=True)
    host.resolve_path(link).symlink_to("../devices/pci0000:00/0000:02:00.0/nvme/nvme0")
    monkeypatch.setattr(storage, "is_claimed", lambda _, path: path == "/dev/nvme0n1")
    found = [[finding.code for finding in storage.check_host_disks(host, f"0000:0{bus}:00.0", "")] for bus in (2, 3)]
    assert found == [["disk-in-use"], []]


def test_removed_disk_fails_audit_and_blocks_only_its_vm(host, rtpart):
    apply_plan(host, make_disk_spec("/srv/a.img", "/srv/b.img"), "spec.toml")
    host.remove_file("/srv/a.img")
    assert get_codes(audit_host(host)) == ["disk-missing"]
    assert "disk-missing" in rtpart("up", "--json", system=host).codes
    assert [connect_hypervisor(host).get_state(name) for name in ("vm0", "vm1")] == ["off", "running"]


def test_disks_remain_after_vm_removal_and_undo(host):
    apply_plan(host, make_disk_spec("/srv/a.img", "/srv/b.img"), "spec.toml")
    apply_plan(host, make_disk_spec("/srv/a.img"), "spec.toml")
    undo_plan(host)
    assert (connect_hypervisor(host).get_state("vm0"), host.read_text("/srv/a.img"), host.read_text("/srv/b.img")) == (
        "undefined",
        "a",
        "b",
    )


def test_pool_volume_is_resolved_to_its_path(host, tmp_path):
    disk = "<disk type='volume'><source pool='images' volume='a.img'/><target dev='vda'/></disk>"
    vms = make_spec(
        {
            "vm0": make_best_effort_vm(template=write_template(tmp_path, disk)),
            "vm1": make_best_effort_vm(disk="/srv/a.img"),
        }
    )
    assert get_refusal_text(host, vms).startswith("disk-missing")
    connection = connect_hypervisor(host)._connection
    pool = connection.storagePoolCreateXML(
        "<pool type='dir'><name>images</name><target><path>/srv</path></target></pool>"
    )
    pool.createXML("<volume><name>a.img</name><capacity>1</capacity></volume>")
    assert get_refusal_text(host, vms).startswith("disk-shared")


def test_scsi_hostdev_is_resolved_to_its_block_device(host, tmp_path):
    host.resolve_path("/sys/bus/scsi/devices/2:0:0:1/block/sdb").mkdir(parents=True)
    source = "<source><adapter name='scsi_host2'/><address bus='0' target='0' unit='1'/></source>"
    lun = make_best_effort_vm(template=write_template(tmp_path, f"<hostdev type='scsi'>{source}</hostdev>"))
    assert get_refusal_text(host, make_spec({"vm0": lun, "vm1": make_best_effort_vm(disk="/dev/sdb")})).startswith(
        "disk-shared"
    )
