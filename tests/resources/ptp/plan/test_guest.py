import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partitioner.model.units import US
from partitioner.model.xml import parse_domain
from partitioner.resources.vm.plan.fw_cfg import read_guest_files
from tests.support.ports import PASSTHROUGH, make_port_arguments, make_port_machine, make_stream, plan_port
from tests.support.specs import get_codes, get_expected_values, get_plan_errors, plan_spec


def get_agent_arguments(result):
    return dict(arg.removeprefix("rtpart.").split("=") for arg in result.vms["plc"].kernel_args if "rtpart." in arg)


def get_guest_files(result, vm="plc"):
    return read_guest_files(parse_domain(get_expected_values(result)[f"domain:{vm}"]))


def make_spec_arguments(plc, **keys):
    arguments = make_port_arguments(**keys)
    arguments["vms"]["plc"] |= plc
    return arguments


@settings(max_examples=25)
@given(st.integers(1, 250), st.integers(0, 600))
def test_loop_that_meets_its_deadline_is_ready_after_one_window_and_by_the_next(deadline, offset):
    loop = {"period": "250us", "deadline": f"{deadline}us"}
    result = plan_spec(make_port_machine(), **make_spec_arguments({"loop": loop}, ptp={}, offset=f"{offset}us"))
    window = result.nics["field"].schedule.streams[0].window
    lead = (offset * US + window.start_ns - int(get_agent_arguments(result)["phase"])) % (250 * US)
    assert lead == min((deadline + 50) * US, 250 * US - window.length_ns)
    assert ("deadline-after-gate" in get_codes(result)) == (lead - 50 * US < deadline * US < 250 * US)


@pytest.mark.parametrize(("mode", "expected_lead_us"), [({}, 150), (PASSTHROUGH, 100)])
def test_phase_allows_for_the_host_path_only_on_a_shared_port(mode, expected_lead_us):
    result = plan_spec(
        make_port_machine(), **make_spec_arguments({"loop": {"period": "250us", "deadline": "100us"}}, ptp={}, **mode)
    )
    assert int(get_agent_arguments(result)["phase"]) == (250 - expected_lead_us) * US


def test_guest_starts_phc2sys_after_the_lock_without_access_to_the_ptp4l_socket():
    delivered_files = get_guest_files(plan_port(ptp={}, **PASSTHROUGH))
    assert "PHC2SYS='sh /run/rtpart/wait-for-ptp-lock phc2sys -s field " in delivered_files["50-time.sh"]
    assert " -w" not in delivered_files["50-time.sh"]
    assert "SLAVE" in delivered_files["wait-for-ptp-lock"]


def test_on_a_shared_port_the_real_time_guest_follows_the_host():
    result = plan_port(ptp={})
    assert (get_agent_arguments(result)["clock"], get_agent_arguments(result)["tai"]) == ("host", "37")
    assert "-c CLOCK_REALTIME -O 0" in get_guest_files(result)["50-time.sh"]
    assert "50-time.sh" not in get_guest_files(result, "hmi")


def test_guest_that_owns_the_port_gets_the_profile_and_the_host_runs_nothing():
    shared, passed = plan_port(ptp={}), plan_port(ptp={}, plc={"cores": 2}, **PASSTHROUGH)
    on_host = get_expected_values(shared)["unit:rtpart-ptp4l-field.service"]["files"]["/etc/linuxptp/rtpart-field.conf"]
    assert get_guest_files(passed)["ptp4l.conf"] == on_host
    assert [setting.key for setting in passed.settings if setting.resource == "time"] == ["clock:vm.plc"]


def test_plan_notes_an_unphased_loop_without_ptp():
    result = plan_port()
    assert "loop-not-phased" in get_codes(result)
    assert not {"phase", "clock", "bus"} & set(get_agent_arguments(result))


def test_guest_without_an_agent_gets_no_clock_arguments_and_no_lock_check():
    result = plan_spec(make_port_machine(), **make_spec_arguments({"agent": False}, ptp={}))
    assert not get_agent_arguments(result)
    assert "clock:vm.plc" not in get_expected_values(result)
    assert "guest-time-unchecked" in get_codes(result)


def test_fieldbus_takes_its_frames_from_the_stream():
    result = plan_port(ptp={}, fieldbus={}, streams=[make_stream(launch_time=True)], **PASSTHROUGH)
    bus = {key: value for key, value in get_agent_arguments(result).items() if key.startswith("bus")}
    assert bus == {
        "bus": "controller",
        "bus_port": "02:00:00:00:03:01",
        "bus_socket": "packet",
        "bus_trigger": "cycle",
        "bus_frame": "128",
        "bus_vlan": "100",
        "bus_priority": "5",
        "bus_socket_priority": "8",
        "bus_launch": "200000",
    }


@pytest.mark.parametrize(
    ("plc", "keys", "reason"),
    [
        ({"agent": False}, {}, "with the agent"),
        ({"loop": {"period": "250us", "wake": "own"}}, {}, "agent's loop"),
        ({"loop": {"period": "125us"}}, {}, "period"),
        ({}, {"streams": [make_stream(frame="64B")]}, "do not fit"),
        ({"loop": {"period": "250us", "wake": "spin"}}, {"fieldbus": {"trigger": "frame"}}, "spin"),
        ({}, {"streams": [make_stream(launch_time=True)], **PASSTHROUGH}, "clock"),
        (
            {},
            {"streams": [make_stream(launch_time=True)], "ptp": {}, "fieldbus": {"socket": "xdp"}, **PASSTHROUGH},
            "packet",
        ),
        ({}, {"fieldbus": {"socket": "xdp"}, "offload": False, **PASSTHROUGH}, "bypass"),
    ],
)
def test_fieldbus_that_could_not_work_is_refused(plc, keys, reason):
    assert (
        reason
        in get_plan_errors(make_port_machine(), **make_spec_arguments(plc, **{"fieldbus": {}} | keys))[
            "fieldbus-invalid"
        ].message
    )
