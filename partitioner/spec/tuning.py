"""The keys for caches, frequencies and idle states."""

import re
from typing import Literal

from partitioner.model.units import (
    FULL_SCALE,
    parse_frequency,
    parse_percent,
    parse_size,
    parse_time,
    parse_ways,
    quote_text,
)
from partitioner.spec.table import Table
from partitioner.spec.types import FLOATING, CacheAllocation, HostTuning, Level, Range, VmTuning

_NAMED: tuple[Level, ...] = ("lowest", "base", "turbo")


def read_vm_tuning(table: Table, agent: bool) -> VmTuning:
    data = table.data
    tuning = VmTuning(
        cache=table.parse_value("cache", _parse_cache_allocation),
        bandwidth_percent=table.parse_value("memory_bandwidth", lambda text: parse_percent(text) * 100 // FULL_SCALE),
        frequency=_read_range(table, "frequency"),
        frequency_requests=_read_range(table, "frequency_requests"),
        idle_latency_ns=table.parse_value("idle_latency", _parse_latency),
    )
    if data.get("cores") == "shared":
        for key in table.select_keys("memory_bandwidth", "frequency", "frequency_requests"):
            table.refuse_key(
                key, "it would apply to the host too, whose cores this VM shares", "set `cores` to a number"
            )
    if "frequency_requests" in data:
        if not agent:
            table.refuse_key("frequency_requests", "only the agent can carry a request", "set `agent = true`")
        if "frequency" not in data or (tuning.frequency and tuning.frequency.min != tuning.frequency.max):
            reason = "it needs one fixed `frequency` to start from"
            table.refuse_key("frequency_requests", reason, 'write `frequency = "base"`')
    return tuning


def read_host_tuning(table: Table) -> HostTuning:
    if "cache_ways" in table.data and table.data.get("cache_backend") != "msr":
        table.refuse_key("cache_ways", "it applies only to the MSR back end", 'add `cache_backend = "msr"`')
    uncore = _read_range(table, "uncore_frequency")
    if uncore and "base" in (uncore.min, uncore.max):
        table.refuse_key("uncore_frequency", "the uncore has no base frequency", 'use a number, such as "2.1GHz"')
    return HostTuning(
        frequency=_read_range(table, "frequency"),
        uncore_frequency=uncore,
        gpu_khz=table.parse_value("gpu_frequency", parse_frequency),
        **table.select_keys("cache_backend", "cache_ways", "confine_gpu"),
    )


def _parse_cache_allocation(text: str) -> CacheAllocation:
    if "%" in text:
        share = CacheAllocation(parse_percent(text), "ppm")
    elif "way" in text.lower():
        share = CacheAllocation(parse_ways(text), "ways")
    elif "," in text or re.search("[0-9].*[A-Za-z]", text[:60]):
        share = CacheAllocation(parse_size(text), "bytes")
    else:
        raise ValueError(f"{quote_text(text)} is not a share such as 50%, 6 ways or 12MiB")
    if not share.amount:
        raise ValueError("a cache allocation must be greater than zero")
    return share


def _parse_latency(text: str) -> int | Literal["any"]:
    return "any" if text.strip().lower() == "any" else parse_time(text)


def _parse_level(text: str) -> Level:
    if named := next((name for name in _NAMED if name == text.strip().lower()), None):
        return named
    if not re.search("[0-9]", text):
        raise ValueError(f"{quote_text(text)} is neither a frequency such as 3.1GHz, nor lowest, base or turbo")
    return parse_frequency(text)


def _parse_fixed_range(text: str) -> Range:
    return FLOATING if text.strip().lower() == "floating" else Range(_parse_level(text), _parse_level(text))


def _read_range(table: Table, key: str) -> Range | None:
    if not isinstance(table.data.get(key), dict):
        return table.parse_value(key, _parse_fixed_range)
    low, high = (table.get_table(key).parse_value(end, _parse_level) for end in ("min", "max"))
    return Range("lowest" if low is None else low, "turbo" if high is None else high)
