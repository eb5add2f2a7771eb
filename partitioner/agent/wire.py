"""Frames to and from an agent, as in guest/protocol/wire.h. The decoder accepts arbitrary bytes."""

import struct
from zlib import crc32

import msgspec

from partitioner.agent.messages import (
    BusSamples,
    Command,
    FromAgent,
    Hello,
    HelloRequest,
    Samples,
    StartLoad,
    StartRun,
    Status,
    Stop,
)
from partitioner.model.units import KIB

VERSION = 1
MAX_PAYLOAD = 256 * KIB
_MAX_JSON_CONTAINERS = MAX_PAYLOAD // 16
"""Bounds the nesting depth. Python limits recursion only by the stack's size, so a guest could occupy all 8 MiB."""
HELLO, STATUS, SAMPLES = 1, 2, 3
BUS_SAMPLES = 8

_MAGIC = b"\xf7RTA"
_FIELDS = struct.Struct("<4sHHIIQI")  # magic, version, type, length, sequence, boot id, payload's CRC
_HEADER_SIZE = _FIELDS.size + 4
_BATCH = struct.Struct("<II")
_COMMANDS = frozendict({HelloRequest: 64, StartRun: 65, StartLoad: 66, Stop: 67})
_COMMAND_SIZE = 512
_HELLO_DECODER = msgspec.json.Decoder(Hello)
_STATUS_DECODER = msgspec.json.Decoder(Status)


def encode_frame(kind: int, payload: bytes, sequence: int = 0, boot_id: int = 0, version: int = VERSION) -> bytes:
    fields = _FIELDS.pack(_MAGIC, version, kind, len(payload), sequence, boot_id, crc32(payload))
    return fields + crc32(fields).to_bytes(4, "little") + payload


def format_arguments(**values: object) -> str:
    return " ".join(f"rtpart.{key}={value}" for key, value in values.items())


def encode_command(command: Command) -> bytes:
    text = ""
    if isinstance(command, StartRun):
        loop = command.loop
        text = format_arguments(
            id=command.id,
            duration=command.duration_ns,
            stall=command.stall_ns,
            period=loop.period_ns,
            deadline=loop.deadline_ns,
            working_set=loop.working_set_bytes,
            span=loop.span_bytes,
            warm_up=command.warm_up_ns,
            reads=loop.reads,
            wake=loop.wake,
        )
    elif isinstance(command, StartLoad):
        text = format_arguments(id=command.id, duration=command.duration_ns, load=command.kind)
    return encode_frame(_COMMANDS[type(command)], text.encode().ljust(_COMMAND_SIZE, b"\0"))


class Decoder:
    """Buffers at most one frame. After garbage or a truncated frame, it resumes at the next complete frame."""

    def __init__(self) -> None:
        self.rejected_bytes = 0
        self.lost_frames = 0
        self.boot_id: int | None = None
        self._sequence = 0
        self._buffer = bytearray()
        self._search_offset = 1

    def feed(self, data: bytes) -> list[FromAgent]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER_SIZE:
            if not self._is_header(0):
                self._reject_bytes(self._find_header(len(buffer)) or len(buffer) - _HEADER_SIZE + 1)
                continue
            _, version, kind, length, sequence, boot_id, checksum = _FIELDS.unpack_from(buffer)
            end = _HEADER_SIZE + length
            if end <= len(buffer) and crc32(payload := bytes(buffer[_HEADER_SIZE:end])) == checksum:
                try:
                    message = _parse_payload(version, kind, payload)
                except msgspec.DecodeError, ValueError, RecursionError, struct.error:
                    self._reject_bytes(end)
                    continue
                self._count_lost_frames(boot_id, sequence)
                self._discard_bytes(end)
                if message:
                    messages.append(message)
            elif start := self._find_header(min(end, len(buffer))):
                self._reject_bytes(start)
            elif end <= len(buffer):
                self._reject_bytes(max(1, end - _HEADER_SIZE + 1))
            else:
                break
        return messages

    def _is_header(self, offset: int) -> bool:
        header = self._buffer[offset : offset + _HEADER_SIZE]
        return (
            len(header) == _HEADER_SIZE
            and header.startswith(_MAGIC)
            and crc32(header[:-4]) == int.from_bytes(header[-4:], "little")
            and _FIELDS.unpack_from(header)[3] <= MAX_PAYLOAD
        )

    def _find_header(self, end: int) -> int | None:
        """Return the offset of the next valid header before `end`, ignoring one at offset 0."""
        offset = self._search_offset
        while (offset := self._buffer.find(_MAGIC, offset, end)) > 0:
            if self._is_header(offset):
                return offset
            offset += 1
        self._search_offset = max(1, end - _HEADER_SIZE)
        return None

    def _discard_bytes(self, size: int) -> None:
        del self._buffer[:size]
        self._search_offset = 1

    def _reject_bytes(self, size: int) -> None:
        self.rejected_bytes += size
        self._discard_bytes(size)

    def _count_lost_frames(self, boot_id: int, sequence: int) -> None:
        if boot_id == self.boot_id:
            self.lost_frames = min(self.lost_frames + (sequence - self._sequence - 1) % 2**32, 2**62)
        self.boot_id, self._sequence = boot_id, sequence


def _parse_payload(version: int, kind: int, payload: bytes) -> FromAgent | None:
    """Decode `payload`, or return None if `kind` is a frame type that a newer agent has added."""
    if version != VERSION:
        raise ValueError(f"the protocol version is {version}, expected {VERSION}")
    if kind == SAMPLES:
        loop, stride = _BATCH.unpack_from(payload)
        return msgspec.convert({"loop": loop, "stride": stride, "records": payload[_BATCH.size :]}, Samples)
    if kind == BUS_SAMPLES:
        return BusSamples(payload)
    if kind in (HELLO, STATUS) and payload.count(b"[") + payload.count(b"{") > _MAX_JSON_CONTAINERS:
        raise ValueError(f"the payload has more than {_MAX_JSON_CONTAINERS} arrays and objects")
    if kind == STATUS:
        return _STATUS_DECODER.decode(payload)
    return _HELLO_DECODER.decode(payload) if kind == HELLO else None
