"""CPU sets, in the kernel's list and mask notations."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

from partitioner.model.units import quote_text

Cpus = frozenset[int]

MAX_CPUS = 8192  # the largest NR_CPUS an x86 kernel can be built with
_RANGE = re.compile(r"([0-9]{1,9}|N)(?:-([0-9]{1,9}|N))?")
# Word processors and web pages turn a hyphen into any of these.
_DASH = re.compile(" ?[-\u2010-\u2014\u2212] ?")
_MASK = re.compile(r"(?:0x)?[0-9a-fA-F]+")


def parse_cpus(text: str, last: int | None = None) -> Cpus:
    """Parse a list such as "0-3, 8". `N` stands for `last`; empty text is the empty set, as in sysfs."""

    def parse_cpu(token: str) -> int:
        if token != "N":
            return int(token)
        if last is None:
            raise ValueError(f"{quote_text(text)} uses N, which has no meaning here")
        return last

    ranges = []
    for part in _DASH.sub("-", " ".join(text.upper().split())).replace(",", " ").split():
        match = _RANGE.fullmatch(part)
        if not match:
            raise ValueError(f"{quote_text(text)} is not a CPU list such as 2,4-7")
        low, high = parse_cpu(match[1]), parse_cpu(match[2] or match[1])
        if low > high:
            raise ValueError(f"the range {part} runs backwards")
        if high >= MAX_CPUS:
            raise ValueError(f"CPU {high} is beyond the kernel's limit of {MAX_CPUS} CPUs")
        ranges.append((low, high))
    # Each CPU is added once, however often the ranges overlap.
    cpus: list[int] = []
    for low, high in sorted(ranges):
        cpus += range(max(low, cpus[-1] + 1) if cpus else low, high + 1)
    return frozenset(cpus)


def format_cpus(cpus: Iterable[int]) -> str:
    return _format_cpu_list(cpus if isinstance(cpus, frozenset) else tuple(cpus))


@lru_cache(maxsize=64)  # a plan formats the housekeeping CPUs, which can be thousands, once for each VM
def _format_cpu_list(cpus: Cpus | tuple[int, ...]) -> str:
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def parse_mask(text: str) -> Cpus:
    digits = text.strip().replace(",", "")
    if not _MASK.fullmatch(digits) or (bits := int(digits, 16)).bit_length() > MAX_CPUS:
        raise ValueError(f"{quote_text(text)} is not a hexadecimal mask of up to {MAX_CPUS} CPUs")
    return frozenset(cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1)


def format_mask(cpus: Iterable[int]) -> str:
    """Return `cpus` as a hexadecimal mask in comma-separated groups of 32 bits, as the kernel reads it."""
    bits = sum(1 << cpu for cpu in set(cpus))
    groups = [f"{bits >> shift & 0xFFFFFFFF:08x}" for shift in range(0, bits.bit_length(), 32)]
    return ",".join(reversed(groups)).lstrip("0") or "0"


def union_cpus(sets: Iterable[Iterable[int]]) -> Cpus:
    return frozenset().union(*sets)
