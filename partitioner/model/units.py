"""Parses and formats quantities with units. Each parser raises ValueError with the reason."""

import re
import unicodedata
from collections.abc import Mapping

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
US, MS, SECOND = 10**3, 10**6, 10**9
MBIT, GBIT = 10**6, 10**9
FULL_SCALE = 10**6  # in parts per million

_MAX_VALUE = 2**63 - 1
_SIZES = frozendict({"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB, "TiB": TIB})
_TIMES = frozendict(
    {"ns": 1, "us": US, "ms": MS, "s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND}
)
_FREQUENCIES = frozendict({"kHz": 1, "MHz": 10**3, "GHz": 10**6})
_RATES = frozendict({"b/s": 1, "kb/s": 10**3, "Mb/s": MBIT, "Gb/s": GBIT})

# Memory and caches come in powers of two, so G and GB both mean GiB.
_SIZE_ALIASES = {"byte": "b", "bytes": "b"} | {
    prefix + suffix: f"{prefix}ib" for prefix in "kmgt" for suffix in ("", "b", "i", "byte", "bytes")
}
_TIME_NAMES = {
    "ns": ("nsec", "nanosecond"),
    "us": ("usec", "μsec", "microsecond"),
    "ms": ("msec", "millisecond"),
    "s": ("sec", "second"),
    "min": ("min", "minute"),
    "h": ("hr", "hour"),
    "d": ("day",),
}
_TIME_ALIASES = {"μs": "us", "m": "min"} | {
    name + plural: unit for unit, names in _TIME_NAMES.items() for name in names for plural in ("", "s")
}
_RATE_ALIASES = {prefix + unit: f"{prefix}b/s" for prefix in ("", *"kmg") for unit in ("bit", "bit/s", "bps")}
_QUANTITY = re.compile(r"([0-9]{0,19})(?:\.([0-9]{1,18}))?\s*+([^\s0-9.,]*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9])")


def quote_text(text: str) -> str:
    """Quote and truncate user-supplied `text` for a message, with invisible characters escaped."""
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def parse_size(text: str) -> int:
    """Return bytes."""
    return _parse_rounded_up(text, _SIZES, "1.5GiB", _SIZE_ALIASES)


def parse_time(text: str) -> int:
    """Return nanoseconds."""
    return _parse_rounded_up(text, _TIMES, "250us", _TIME_ALIASES)


def parse_frequency(text: str) -> int:
    """Return kilohertz, the unit of cpufreq."""
    return _parse_rounded_up(text, _FREQUENCIES, "3.1GHz", {})


def parse_rate(text: str) -> int:
    """Return bits per second."""
    if re.search("B(/[Ss]|[Pp][Ss])", text):
        raise ValueError(f"{quote_text(text)} may mean bytes: write bits, as in 100Mb/s")
    return _parse_rounded_up(text, _RATES, "100Mb/s", _RATE_ALIASES)


def parse_percent(text: str) -> int:
    """Return parts per million, rounded down."""
    ppm = _parse_quantity(text, {"%": FULL_SCALE // 100}, "50%", {})[0]
    if not 0 < ppm <= FULL_SCALE:
        raise ValueError(f"{quote_text(text)} is not a percentage above 0 and up to 100, such as 50%")
    return ppm


def parse_ways(text: str) -> int:
    """Return a number of cache ways."""
    ways, remainder = _parse_quantity(text, {"ways": 1}, "6 ways", {"way": "ways"})
    if remainder:
        raise ValueError(f"{quote_text(text)} is not a whole number of ways")
    return ways


def _parse_rounded_up(text: str, units: Mapping[str, int], example: str, aliases: Mapping[str, str]) -> int:
    count, remainder = _parse_quantity(text, units, example, aliases)
    return count + remainder


def _parse_quantity(text: str, units: Mapping[str, int], example: str, aliases: Mapping[str, str]) -> tuple[int, bool]:
    """Return `text` as an integer count of the base unit, and whether a remainder was dropped."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or not (match[1] or match[2]):
        if "," in text:
            raise ValueError(
                f"the comma in {quote_text(text)} is ambiguous: write decimals with a point, as in {example}"
            )
        raise ValueError(f"{quote_text(text)} is not one number with a unit, such as {example}")
    # This makes a mu of the micro sign, and letters of the one-character units of East Asian keyboards.
    integer, decimals, unit = match[1], match[2] or "", unicodedata.normalize("NFKC", match[3]).casefold()
    if not unit:
        raise ValueError(f"{quote_text(text)} has no unit: write it like {example}")
    scale = {name.casefold(): scale for name, scale in units.items()}.get(aliases.get(unit, unit))
    if scale is None:
        raise ValueError(f"{quote_text(text)} has an unknown unit: use one of {', '.join(units)}")
    count, remainder = divmod(int(integer + decimals) * scale, 10 ** len(decimals))
    # A decimal fraction such as 15.625 needs no trailing zero, and nothing is written as thousands of its largest
    # unit, so 3.100GHz has only one meaning too.
    has_padding = decimals.endswith("0") and scale < max(units.values())
    if (remainder or scale == 1 or has_padding) and _THOUSANDS.match(match[0]):
        fraction = decimals.rstrip("0") if decimals.endswith("0") else f"{decimals}0"
        as_thousands, as_decimal = f"{integer}{decimals}{match[3]}", f"{integer}.{fraction}".rstrip(".") + match[3]
        raise ValueError(f"the point in {quote_text(text)} is ambiguous: write {as_thousands} or {as_decimal}")
    if count + bool(remainder) > _MAX_VALUE:
        raise ValueError(f"{quote_text(text)} is too large for any unit")
    return count, bool(remainder)


def format_quantity(value: float, units: Mapping[str, int]) -> str:
    """Format `value` in the largest of the ascending `units` that fits, to two decimals."""
    fitting = [unit for unit, scale in units.items() if scale <= abs(value)]
    unit = fitting[-1] if fitting else next(iter(units))
    return f"{value / units[unit]:.2f}".rstrip("0").rstrip(".") + f" {unit}"


def format_size(size: float) -> str:
    return format_quantity(size, _SIZES)


def format_time(nanoseconds: float) -> str:
    return format_quantity(nanoseconds, _TIMES)


def format_rate(bits_a_second: float) -> str:
    return format_quantity(bits_a_second, _RATES)


def format_frequency(kilohertz: float) -> str:
    return format_quantity(kilohertz, _FREQUENCIES)
