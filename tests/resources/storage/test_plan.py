import pytest

from partitioner.model.domain_devices import list_media
from partitioner.model.xml import parse_domain
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, plan_domain_xml, write_template
from tests.support.specs import get_plan_errors, make_best_effort_vm, make_realtime_vm, plan_spec

ORDERED = (
    "<disk type='file'><source file='/old'/><target dev='sda' bus='sata'/><boot order='2'/><serial>7</serial></disk>"
)


@pytest.mark.parametrize(
    ("keys", "source"),
    [
        ({"disk": "/srv/a.img"}, "disk[@type='file'][driver/@type='raw']/source/@file"),
        ({"disk": "/srv/a.QCOW2"}, "disk[@type='file'][driver/@type='qcow2']/source/@file"),
        ({"disk": "/dev/vg/plc"}, "disk[@type='block'][driver/@type='raw']/source/@dev"),
        ({"disk": "/dev/shm/a.img"}, "disk[@type='file']/source/@file"),
        ({"disk": "/dev/vg/plc", "disk_format": "qcow2"}, "disk[@type='block'][driver/@type='qcow2']/source/@dev"),
        ({"disk": "/srv/a.img", "disk_bus": "sata"}, "disk[target/@bus='sata']/source/@file"),
    ],
)
def test_disk_type_and_format_follow_spec(keys, source):
    assert define_planned_domain(make_realtime_vm(**keys)).xpath(f"devices/{source}") == [keys["disk"]]


def test_iso_boots_after_disk_from_read_only_drive():
    domain = define_planned_domain(
        make_best_effort_vm(disk="/srv/a.img", disk_bus="sata", iso=["/srv/setup.iso", "/dev/sr0"])
    )
    assert domain.xpath("os/boot/@dev") == ["hd", "cdrom"]
    assert domain.xpath("devices/disk/target/@dev") == ["sda", "sdb", "sdc"]
    assert [(medium.path, medium.writable) for medium in list_media(domain)][1:] == [
        ("/srv/setup.iso", False),
        ("/dev/sr0", False),
    ]


def test_vm_with_only_iso_does_not_use_builtin_kernel():
    assert parse_domain(plan_domain_xml(make_best_effort_vm(iso="/srv/live.iso"))).find("os/kernel") is None


def test_template_disk_keeps_target_and_boot_order(tmp_path):
    domain = define_planned_domain(
        make_best_effort_vm(template=write_template(tmp_path, ORDERED), disk="/srv/a.qcow2", iso="/srv/setup.iso")
    )
    assert domain.xpath("devices/disk[serial='7'][target/@dev='sda']/source/@file") == ["/srv/a.qcow2"]
    assert (domain.xpath("devices/disk/boot/@order"), domain.xpath("os/boot")) == (["2", "3"], [])


def test_two_vms_can_share_iso_but_not_disk():
    assert "disk-shared" in get_plan_errors(
        DOMAIN_MACHINE, {"plc": make_realtime_vm(disk="/srv/a.img"), "hmi": make_best_effort_vm(disk="/srv//a.img")}
    )
    assert plan_spec(
        DOMAIN_MACHINE, {"plc": make_realtime_vm(iso="/srv/a.iso"), "hmi": make_best_effort_vm(iso="/srv/a.iso")}
    )


def test_shared_template_is_refused_with_nvram_or_unshareable_disk(tmp_path):
    def make_two_vms(devices, os=""):
        return dict.fromkeys("ab", make_best_effort_vm(template=write_template(tmp_path, devices, os=os)))

    assert "disk-shared" in get_plan_errors(DOMAIN_MACHINE, make_two_vms(ORDERED))
    assert "disk-shared" in get_plan_errors(DOMAIN_MACHINE, make_two_vms("", "<nvram>/srv/vars.fd</nvram>"))
    assert plan_spec(DOMAIN_MACHINE, make_two_vms(ORDERED.replace("<serial>", "<shareable/><serial>")))
