import shutil

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.machine.facts import PciDevice
from partitioner.model.codec import encode_json
from partitioner.model.finding import CheckFailed
from partitioner.model.xml import parse_domain
from partitioner.planning.planner import make_plan
from partitioner.resources.common.domains import get_domain_xml
from tests.support.hosts import make_partitioned_host
from tests.support.machines import PROCESSOR, make_i226
from tests.support.ports import PASSTHROUGH, get_port_errors, make_port_arguments, make_port_machine, plan_port
from tests.support.specs import get_codes, make_spec, plan_spec

DEVICE = "/sys/devices/pci0000:00/0000:03:00.0"


def list_hostdev_addresses(result, vm):
    return [
        dict(address.attrib)
        for address in parse_domain(get_domain_xml(result)[vm]).findall("devices/hostdev/source/address")
    ]


def test_only_selected_port_of_four_identical_is_passed_through():
    result = plan_port(make_port_machine(*(make_i226(f"enp{n}s0", n, 0, n, n) for n in range(1, 5))), **PASSTHROUGH)
    assert list_hostdev_addresses(result, "plc") == [{"domain": "0x0", "bus": "0x3", "slot": "0x0", "function": "0x0"}]
    assert list_hostdev_addresses(result, "hmi") == []
    assert {"intel_iommu=on", "iommu=pt"} <= set(result.kernel_args)
    assert not [argument for argument in result.kernel_args if "vfio" in argument]


def test_amd_machine_gets_no_intel_iommu_argument():
    amd = make_port_machine(processor=replace(PROCESSOR, vendor="AuthenticAMD"))
    assert "intel_iommu=on" not in plan_port(amd, **PASSTHROUGH).kernel_args


def test_shared_iommu_group_is_refused_unless_others_are_bridges_or_passed():
    pair = make_port_machine(make_i226(), make_i226("enp4s0", 4))
    assert "0000:04:00.0 (enp4s0)" in get_port_errors(pair, **PASSTHROUGH)["iommu-group-shared"].message
    both = make_port_arguments(**PASSTHROUGH)
    both["nic"]["second"] = {"device": "04:00.0", **PASSTHROUGH}
    assert len(list_hostdev_addresses(plan_spec(pair, **both), "plc")) == 2
    port = PciDevice("0000:00:1c.0", "8086:54be", "0604")
    bridged = make_port_machine(iommu_groups={14: (port.address, "0000:03:00.0")}, pci=(port, *make_port_machine().pci))
    assert list_hostdev_addresses(plan_port(bridged, **PASSTHROUGH), "plc")


def test_plan_is_identical_before_iommu_is_enabled():
    off = make_port_machine(make_i226(iommu_group=None))
    assert encode_json(plan_port(off, **PASSTHROUGH)) == encode_json(plan_port(**PASSTHROUGH))


def test_planning_again_gives_the_same_bytes_while_vfio_has_the_port(tmp_path):
    spec = make_spec(**make_port_arguments(**PASSTHROUGH))
    host, applied = make_partitioned_host(tmp_path, spec, make_port_machine())
    before = probe_baseline(host)
    for directory in ("net", "ptp"):
        shutil.rmtree(host.resolve_path(f"{DEVICE}/{directory}"))
    host.remove_file("/sys/class/net/enp3s0")
    reconcile_partition(host)
    assert probe_baseline(host) == before
    assert encode_json(make_plan(spec, probe_baseline(host), applied)) == encode_json(applied)
    assert audit_host(host).ok


@pytest.mark.parametrize(
    ("file", "text", "code"),
    [
        (f"{DEVICE}/device", "0x1533", "device-identity-changed"),
        (f"{DEVICE}/net/enp3s0/address", "02:00:00:00:99:99", "device-identity-changed"),
        (f"{DEVICE}/net/enp3s0/upper_br0", "", "nic-is-management"),
        ("/sys/kernel/iommu_groups/14/devices/0000:09:00.0", "", "iommu-group-shared"),
    ],
)
def test_device_changed_after_planning_is_not_passed_through(tmp_path, file, text, code):
    host, _ = make_partitioned_host(tmp_path, make_spec(**make_port_arguments(**PASSTHROUGH)), make_port_machine())
    host.put_file(file, text)
    assert code in get_codes(audit_host(host))
    with pytest.raises(CheckFailed) as caught:
        reconcile_partition(host)
    assert code in get_codes(caught.value)
