from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus
from partitioner.measure import reboot_load
from partitioner.model.finding import CheckFailed
from tests.support.agents import HELLO, wait_for_value


@pytest.fixture
def hmi(monkeypatch):
    """A fake guest that reboots once per entry in `requests`, unless `ignores_reboot` is set."""
    hmi = SimpleNamespace(requests=[], ignores_reboot=False)

    def read_status(*_):
        return AgentStatus(True, hello=replace(HELLO, boot_id=0 if hmi.ignores_reboot else len(hmi.requests)))

    monkeypatch.setattr(reboot_load, "read_agent_status", read_status)
    monkeypatch.setattr(reboot_load, "connect_hypervisor", lambda _: SimpleNamespace(reboot_domain=hmi.requests.append))
    return hmi


def test_load_proof_counts_completed_reboots(hmi):
    load = reboot_load.Reboots(None, ["hmi"], 0)
    wait_for_value(lambda: len(hmi.requests) > 1)
    load.stop()
    load.check_reboots()
    assert [(proof.where, proof.reboots) for proof in load.get_load_proof()] == [("hmi", len(hmi.requests))]


def test_load_fails_if_guest_ignores_reboot(hmi, monkeypatch):
    hmi.ignores_reboot = True
    monkeypatch.setattr(reboot_load, "BOOT_TIMEOUT_S", 0.2)
    load = reboot_load.Reboots(None, ["hmi"], 0)
    wait_for_value(lambda: hmi.requests)
    load.stop()
    with pytest.raises(CheckFailed, match="not back from a reboot"):
        load.check_reboots()
