import pytest
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus, GuestClock
from partitioner.enforce.registry import get_kind
from partitioner.resources.common.kind import Scope
from partitioner.resources.ptp.kinds import guest
from partitioner.system.host import System
from tests.support.agents import HELLO
from tests.support.fieldbus import PORT, make_bus_counters
from tests.support.ports import PASSTHROUGH, plan_port
from tests.support.specs import get_codes

SHARED, PASSED = plan_port(ptp={}, fieldbus={}), plan_port(ptp={}, **PASSTHROUGH)
FOLLOWING = GuestClock(37, 300, 900, "SLAVE -20")
PHASED = replace(HELLO, phase_ns=SHARED.vms["plc"].time.phase_ns, fieldbus=PORT)


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run_check(name, plan=SHARED, pid=1, **status):
        hello = replace(PHASED, phase_ns=plan.vms["plc"].time.phase_ns)
        agent_status = AgentStatus(
            **{"connected": True, "hello": hello, "clock": FOLLOWING, "fieldbus": make_bus_counters()} | status
        )
        monkeypatch.setattr(guest, "read_qemu_pid", lambda *_: pid)
        monkeypatch.setattr(guest, "read_agent_status", lambda *_: agent_status)
        setting = next(setting for setting in plan.settings if setting.kind == name)
        return get_kind(name).check_state(Scope(System(tmp_path), plan, ""), setting)

    return run_check


def test_synchronised_guest_passes_with_its_offsets(check):
    shared, passed = check("guest-clock"), check("guest-clock", PASSED)
    assert (shared.state, shared.found["system_offset_ns"], shared.found["offset_ns"]) == ("ok", 300, None)
    assert (passed.state, passed.found["state"], passed.found["offset_ns"]) == ("ok", "SLAVE", -20)


@pytest.mark.parametrize(
    ("plan", "clock", "code"),
    [
        (SHARED, replace(FOLLOWING, tai_offset_s=0), "timescale-mismatch"),
        (SHARED, replace(FOLLOWING, offset_ns=None), "ptp-not-locked"),
        (SHARED, replace(FOLLOWING, offset_ns=-10_901), "ptp-not-locked"),
        (SHARED, None, "ptp-not-locked"),
        (PASSED, replace(FOLLOWING, ptp="LISTENING 0"), "ptp-not-locked"),
        (PASSED, replace(FOLLOWING, ptp="SLAVE 10001"), "ptp-not-locked"),
        (PASSED, replace(FOLLOWING, ptp="SLAVE nonsense"), "ptp-not-locked"),
    ],
)
def test_unsynchronised_guest_fails(check, plan, clock, code):
    result = check("guest-clock", plan, clock=clock)
    assert (result.state, get_codes(result), result.found["locked"]) == ("drift", [code], False)


def test_wrong_phase_fails_and_clock_step_is_reported(check):
    assert get_codes(check("guest-clock", hello=replace(PHASED, phase_ns=None))) == ["loop-not-phased"]
    assert get_codes(check("guest-clock", hello=replace(PHASED, clock_steps=1))) == ["clock-stepped"]


@pytest.mark.parametrize("name", ["guest-clock", "fieldbus"])
def test_stopped_guest_passes_and_silent_guest_is_unknown(check, name):
    assert check(name, pid=None).state == "ok"
    assert check(name, silent=True).state == "unknown"


def test_fieldbus_requires_its_port_but_not_its_peer(check):
    assert get_codes(check("fieldbus")) == []
    for bus in (None, replace(PORT, problem="cannot find port")):
        assert get_codes(check("fieldbus", hello=replace(PHASED, fieldbus=bus))) == ["fieldbus-down"]
    alone = check("fieldbus", fieldbus=make_bus_counters(received=0))
    assert (alone.state, get_codes(alone)) == ("ok", ["fieldbus-silent"])
