"""Fuzz targets. Each accepts any bytes and raises if an invariant is violated. Seeds are valid inputs."""

import json
import struct
import tomllib
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from partitioner.agent import wire
from partitioner.agent.client import MAX_MESSAGE, Unpacker, pack_message
from partitioner.agent.messages import Counters, Event, RunState, Status
from partitioner.experiment.design import parse_experiment
from partitioner.machine.load import load_machine
from partitioner.model import units
from partitioner.model.address import parse_address
from partitioner.model.codec import decode_json, encode_json
from partitioner.model.cpus import MAX_CPUS, format_cpus, format_mask, parse_cpus, parse_mask
from partitioner.model.finding import Refused
from partitioner.model.plan import Plan
from partitioner.planning.planner import make_plan
from partitioner.report.comparison import compare_runs
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from partitioner.spec.load import load_spec, parse_spec
from partitioner.system.paths import get_shipped_path
from tests.support import imported_results
from tests.support.agents import HELLO

_GOOD = wire.encode_frame(wire.HELLO, msgspec.json.encode(HELLO))
_PARSERS = (
    *(units.parse_size, units.parse_time, units.parse_frequency),
    *(units.parse_rate, units.parse_percent, units.parse_ways),
)


def fuzz_quantities(data):
    text = data.decode(errors="replace")
    for parse in _PARSERS:
        if (value := _try_parse(parse, text)) is not None:
            assert 0 <= value < 2**63
            assert parse(f"\xa0{text.lower()} ") == value
    for parse, write in ((lambda text: parse_cpus(text, 7), format_cpus), (parse_mask, format_mask)):
        if (cpus := _try_parse(parse, text)) is not None:
            assert max(cpus, default=0) < MAX_CPUS
            assert parse(write(cpus)) == cpus
    if address := _try_parse(parse_address, text):
        assert parse_address(str(address)) == address


def fuzz_channel(data):
    """Decode `data` both raw and as the payload of a frame with valid checksums."""
    kind, chunk = data[:2].ljust(2, b"\0")
    framed = wire.encode_frame(kind % 10, data[2:])
    stream = data + framed[:chunk] + _GOOD + framed + _GOOD
    events, decoder = wire.Decoder().feed(stream), wire.Decoder()
    step = 16 + chunk
    pieces = [event for at in range(0, len(stream), step) for event in decoder.feed(stream[at : at + step])]
    # The decoder discards a truncated frame when it finds a header inside it.
    assert pieces == events or _GOOD[:4] in data
    assert pieces[-1] == events[-1] == HELLO
    for message in events:
        assert len(packed := pack_message(message)) <= MAX_MESSAGE
        assert Unpacker(msgspec.msgpack.Decoder(Event)).feed(packed) == [message]
    with suppress(ConnectionError):
        Unpacker(msgspec.msgpack.Decoder(Event)).feed(len(data).to_bytes(4, "little") + data)


def fuzz_results(data):
    with suppress(Refused):
        report = summarise_paths([_save_input("result", data)], Limits(), "us" if len(data) % 2 else None)
        encode_json(compare_runs(report))
        for loop in report.runs[0].loops:
            known = [
                value for value in (loop.wakeup_ns.min, loop.wakeup_ns.p50, loop.wakeup_ns.max) if value is not None
            ]
            assert known == sorted(known)


def fuzz_spec_text(data):
    with suppress(Refused):
        _check_plan(load_spec(_save_input("spec.json" if data[:1] == b"{" else "spec.toml", data)))


def fuzz_spec_values(data):
    """Mutate a valid spec: each four bytes of `data` set one schema key. Mutated text is rarely valid TOML."""
    with suppress(Refused):
        _check_plan(
            parse_spec(
                _mutate_document("spec", tomllib.loads(_read_example("tsn.toml").decode()), data),
                _get_scratch_path() / "spec",
            )
        )


def fuzz_experiment(data):
    base = {"version": 1, "name": "x", "duration": "1s", "spec": tomllib.loads(_read_example("demo.toml").decode())}
    with suppress(Refused):
        read = parse_experiment(_mutate_document("experiment", base, data), _get_scratch_path() / "experiment")
        assert len({slot.directory_name for slot in read.order}) == read.repeats * len(read.arms)


def list_seeds(target):
    if target is fuzz_quantities:
        return [
            text.encode() for text in ("1.5 GiB", "250µs", "3.1GHz", "20Mb/s", "50%", "6 ways", "0-3, N", "[::1]:80")
        ]
    if target is fuzz_channel:
        status = Status(5, (Counters(1),), RunState(1, "running", (Counters(),)))
        messages = {wire.HELLO: replace(HELLO, boot_id=2), wire.STATUS: status}
        payloads = {kind: msgspec.json.encode(message) for kind, message in messages.items()}
        payloads |= {wire.SAMPLES: struct.pack("<II", 0, 32) + bytes(64), wire.BUS_SAMPLES: bytes(16)}
        return [_GOOD, *(bytes([kind, 40]) + payload for kind, payload in payloads.items())]
    if target is fuzz_results:
        threads = [[2, 2, 3, 9], [1, 4]]
        tables = (
            imported_results.make_histogram_text,
            imported_results.make_cyclictest_json,
            imported_results.make_oslat_text,
            imported_results.make_timerlat_text,
        )
        texts = (
            imported_results.make_summary_text(threads),
            imported_results.make_verbose_text(threads),
            *(make_text(threads, 5) for make_text in tables),
        )
        return [text.encode() for text in texts]
    if target is fuzz_spec_text:
        texts = [_read_example(name) for name in ("press-line.toml", "tsn.toml", "unattended.toml")]
        return [*texts, json.dumps(tomllib.loads(texts[0].decode())).encode()]
    return [bytes([number, 0, 0, number]) for number in range(0, 256, 5)]


TARGETS = {
    target.__name__.removeprefix("fuzz_"): target
    for target in (fuzz_quantities, fuzz_channel, fuzz_results, fuzz_spec_text, fuzz_spec_values, fuzz_experiment)
}

_UNITS = ("ns", "us", "s", "B", "MiB", "GiB", "MHz", "b/s", "Mb/s", "%", " ways")
_EXTREMES = (
    *(0, 1, 2, 3, 7, -1, 255, 2**31, 2**64, 1.5, True, False, "", "plc", "hmi", "N", "0-N", "é<&'", [], {}, ["plc"]),
    *(f"{number}{unit}" for number in (0, 1, 100, 10**9) for unit in _UNITS),
)
_NAMES = {"vm": ("plc", "hmi"), "nic": ("field",)}
_FRESH = {
    "network": {"x": {"vms": ["plc", "hmi"]}},
    "shmem": {"x": {"vms": ["plc"], "size": "1MiB"}},
    "gates": [{"open": [0, 1], "duration": "100us"}, {"open": [2, 3], "duration": "150us"}],
}


def _mutate_document(name, document, data):
    keys = _list_schema_keys(name)
    for key, how, choice in struct.iter_unpack("<HBB", data[: min(len(data) // 4 * 4, 48)]):
        path, values = keys[key % len(keys)]
        values = _EXTREMES if how % 4 == 1 or not values else values
        # An earlier edit may have put something else where this one needs a table.
        with suppress(LookupError, TypeError, AttributeError):
            table = document
            for part in path[:-1]:
                table = table[part] if isinstance(part, int) else table.setdefault(part, deepcopy(_FRESH.get(part, {})))
            if how % 4 == 2:
                del table[path[-1]]
            else:
                table[path[-1]] = deepcopy(values[choice % len(values)])
    return document


@cache
def _list_schema_keys(name):
    """Return the path of each key in schema `name`, with its example values."""
    schema = json.loads(get_shipped_path(f"schemas/{name}.json").read_bytes())

    def walk_schema(rule, path):
        rule = schema["$defs"][rule["$ref"].split("/")[-1]] | rule if "$ref" in rule else rule
        choices = [
            *rule.get("enum", ()),
            *rule.get("examples", ()),
            *((True, False) if rule.get("type") == "boolean" else ()),
        ]
        if path and (choices or "properties" not in rule):
            yield path, choices
        for key, inner in rule.get("properties", {}).items():
            yield from walk_schema(inner, (*path, key))
        if isinstance(inner := rule.get("additionalProperties"), dict):
            for key in _NAMES.get(path[-1], ("x",)):
                yield from walk_schema(inner, (*path, key))
        if "items" in rule:
            yield from walk_schema(rule["items"], (*path, 0))

    return list(walk_schema(schema, ()))


def _check_plan(spec):
    """Assert that the plan of `spec` can be stored, and that replanning is idempotent."""
    first = make_plan(spec, _load_test_machine(), None)
    stored = decode_json(encode_json(first), Plan)
    assert encode_json(make_plan(spec, _load_test_machine(), stored)) == encode_json(first)


def _try_parse(parse, text):
    try:
        return parse(text)
    except ValueError as error:
        assert str(error).isprintable()
        return None


def _save_input(name, data):
    (_get_scratch_path() / name).write_bytes(data)
    return _get_scratch_path() / name


def _read_example(name):
    return get_shipped_path(f"examples/{name}").read_bytes()


def _get_scratch_path():
    return Path(_create_scratch_directory().name)


@cache
def _create_scratch_directory():
    return TemporaryDirectory(prefix="rtpart-fuzz-")


@cache
def _load_test_machine():
    return load_machine(Path("core-i7-13800hre"))
