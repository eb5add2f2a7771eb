"""rtpart's netlink messages, against the structures of linux/pkt_sched.h packed with `struct`."""

import struct

import pytest

from partitioner.model.tsn import Filter
from partitioner.system.net.netlink import decode_filter, encode_filter
from partitioner.system.net.qdiscs import decode_options, encode_options

MAP = {"map": [1] * 8 + [0] * 8, "queues": [[1, 0], [1, 1]]}
PRIOMAP = bytes([2, *MAP["map"], 0]) + struct.pack("32H", 1, 1, *[0] * 14, 0, 1, *[0] * 14)
TAPRIO = MAP | {"gates": [[1, 300]], "base_ns": 7, "cycle_ns": 300, "flags": 2}


def pack_attribute(number, data):
    return struct.pack("HH", 4 + len(data), number) + data + bytes(-len(data) % 4)


def pack_u32(number, value):
    return pack_attribute(number, struct.pack("I", value))


SCHEDULE = pack_attribute(2, pack_attribute(1, pack_attribute(2, b"\0") + pack_u32(3, 1) + pack_u32(4, 300)))
SCHEDULE += pack_attribute(3, struct.pack("q", 7)) + pack_attribute(8, struct.pack("q", 300))
CBS = {"offload": 1, "hicredit": 30, "locredit": -1470, "idleslope": 20000, "sendslope": -980000}


@pytest.mark.parametrize(
    ("kind", "options", "data"),
    [
        (
            "taprio",
            TAPRIO | {"preemptible": [1]},
            pack_attribute(1, PRIOMAP)
            + SCHEDULE
            + pack_u32(10, 2)
            + pack_attribute(0x800C, pack_u32(1, 1) + pack_u32(3, 2)),
        ),
        ("mqprio", MAP, PRIOMAP + bytes(2)),
        ("etf", {"delta": 9, "clockid": 11, "flags": 2}, pack_attribute(1, struct.pack("iiI", 9, 11, 2))),
        ("cbs", CBS, pack_attribute(1, struct.pack("B3xiiii", *CBS.values()))),
        ("pfifo", {"raw": "4d000000"}, struct.pack("I", 77)),
    ],
)
def test_options_match_kernel_structures(kind, options, data):
    assert encode_options(kind, options) == data
    assert decode_options(kind, data) == options


def test_pending_schedule_is_decoded():
    assert decode_options(
        "taprio", pack_attribute(1, PRIOMAP) + pack_u32(10, 2) + pack_attribute(7, SCHEDULE)
    ) == TAPRIO | {"pending": True}


def test_codel_times_survive_round_trip():
    def round_like_kernel(microseconds):
        return ((microseconds * 1000 >> 10) << 10) // 1000

    dumped = round_like_kernel(5000)
    data = encode_options("fq_codel", {"raw": (pack_u32(2, 777) + pack_u32(1, dumped)).hex()})
    assert (data[:8], round_like_kernel(struct.unpack("I", data[12:])[0])) == (pack_u32(2, 777), dumped)


@pytest.mark.parametrize("rule", [Filter(0xA064, 9), Filter(0, 8), Filter(None, 11)])
def test_filter_survives_round_trip(rule):
    assert list(decode_filter(encode_filter(rule))) == [rule]
