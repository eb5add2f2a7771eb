"""The client and the real server, joined by a socket pair."""

import os
import signal
import socket
from threading import Thread

import pytest

from partitioner.lab.inside import server
from partitioner.lab.vm import channel as channel_module
from partitioner.lab.vm.channel import Channel


@pytest.fixture
def channel():
    near, far = socket.socketpair()
    serving = Thread(target=server.serve_requests, args=[far.fileno()])
    serving.start()
    (channel := Channel(near)).await_server(60)
    yield channel
    near.close()
    serving.join()
    far.close()


def call_server(channel, command, stdin=b"", timeout=60):
    out, err = bytearray(), bytearray()
    return channel.call(command, stdin, timeout, out.extend, err.extend), out, err


def test_call_returns_exit_code_and_both_streams(channel):
    assert call_server(channel, "echo out; echo err >&2; exit 4") == (4, b"out\n", b"err\n")


def test_firmware_output_is_not_mistaken_for_the_server():
    near, far = socket.socketpair()
    with near, far:
        far.sendall(b"\x1b[2J{}\nBdsDxe: ")
        with pytest.raises(TimeoutError):
            Channel(near).await_server(0.01)
        far.sendall(b"starting" + server.GREETING + b"\n")
        Channel(near).await_server(60)


def test_large_binary_data_passes_unchanged(channel):
    data = os.urandom(3_000_000)
    assert call_server(channel, "cat", data) == (0, data, b"")


def test_signal_returns_the_same_exit_code_as_a_shell(channel):
    assert call_server(channel, "kill -KILL $$")[0] == 137


def test_background_job_does_not_block_the_command(channel):
    code, out, _ = call_server(channel, "sleep 100 & echo $!")
    os.kill(int(out), signal.SIGKILL)
    assert code == 0


def test_command_past_its_deadline_is_killed_and_the_next_one_runs(channel):
    with pytest.raises(TimeoutError):
        call_server(channel, "sleep 100", timeout=0.05)
    assert call_server(channel, "echo next") == (0, b"next\n", b"")


def test_output_of_an_abandoned_command_is_not_returned_for_the_next(channel):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        channel.call("echo first; exit 9", b"", 60, raise_interrupt, raise_interrupt)
    assert call_server(channel, "sleep 0.1; echo second") == (0, b"second\n", b"")


def test_silent_host_times_out_and_lost_host_raises_connection_error(monkeypatch):
    monkeypatch.setattr(channel_module, "GRACE_S", 0)
    near, far = socket.socketpair()
    with near:
        with far, pytest.raises(TimeoutError):
            call_server(Channel(near), "true", timeout=0.05)
        with pytest.raises(ConnectionError):
            call_server(Channel(near), "true")
