import pytest

from partitioner.model.finding import Refused
from partitioner.spec.types import CacheAllocation, Range
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec


def parse_tuning(**keys):
    return make_spec({"plc": make_realtime_vm(**keys)}).vms["plc"].tuning


@pytest.mark.parametrize(
    ("texts", "share"),
    [
        (["50%", " 50 % ", "50.0%"], CacheAllocation(500_000, "ppm")),
        (["6 ways", "6ways", "6 Ways"], CacheAllocation(6, "ways")),
        (["12MiB", "12 MB", "12m"], CacheAllocation(12 << 20, "bytes")),
    ],
)
def test_cache_allocation_accepts_common_notations(texts, share):
    assert {parse_tuning(cache=text).cache for text in texts} == {share}


def test_frequency_accepts_level_or_range():
    assert (
        parse_tuning(frequency="3.1GHz").frequency
        == parse_tuning(frequency="3100 mhz").frequency
        == Range(3_100_000, 3_100_000)
    )
    assert parse_tuning(frequency=" Base").frequency == Range("base", "base")
    assert parse_tuning(frequency={"max": "base"}).frequency == Range("lowest", "base")


@pytest.mark.parametrize(
    ("vm", "expected_text"),
    [
        (make_realtime_vm(cache="50"), "50%, 6 ways or 12MiB"),
        (make_realtime_vm(cache="0 ways"), "greater than zero"),
        (make_realtime_vm(cache="150%"), "up to 100"),
        (make_realtime_vm(frequency="3.1"), "no unit"),
        (make_realtime_vm(frequency="3,1GHz"), "comma"),
        (make_realtime_vm(frequency="fast"), "lowest, base or turbo"),
        (make_realtime_vm(frequency={"top": "base"}), "top"),
        (make_realtime_vm(idle_latency="10"), "no unit"),
        (make_realtime_vm(memory_bandwidth="50%"), "only a best-effort"),
        (make_realtime_vm(frequency_requests={"max": "base"}), "fixed `frequency`"),
        (make_realtime_vm(frequency="base", frequency_requests={"max": "base"}, agent=False), "agent"),
        (make_best_effort_vm(cache="50%"), "only a realtime"),
        (make_best_effort_vm(cores="shared", frequency="base"), "host too"),
    ],
)
def test_invalid_value_is_refused_with_reason(vm, expected_text):
    with pytest.raises(Refused) as caught:
        make_spec({"vm": vm})
    assert [(finding.code, expected_text in finding.message) for finding in caught.value.findings] == [
        ("spec-invalid", True)
    ]
