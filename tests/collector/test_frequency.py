import os
import socket

import msgspec
import pytest

from partitioner.agent import wire
from partitioner.agent.messages import Hello
from partitioner.collector import frequency
from partitioner.collector.frequency import FrequencyGranter, FrequencyRequester
from partitioner.collector.relay import Relay
from tests.support.agents import open_channel, run_collector, wait_for_value
from tests.support.processor import make_tcc_machine, make_tuned_host
from tests.support.specs import make_realtime_vm, make_spec


@pytest.fixture
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(frequency.time, "sleep", slept.append)
    return slept


def send_status(guest, requests):
    guest.sendall(wire.encode_frame(wire.HELLO, msgspec.json.encode(Hello(0, "6.12", True, ()))))
    for request in requests:
        guest.sendall(
            wire.encode_frame(wire.STATUS, msgspec.json.encode({"now_ns": 1, "loops": [], "frequency_khz": request}))
        )


def get_relayed(tmp_path, *frequencies_khz):
    """Return root's end of the pipe, after a guest has sent a status with each of `frequencies_khz`."""
    (requests, request_writer), (guest, channel) = os.pipe(), socket.socketpair()
    with socket.socket(socket.AF_UNIX) as listener, guest, channel:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        relay = Relay(listener, channel, FrequencyRequester(request_writer))
        send_status(guest, frequencies_khz)
        relay.step(1)
    os.close(request_writer)
    return requests


def test_frequency_request_reaches_the_guests_cpus_through_a_real_collector(tmp_path):
    loaded_spec = make_spec({"plc": make_realtime_vm(frequency="base", frequency_requests={"max": "3.1GHz"})})
    host, _ = make_tuned_host(tmp_path, loaded_spec, make_tcc_machine())
    with run_collector(host, "plc"), open_channel(host, "plc") as guest:
        send_status(guest, [2_500_000])
        wait_for_value(lambda: host.read_policy_file(3, "scaling_min_freq") == "2500000")
    assert [host.read_policy_file(cpu, "scaling_min_freq") for cpu in (0, 1, 2)] == ["400000", "400000", "2500000"]


def test_root_receives_only_changed_requests_as_bounded_numbers(tmp_path):
    pipe = get_relayed(tmp_path, 7, 7, 2**32, -1, "3.1GHz", 1.5, 9)
    assert os.read(pipe, 100) == b"\x07\0\0\0\x09\0\0\0"


def test_only_the_last_request_of_a_burst_is_applied_before_a_pause(tmp_path, pauses, monkeypatch):
    granted = []
    monkeypatch.setattr(frequency, "grant_frequency", lambda *request: granted.append(request[1:]))
    FrequencyGranter(None, "plc").serve_requests(get_relayed(tmp_path, *range(1, 100)))
    assert (granted, pauses.count(frequency.INTERVAL_S)) == ([("plc", 99)], 1)


def test_frequency_request_is_refused_and_logged_by_default(tmp_path, pauses, capfd):
    host, _ = make_tuned_host(tmp_path, make_spec({"plc": make_realtime_vm(frequency="base")}), make_tcc_machine())
    before = host.capture_state()
    FrequencyGranter(host, "plc").serve_requests(get_relayed(tmp_path, 2_500_000))
    assert host.capture_state() == before
    assert "does not grant" in capfd.readouterr().err
