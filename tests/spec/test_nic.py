import pytest

from partitioner.model.finding import Refused
from tests.support.ports import make_port_arguments, make_shaped_stream, make_stream
from tests.support.specs import make_spec


@pytest.mark.parametrize("speed", ["2.5Gb/s", "2.5 Gbit/s", "2500Mbps", "2500 mbit", "2.5gb/s"])
def test_rate_accepts_common_notations(speed):
    assert make_spec(**make_port_arguments(speed=speed)).nics["field"].speed_bps == 2_500_000_000


def test_shared_port_attaches_all_vms_unless_spec_lists_them():
    assert make_spec(**make_port_arguments()).nics["field"].attach == ("hmi", "plc")
    assert make_spec(**make_port_arguments(attach=[])).nics["field"].attach == ("plc",)


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ({"mode": "passthrough"}, "nic.field.mode: a passed-through port needs an owner"),
        ({"vm": "plc"}, "nic.field.vm: only a passed-through port"),
        ({"streams": [make_stream(vm="plx")]}, "nic.field.streams[0].vm: there is no [vm.plx]"),
        ({"streams": [make_stream(bandwidth="1Mb/s")]}, "either a `period` or a `bandwidth`"),
        ({"streams": [make_stream(period="0us")]}, "it is zero"),
        ({"streams": [make_stream(frame="9000B")]}, "jumbo"),
        ({"streams": [make_shaped_stream(frames=2)]}, "only a stream with a `period`"),
        ({"streams": [make_shaped_stream(bandwidth="10MB/s")]}, "may mean bytes"),
        ({"streams": [make_stream(), make_shaped_stream(priority=5)]}, "same VLAN tag and ethertype"),
        ({"streams": [make_stream(vlan=4095)]}, "vlan"),
        ({"streams": [make_stream(period=None)]}, "either a `period` or a `bandwidth`"),
        ({"streams": [make_stream(delta="10us")]}, "only to launch times"),
        ({"streams": [make_stream(launch_time=True, delta="0us")]}, "it is zero"),
        ({"streams": [make_stream(launch_time=True, delta=delta) for delta in ("5us", "6us")]}, "one etf qdisc"),
        ({"streams": [make_stream(direction="receive", window="60us")]}, "only to a stream that is sent"),
        ({"streams": [make_stream(direction="receive")], "fieldbus": {}}, "needs one VM"),
        ({"streams": [make_stream(ethertype=1500)]}, "outside the range"),
        ({"streams": [make_stream(ethertype=0x10000)]}, "outside the range"),
        ({"streams": [make_stream(ethertype="8892")]}, "not a hexadecimal ethertype"),
        ({"streams": [make_stream(ethertype=0x8100)]}, "marks a VLAN tag"),
        ({"streams": [make_stream(ethertype=0x88F7)]}, "is PTP"),
        ({"streams": [make_stream(ethertype=0x8892)], "fieldbus": {}}, "the loop sends ethertype 0x88b5"),
        ({"speed": "1000"}, "has no unit"),
    ],
)
def test_nic_error_names_its_key(keys, expected_text):
    with pytest.raises(Refused) as caught:
        make_spec(**make_port_arguments(**keys))
    assert expected_text in str(caught.value)


@pytest.mark.parametrize("name", ["lo", "eth0", "a b", "x;reboot", "sixteen-letters-"])
def test_invalid_interface_name_is_refused(name):
    with pytest.raises(Refused):
        make_spec(nic={name: {"device": "enp3s0"}})


@pytest.mark.parametrize("ethertype", [0x88A4, "0x88a4", "0X88A4"])
def test_ethercat_stream_excludes_other_vms_by_default(ethertype):
    nic = make_spec(**make_port_arguments(streams=[make_stream(ethertype=ethertype)])).nics["field"]
    assert (nic.streams[0].ethertype, nic.attach) == (0x88A4, ("plc",))
