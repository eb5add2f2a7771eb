import pytest

from partitioner.model.finding import Refused
from tests.support.ports import make_port_arguments, make_shaped_stream, make_stream
from tests.support.specs import make_spec


def parse_nic(**keys):
    return make_spec(**make_port_arguments(**keys)).nics["field"]


def test_empty_ptp_table_is_gptp_client_and_absent_table_disables_ptp():
    ptp = parse_nic(ptp={}).ptp
    assert (ptp.profile, ptp.client, ptp.hardware, ptp.utc_offset_s) == ("gptp", True, True, 37)
    assert (ptp.tolerance_ns, ptp.max_peer_delay_ns) == (10_000, 800)
    assert (parse_nic().ptp, parse_nic().fieldbus) == (None, None)


def test_software_timestamps_widen_the_limits():
    ptp = parse_nic(ptp={"timestamps": "software"}).ptp
    assert (ptp.tolerance_ns, ptp.max_peer_delay_ns) == (1_000_000, 1_000_000)


def test_options_and_addresses_accept_common_notations():
    nic_spec = parse_nic(
        ptp={"options": {"inhibit_announce": True, "ingressLatency": 450}}, fieldbus={"peer": "00-A0-C9-00-00-01"}
    )
    assert nic_spec.ptp.options == {"inhibit_announce": "1", "ingressLatency": "450"}
    assert (nic_spec.fieldbus.vm, nic_spec.fieldbus.peer) == ("plc", "00:a0:c9:00:00:01")


@pytest.mark.parametrize(
    ("keys", "key_path"),
    [
        ({"ptp": {"transport": "udp"}}, "ptp.transport"),
        ({"ptp": {"timestamps": "software", "ptm": True}}, "ptp.ptm"),
        ({"ptp": {"options": {"delay_mechanism": "E2E"}}}, "ptp.options.delay_mechanism"),
        ({"ptp": {"profile": "default", "options": {"delay_mechanism": "NONE"}}}, "ptp.options.delay_mechanism"),
        ({"ptp": {"profile": "default", "options": {"transportSpecific": 1}}}, "ptp.options.transportSpecific"),
        ({"ptp": {"domain": 3, "options": {"domainNumber": 4}}}, "ptp.options.domainNumber"),
        ({"ptp": {"tolerance": "0us"}}, "ptp.tolerance"),
        ({"ptp": {"lock_timeout": "30"}}, "ptp.lock_timeout"),
        ({"ptp": {"options": {"step_threshold": 1}}}, "ptp.options.step_threshold"),
        ({"ptp": {"options": {"a": "1\nstep_threshold 1"}}}, "ptp.options.a"),
        ({"ptp": {"options": {"[eth0]": 1}}}, "ptp.options"),
        ({"fieldbus": {}, "streams": [make_shaped_stream()]}, "fieldbus.vm"),
        ({"fieldbus": {}, "streams": [make_stream(), make_stream(vm="hmi")]}, "fieldbus.vm"),
        ({"fieldbus": {"role": "device", "trigger": "frame"}}, "fieldbus.trigger"),
        ({"fieldbus": {"peer": "00:a0"}}, "fieldbus.peer"),
    ],
)
def test_contradictory_ptp_keys_are_refused_with_key_path(keys, key_path):
    with pytest.raises(Refused, match=f"nic.field.{key_path}"):
        parse_nic(**keys)
