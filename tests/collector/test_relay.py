import socket
import struct
import tracemalloc

import msgspec
import pytest

from partitioner.agent import wire
from partitioner.agent.client import Unpacker, open_socket_address, pack_message
from partitioner.agent.messages import Busy, Event, HelloRequest, StartLoad, Status, Stop
from partitioner.collector import relay
from partitioner.model.units import MIB
from tests.support.agents import HELLO

STATUS = Status(5, ())
LIVE_STATUS = wire.encode_frame(wire.HELLO, msgspec.json.encode(HELLO), 0, 1) + wire.encode_frame(
    2, msgspec.json.encode(STATUS), 1, 1
)


class Harness:
    """A relay that runs only when the test steps it."""

    def __init__(self, directory):
        self.path = directory / "socket"
        listener = socket.socket(socket.AF_UNIX)
        with open_socket_address(self.path) as address:
            listener.bind(address)
        listener.listen()
        self.guest, channel = socket.socketpair()
        self.guest.settimeout(5)
        self.relay = relay.Relay(listener, channel)
        self.first_commands = self.receive_bytes(self.guest)

    def step_relay(self):
        for _ in range(4):
            self.relay.step(0)

    def receive_bytes(self, connection):
        self.step_relay()
        return connection.recv(MIB)

    def receive_events(self, client):
        return Unpacker(msgspec.msgpack.Decoder(Event)).feed(self.receive_bytes(client))

    def send_bytes(self, connection, data):
        connection.sendall(data)
        self.step_relay()

    def connect_client(self):
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(5)
        with open_socket_address(self.path) as address:
            client.connect(address)
        return client, self.receive_events(client)[0]


@pytest.fixture
def harness(tmp_path):
    return Harness(tmp_path)


def test_new_collector_stops_the_run_of_an_earlier_one(harness):
    assert harness.first_commands == wire.encode_command(Stop()) + wire.encode_command(HelloRequest())


def test_agent_is_silent_before_its_first_status_and_after_it_stops(harness, monkeypatch):
    assert harness.connect_client()[1].silent
    harness.send_bytes(harness.guest, b"noise" + LIVE_STATUS)
    status = harness.connect_client()[1]
    assert (status.silent, status.kernel, status.preempt_rt, status.rejected_bytes) == (False, "6.12.0-rt", True, 5)
    monkeypatch.setattr(relay, "SILENT_AFTER_S", 0)
    assert harness.connect_client()[1].silent


def test_one_client_commands_at_a_time_and_its_work_ends_when_it_leaves(harness):
    first, second = harness.connect_client()[0], harness.connect_client()[0]
    load = StartLoad(1, "cpu", 5)
    harness.send_bytes(first, pack_message(load))
    harness.send_bytes(second, pack_message(Stop()))
    assert harness.receive_bytes(harness.guest) == wire.encode_command(load)
    assert harness.receive_events(second) == [Busy()]
    harness.send_bytes(harness.guest, LIVE_STATUS)
    assert harness.receive_events(first) == [HELLO, STATUS]
    first.close()
    assert harness.receive_bytes(harness.guest) == wire.encode_command(Stop())


def test_client_that_never_reads_uses_bounded_memory_and_blocks_no_other(harness):
    slow = harness.connect_client()[0]
    harness.send_bytes(slow, pack_message(HelloRequest()))
    harness.send_bytes(harness.guest, LIVE_STATUS)
    batch = wire.encode_frame(wire.SAMPLES, struct.pack("<II", 0, 32) + bytes(65536), 2, 1)
    tracemalloc.start()
    for _ in range(400):
        harness.send_bytes(harness.guest, batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert relay.MAX_BACKLOG < peak < 12 * MIB
    assert harness.connect_client()[1].connected


@pytest.mark.parametrize("invalid_message", [b"\xff" * 8, b"\x02\0\0\0no"])
def test_client_is_disconnected_after_an_invalid_message(harness, invalid_message):
    client = harness.connect_client()[0]
    harness.send_bytes(client, invalid_message)
    assert harness.receive_bytes(client) == b""


def test_idle_clients_are_disconnected_for_new_ones(harness):
    clients = [harness.connect_client()[0] for _ in range(relay.MAX_CLIENTS + 1)]
    assert harness.receive_bytes(clients[0]) == b""


def test_backlog_of_a_slow_client_stays_near_its_limit_and_keeps_its_order(harness):
    client, unpacker = harness.connect_client()[0], Unpacker(msgspec.msgpack.Decoder(Event))
    harness.send_bytes(client, pack_message(Stop()))
    harness.send_bytes(harness.guest, wire.encode_frame(wire.HELLO, msgspec.json.encode(HELLO), 0, 1))
    indices = []
    tracemalloc.start()
    for index in range(600):
        payload = struct.pack("<IIQ", 0, 32, index) + bytes(32768 - 8)
        harness.send_bytes(harness.guest, wire.encode_frame(wire.SAMPLES, payload, index + 1, 1))
        if index % 50 == 0:
            events = (event for event in unpacker.feed(client.recv(MIB // 4)) if event != HELLO)
            indices += (int.from_bytes(event.records[:8], "little") for event in events)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert relay.MAX_BACKLOG < peak < relay.MAX_BACKLOG + MIB
    assert len(indices) > 20
    assert indices == list(range(len(indices)))
