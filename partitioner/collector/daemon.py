"""The collector's process. Root finds and connects the channel; only an unprivileged child reads from it."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from partitioner.agent.client import SOCKETS, get_socket_path, open_socket_address
from partitioner.collector.frequency import FrequencyGranter, FrequencyRequester
from partitioner.collector.relay import Relay
from partitioner.system.host import System
from partitioner.system.process import drop_privileges
from partitioner.system.vms.live_domain import read_channel_path

RETRY_S = 0.5
_CONNECT_TIMEOUT_S = 0.5


def run_collector(system: System, vm_name: str, find_channel: Callable[[], str | None]) -> NoReturn:
    """Serve `vm_name` forever. `find_channel` is called for each connection, because the path changes at VM start."""
    listener, granter = _open_listener(system, vm_name), FrequencyGranter(system, vm_name)
    while True:
        if channel := _connect_channel(find_channel()):
            with channel:
                parent, (request_reader, request_writer) = os.getpid(), os.pipe()
                if not (child := os.fork()):
                    _relay_unprivileged(listener, channel, request_writer, parent)
            os.close(request_writer)
            granter.serve_requests(request_reader)
            os.close(request_reader)
            os.waitpid(child, 0)
        with closing(Relay(listener, None)) as relay:
            deadline = time.monotonic() + RETRY_S
            while (remaining_s := deadline - time.monotonic()) > 0:
                relay.step(remaining_s)


def _open_listener(system: System, vm_name: str) -> socket.socket:
    directory = system.resolve_path(SOCKETS)
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    path = system.resolve_path(get_socket_path(vm_name))
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with open_socket_address(path) as address:
        listener.bind(address)
    path.chmod(0o600)
    listener.listen()
    return listener


def _connect_channel(path: str | None) -> socket.socket | None:
    if path is None:
        return None
    channel = socket.socket(socket.AF_UNIX)
    channel.settimeout(_CONNECT_TIMEOUT_S)
    try:
        with open_socket_address(path) as address:
            channel.connect(address)
    except OSError:
        # The VM is starting or stopping. Clients receive a status without a channel.
        channel.close()
        return None
    return channel


def _relay_unprivileged(listener: socket.socket, channel: socket.socket, request_writer: int, parent: int) -> NoReturn:
    try:
        drop_privileges(listener.fileno(), channel.fileno(), request_writer)
        with closing(Relay(listener, channel, FrequencyRequester(request_writer))) as relay:
            while relay.step(1) and os.getppid() == parent:
                pass
    except BaseException as exception:
        os.write(2, f"the collector failed: {exception!r}\n".encode())
        os._exit(1)
    os._exit(0)


def main(system: System, vm_name: str) -> NoReturn:
    run_collector(system, vm_name, lambda: read_channel_path(system, vm_name))
