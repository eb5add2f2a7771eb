"""Each spelling of a claim reaches the inventory and its guards."""

from xml.sax.saxutils import quoteattr

import pytest
from msgspec.structs import replace

from partitioner.machine.facts import Nic, PciDevice
from partitioner.model.claims import list_claims
from partitioner.model.xml import QEMU, parse_domain
from tests.support.data import DATA, needs_data
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, write_template
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)

PORT = Nic("eth7", "igb", "0000:0a:00.0", "8086:1533")
MACHINE = replace(
    DOMAIN_MACHINE,
    nics=(PORT,),
    pci=(PciDevice("0000:0a:00.0", "8086:1533", "0200"), PciDevice("0000:0c:00.0", "8086:56a0", "0300")),
)
MANAGED_THROUGH_PORT = replace(MACHINE, nics=(replace(PORT, uses=("carries the host's default route",)),))
ADDRESS = "<address type='pci' bus='012' slot='0x0'/>"
MDEV = "c2177883-f1bb-47f0-914d-32a22e3a8804"


def format_arguments(*arguments):
    elements = "".join(f"<q:arg value={quoteattr(argument)}/>" for argument in arguments)
    return {"top": f"<q:commandline xmlns:q='{QEMU}'>{elements}</q:commandline>"}


def format_device(tag, device_type, body):
    return {"devices": f"<{tag} type='{device_type}'>{body}</{tag}>"}


def format_disk(disk_type, source):
    return format_device("disk", disk_type, f"{source}<target dev='vda'/>")


PCI_CLAIMS = [
    format_device("hostdev", "pci", f"<source>{ADDRESS}</source>"),
    format_device("interface", "hostdev", f"<source>{ADDRESS}</source>"),
    format_disk("nvme", f"<source type='pci' namespace='1'>{ADDRESS}</source>"),
    format_arguments("-device", "vfio-pci,host=A:0.0"),
    format_arguments("--device", "driver=vfio-pci-nohotplug,sysfsdev=/sys/bus/pci/devices/0000:0a:00.0/"),
    format_arguments("-device", '{"driver": "vfio-pci", "host": "0000:0a:00.0"}'),
    format_arguments("-set", "device.hostdev0.host=0a:00.0"),
    {
        "top": f"<override xmlns='{QEMU}'><device alias='ua-a'><frontend>"
        "<property name='host' type='string' value='0a:00.0'/></frontend></device></override>"
    },
]
PASSTHROUGH = format_device("interface", "direct", "<source dev='eth7' mode='passthrough'/>")
PORT_CLAIMS = [PASSTHROUGH, format_device("hostdev", "net", "<source><interface>eth7</interface></source>")]
MDEV_CLAIMS = [
    format_device("hostdev", "mdev", f"<source><address uuid='{MDEV.upper()}'/></source>"),
    format_arguments("-device", f"vfio-pci,sysfsdev=/sys/bus/mdev/devices/{MDEV}"),
]
VHOST_USER = format_device(
    "interface", "vhostuser", "<source type='unix' path='/run/a' mode='client'/><model type='virtio'/>"
)
IMAGE = format_disk("file", "<source file='/srv/a,b.img'/>")
RBD = "<source protocol='rbd' name='pool/a'><host name='{}'/></source>"
ISCSI = "<source protocol='iscsi' name='iqn.2020-01.example:a{}'><host name='san'/></source>"
VOLUME = format_disk("volume", "<source pool='p' volume='v'/>")
LUN = format_device("hostdev", "scsi", "<source><adapter name='scsi_host2'/><address bus='0' unit='1'/></source>")


@pytest.fixture
def make_vm(tmp_path_factory):
    return lambda parts, role=make_best_effort_vm, **keys: role(
        template=write_template(tmp_path_factory.mktemp("vm"), **parts), **keys
    )


@pytest.mark.parametrize("parts", PCI_CLAIMS)
def test_pci_claim_enables_iommu_and_is_audited(make_vm, parts):
    result = plan_spec(MACHINE, {"vm": make_vm(parts)})
    assert ("iommu=pt" in result.kernel_args, "pci:0000:0a:00.0" in get_expected_values(result)) == (True, True)
    assert len(list_claims(parse_domain(get_expected_values(result)["domain:vm"]), "pci")) == 1
    assert ("template-qemu-arg" in get_codes(result)) == ("top" in parts)


@pytest.mark.parametrize("parts", [*PCI_CLAIMS, *PORT_CLAIMS])
def test_claim_on_management_port_is_refused(make_vm, parts):
    assert list(get_plan_errors(MANAGED_THROUGH_PORT, {"vm": make_vm(parts)})) == ["nic-is-management"]


def test_macvtap_of_running_vm_is_not_a_use_by_the_host(make_vm):
    running = replace(MACHINE, nics=(replace(PORT, uses=("is under macvtap3",)),))
    assert get_codes(plan_spec(running, {"vm": make_vm(PASSTHROUGH)})) == []


def test_bridged_macvtap_may_share_management_port_but_not_passed_port(make_vm):
    vm = make_vm(format_device("interface", "direct", "<source dev='eth7' mode='bridge'/>"))
    assert get_codes(plan_spec(MANAGED_THROUGH_PORT, {"a": vm, "b": vm})) == []
    for parts in (PASSTHROUGH, PCI_CLAIMS[0]):
        assert list(get_plan_errors(MACHINE, {"a": vm, "b": make_vm(parts)})) == ["device-assigned-twice"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((PCI_CLAIMS[0], parts) for parts in (*PCI_CLAIMS[1:4], PASSTHROUGH)),
        PORT_CLAIMS,
        MDEV_CLAIMS,
        (VHOST_USER, VHOST_USER),
        (format_device("serial", "dev", "<source path='/dev//ttyS1'/>"), format_arguments("-serial", "/dev/ttyS1")),
        (
            format_device("input", "evdev", "<source dev='/dev/input/event3'/>"),
            format_arguments("-object", "input-linux,id=a,evdev=/dev/input/event3"),
        ),
        (
            format_device("hostdev", "usb", "<source><address bus='1' device='0x0a'/></source>"),
            format_arguments("-device", "usb-host,hostbus=1,hostaddr=10"),
        ),
        [{"devices": "<tpm><backend type='passthrough'/></tpm>"}] * 2,
        [format_device("hostdev", "pci", "<source><address bus='0x20' function='4'/></source>")] * 2,
    ],
)
def test_exclusive_claim_by_two_vms_is_refused(make_vm, first, second):
    assert list(get_plan_errors(MACHINE, {"a": make_vm(first), "b": make_vm(second)})) == ["device-assigned-twice"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (VOLUME, VOLUME),
        (LUN, LUN),
        (format_disk("network", RBD.format("mon1")), format_disk("network", RBD.format("mon2"))),
        (format_disk("network", RBD.format("mon1")), format_arguments("-drive", "file=rbd:pool/a")),
        (format_disk("network", ISCSI.format("")), format_device("hostdev", "scsi", ISCSI.format("/0"))),
        (IMAGE, format_disk("file", "<source file='/srv/a,b.img' startupPolicy='optional'/>")),
        (IMAGE, format_disk("file", "<source file='/b'/><backingStore><source file='/srv/a,b.img'/></backingStore>")),
        (IMAGE, format_arguments("-drive", "if=none,file=/srv/a,,b.img")),
        (IMAGE, format_arguments("-blockdev", '{"driver": "raw", "file": {"filename": "/srv/a,b.img"}}')),
        (IMAGE, format_arguments("-hda", "/srv/a,b.img")),
        (IMAGE, {"os": "<nvram type='file'><source file='/srv/a,b.img'/></nvram>"}),
        (IMAGE, format_device("filesystem", "mount", "<source dir='/srv/'/><target dir='a'/>")),
    ],
)
def test_storage_written_by_one_of_two_vms_is_refused(make_vm, first, second):
    assert list(get_plan_errors(MACHINE, {"a": make_vm(first), "b": make_vm(second)})) == ["disk-shared"]


@pytest.mark.parametrize(
    "parts",
    [
        format_disk("volume", "<source pool='p' volume='v'/><readonly/>"),
        format_device("filesystem", "mount", "<source dir='/srv'/><target dir='a'/>"),
        {"devices": "<shmem name='frames'/><rng><backend model='random'>/dev/urandom</backend></rng>"},
    ],
)
def test_shareable_claim_by_two_vms_is_accepted(make_vm, parts):
    assert get_codes(plan_spec(MACHINE, {"a": make_vm(parts), "b": make_vm(parts)})) == []


@pytest.mark.parametrize(
    "parts",
    [
        *MDEV_CLAIMS,
        format_device("hostdev", "pci", "<source><address bus='0xc' slot='1' function='2'/></source>"),
        format_device("graphics", "egl-headless", ""),
        format_device("graphics", "spice", "<gl enable='yes' rendernode='/dev/dri/renderD128'/>"),
        {"devices": "<video><model type='virtio'><acceleration accel3d='yes'/></model></video>"},
        format_arguments("-device", "virtio-vga-gl"),
        format_arguments("-display", "gtk,gl=on"),
    ],
)
def test_gpu_claim_beside_realtime_vm_warns(make_vm, parts):
    assert "gpu-interference" in get_codes(plan_spec(MACHINE, {"plc": make_realtime_vm(), "hmi": make_vm(parts)}))


def test_passed_gpu_warning_advises_measuring_across_guest_reboot():
    (finding,) = plan_spec(MACHINE, {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(gpu="0c:00.0")}).findings
    assert ("WBINVD" in finding.message, "reboot" in finding.remedy) == (True, True)


@pytest.mark.parametrize("role", [make_realtime_vm, make_best_effort_vm])
@pytest.mark.parametrize(
    "parts",
    [
        {"top": "<cpu><numa><cell id='0' cpus='0' memory='512' unit='MiB' memAccess='shared'/></numa></cpu>"},
        VHOST_USER,
        format_device("filesystem", "mount", "<driver type='virtiofs'/><source dir='/srv'/><target dir='a'/>"),
    ],
)
def test_shared_memory_is_kept_and_uses_memfd_only_without_huge_pages(make_vm, parts, role):
    backing = define_planned_domain(make_vm(parts, role)).find("memoryBacking")
    assert (backing.xpath("access/@mode"), backing.xpath("source/@type")) == (
        ["shared"],
        ["memfd"] * (role is make_best_effort_vm),
    )


def test_memory_limit_and_dimm_are_replaced(make_vm):
    dimm = "<memory model='dimm'><target><size unit='MiB'>128</size><node>0</node></target></memory>"
    vm = make_vm({"top": "<memtune><hard_limit>1024</hard_limit></memtune>", "devices": dimm}, make_realtime_vm)
    assert define_planned_domain(vm).xpath("memtune | devices/memory") == []
    assert "<memtune>" in plan_spec(DOMAIN_MACHINE, {"vm": vm}).findings[0].message


@pytest.mark.parametrize(
    "parts",
    [{"devices": "<memory model='nvdimm'><source><path>/a</path></source></memory>"}, format_arguments("-m", "8G")],
)
def test_memory_that_plan_cannot_replace_is_refused(make_vm, parts):
    assert list(get_plan_errors(DOMAIN_MACHINE, {"vm": make_vm(parts)})) == ["template-unsupported"]


def test_template_cannot_map_shared_memory_of_other_vms(make_vm):
    vms = {"a": make_best_effort_vm(), "b": make_vm({"devices": "<shmem name='rtpart-io'/>"})}
    assert list(get_plan_errors(DOMAIN_MACHINE, vms, shmem={"io": {"vms": ["a"], "size": "1MiB"}})) == [
        "device-assigned-twice"
    ]


@pytest.mark.parametrize("value", ["", ",", "{", '{"a": [', "=", "vfio-pci,host=", "usb-host,hostbus=x"])
def test_malformed_qemu_argument_does_not_raise(make_vm, value):
    parts = format_arguments("-device", value, "-drive", value, "-set", value, "-object")
    assert set(get_codes(plan_spec(DOMAIN_MACHINE, {"vm": make_vm(parts)}))) <= {"template-qemu-arg"}


@needs_data
def test_inventory_of_published_domains():
    def list_ids(name, *kinds):
        return [claim.id for claim in list_claims(parse_domain((DATA / "domains" / name).read_text()), *kinds)]

    assert list_ids("seapath-abb-ssc600.xml") == ["/var/run/ptpstatus", "0000:07:00.0"]
    assert len(list_ids("intel-windows11-sriov.xml", "pci", "gpu", "udmabuf")) == 4
    assert len(list_ids("vfio-win11-hugepages.xml", "pci", "usb", "device", "shmem", "storage")) == 10
