import struct
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from partitioner.agent import wire
from partitioner.agent.messages import Samples, StartRun
from tests.support.agents import HELLO, LOOP

GOOD = wire.encode_frame(wire.HELLO, msgspec.json.encode(HELLO))
LONG = wire.encode_frame(wire.SAMPLES, struct.pack("<II", 0, 32) + bytes(3200))
junk = st.lists(st.binary(max_size=80) | st.integers(0, len(LONG) - 40).map(lambda cut: LONG[:cut])).map(b"".join)


@given(junk, junk, st.integers(1, 500))
def test_decoder_finds_complete_frames_among_garbage_and_truncated_frames(first, second, chunk):
    stream, decoder = first + GOOD + second + GOOD, wire.Decoder()
    messages = [message for at in range(0, len(stream), chunk) for message in decoder.feed(stream[at : at + chunk])]
    assert messages == [HELLO, HELLO]
    assert decoder.rejected_bytes == len(first) + len(second)


def test_frame_with_any_byte_changed_is_dropped():
    for at in range(len(GOOD)):
        broken = GOOD[:at] + bytes([GOOD[at] ^ 1]) + GOOD[at + 1 :]
        assert wire.Decoder().feed(broken + GOOD) == [HELLO]


@pytest.mark.parametrize(
    "bad",
    [
        wire.encode_frame(wire.HELLO, msgspec.json.encode(replace(HELLO, kernel="\x1b[2J"))),
        wire.encode_frame(wire.HELLO, msgspec.json.encode(replace(HELLO, kernel="6.12\n"))),
        wire.encode_frame(wire.HELLO, msgspec.json.encode(replace(HELLO, threads=HELLO.threads * 257))),
        wire.encode_frame(wire.HELLO, b'{"kernel": "\xff"}'),
        wire.encode_frame(wire.HELLO, msgspec.json.encode(HELLO), version=2),
        wire.encode_frame(wire.STATUS, b'{"now_ns": -1, "loops": []}'),
        wire.encode_frame(wire.STATUS, b'{"deep": ' + b"[" * 100_000),
        wire.encode_frame(wire.SAMPLES, b"abc"),
        wire.encode_frame(wire.SAMPLES, struct.pack("<II", 0, 0)),
        wire.encode_frame(wire.SAMPLES, struct.pack("<II", 0, 32) + bytes(33)),
        wire.encode_frame(wire.SAMPLES, struct.pack("<II", 0, 32) + bytes(wire.MAX_PAYLOAD)),
    ],
    ids=range(11),
)
def test_message_out_of_bounds_is_rejected(bad):
    decoder = wire.Decoder()
    assert decoder.feed(bad + GOOD) == [HELLO]
    assert decoder.rejected_bytes == len(bad)


def test_newer_agent_may_add_types_keys_and_sample_fields():
    hello = wire.encode_frame(wire.HELLO, msgspec.json.encode(msgspec.to_builtins(HELLO) | {"newer": 1}))
    samples = wire.encode_frame(wire.SAMPLES, struct.pack("<II", 1, 48) + bytes(96))
    decoder = wire.Decoder()
    assert decoder.feed(wire.encode_frame(40, b"newer") + hello + samples) == [HELLO, Samples(1, 48, bytes(96))]
    assert decoder.rejected_bytes == 0


def test_gaps_in_the_sequence_are_counted_within_one_boot():
    decoder = wire.Decoder()
    for sequence, boot_id in ((2**32 - 1, 1), (0, 1), (3, 1), (0, 2)):
        decoder.feed(wire.encode_frame(40, b"", sequence, boot_id))
    assert decoder.lost_frames == 2


def test_longest_command_has_the_fixed_size():
    loop = replace(LOOP, period_ns=2**40, deadline_ns=2**40, working_set_bytes=2**40, reads=2**24, span_bytes=2**40)
    assert len(wire.encode_command(StartRun(2**63 - 1, loop, 2**63 - 1, 2**63 - 1, 2**63 - 1))) == 32 + 512


def test_deeply_nested_payload_grows_stack_by_less_than_one_mebibyte():
    script = """
from partitioner.agent import wire
for depth in (16_000, 200_000):
    assert not list(wire.Decoder().feed(wire.encode_frame(wire.HELLO, b'{"deep": ' + b"[" * depth)))
print(open("/proc/self/status").read().partition("VmStk:")[2].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1024
