"""The client of a VM's collector: length-prefixed MessagePack on a socket that only root can open."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from partitioner.agent.messages import AgentStatus, Command, Event
from partitioner.model.units import MIB
from partitioner.system.host import System
from partitioner.system.paths import RUN

SOCKETS = f"{RUN}/collectors"
MAX_MESSAGE = MIB
_PREFIX_SIZE = 4
_TIMEOUT_S = 10


def get_socket_path(vm_name: str) -> str:
    return f"{SOCKETS}/{vm_name}.sock"


@contextmanager
def open_socket_address(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield a short alias of `path`, because a Unix socket address is limited to 107 bytes."""
    directory_fd = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory_fd}/{os.path.basename(path)}"
    finally:
        os.close(directory_fd)


def pack_message(message: Event | Command) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_PREFIX_SIZE, "little") + body


class Unpacker[Message]:
    def __init__(self, decoder: msgspec.msgpack.Decoder[Message]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Append `data` and return the completed messages. Raises ConnectionError on EOF or an invalid message."""
        if not data:
            raise ConnectionError("the connection was closed")
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _PREFIX_SIZE:
            end = _PREFIX_SIZE + int.from_bytes(buffer[:_PREFIX_SIZE], "little")
            if end > MAX_MESSAGE:
                raise ConnectionError(f"a message of {end} bytes exceeds the limit of {MAX_MESSAGE}")
            if end > len(buffer):
                break
            try:
                messages.append(self._decoder.decode(buffer[_PREFIX_SIZE:end]))
            except msgspec.DecodeError, UnicodeError, RecursionError:
                raise ConnectionError("a message is malformed") from None
            del buffer[:end]
        return messages


class Client:
    """A connection to a collector. Its first command claims the agent; closing it stops what it started."""

    def __init__(self, system: System, vm_name: str, timeout_s: float = _TIMEOUT_S) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._unpacker: Unpacker[Event] = Unpacker(msgspec.msgpack.Decoder(Event))
        try:
            self._socket.settimeout(timeout_s)
            with open_socket_address(system.resolve_path(get_socket_path(vm_name))) as address:
                self._socket.connect(address)
            while not (events := self.receive()):
                pass
            if not isinstance(events[0], AgentStatus):
                raise ConnectionError("the collector did not begin with its status")
        except OSError:
            self.close()
            raise
        self.status = events[0]

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, command: Command) -> None:
        self._socket.sendall(pack_message(command))

    def receive(self) -> list[Event]:
        return self._unpacker.feed(self._socket.recv(MAX_MESSAGE))

    def close(self) -> None:
        self._socket.close()


def read_agent_status(system: System, vm_name: str, timeout_s: float = _TIMEOUT_S) -> AgentStatus | None:
    """Return the status that the collector of `vm_name` reports, or None if it does not respond."""
    try:
        with closing(Client(system, vm_name, timeout_s)) as client:
            return client.status
    except OSError:
        return None
