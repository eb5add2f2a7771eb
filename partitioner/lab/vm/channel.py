"""The client of inside/server.py, which runs commands in the lab host over a virtio-serial port."""

import socket
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import msgspec

from partitioner.lab.inside.server import GREETING

PORT_NAME = "org.rtpart.lab.0"
# The time after a command's deadline within which the server must report that it killed the command.
GRACE_S = 20

Listener = Callable[[bytes], None]


class Completed(NamedTuple):
    code: int
    out: str
    err: str


class _Reply(msgspec.Struct, frozen=True):
    id: int
    out: bytes = b""
    err: bytes = b""
    code: int | msgspec.UnsetType | None = msgspec.UNSET


class Channel:
    """Raises TimeoutError after a deadline, and ConnectionError if the host has stopped."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._ids = count()
        self._received = b""

    def close(self) -> None:
        self._connection.close()

    def await_server(self, timeout: float) -> None:
        """Wait for the server's first line. UEFI also opens the port, and would consume a command sent before it."""
        deadline = time.monotonic() + timeout
        while not self._read_line(deadline).endswith(GREETING):
            pass

    def call(self, command: str, stdin: bytes, timeout: float, on_out: Listener, on_err: Listener) -> int:
        request_id = next(self._ids)
        deadline = time.monotonic() + timeout + GRACE_S
        request = {"id": request_id, "command": command, "stdin": stdin, "timeout": timeout}
        self._connection.settimeout(timeout + GRACE_S)
        self._connection.sendall(msgspec.json.encode(request) + b"\n")
        while True:
            reply = msgspec.json.decode(self._read_line(deadline), type=_Reply)
            if reply.id != request_id:
                continue
            if reply.out:
                on_out(reply.out)
            if reply.err:
                on_err(reply.err)
            if reply.code is None:
                raise TimeoutError
            if reply.code is not msgspec.UNSET:
                return reply.code

    def _read_line(self, deadline: float) -> bytes:
        while b"\n" not in self._received:
            if (remaining_s := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._connection.settimeout(remaining_s)
            if not (data := self._connection.recv(1 << 16)):
                raise ConnectionError
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return line
