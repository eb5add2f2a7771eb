"""The matrix of an experiment: its factors, their levels, and the combinations that are run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from msgspec import Struct

from partitioner.model.units import GIB, KIB, MIB, MS, SECOND, US, parse_size, parse_time
from partitioner.planning.ablation import FEATURES
from partitioner.spec.table import Table

BARE_METAL, UNPARTITIONED, PARTITIONED = "bare-metal", "unpartitioned-vm", "partitioned-vm"
MAX_ARMS = 1000
FACTORS = ("placement", "variant", *FEATURES, "wake", "period", "working_set", "span", "reads", "load")
_SIZES = frozendict({"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1})
_QUANTITIES: Mapping[str, tuple[Callable[[str], int], Mapping[str, int]]] = frozendict(
    {
        "period": (parse_time, frozendict({"s": SECOND, "ms": MS, "us": US, "ns": 1})),
        "working_set": (parse_size, _SIZES),
        "span": (parse_size, _SIZES),
    }
)


class Level(Struct, frozen=True):
    label: str
    """The normalised text of `value`: equal values have equal labels."""
    value: Any


Combination = dict[str, Level]
_OFF = Level("off", False)


def list_combinations(document: Table, placement: str) -> list[Combination]:
    """Return the combinations to run, with `placement` as the default. Errors are added to `document.findings`."""
    matrix = document.get_table("matrix")
    levels = {"placement": [Level(placement, placement)]} | {key: _parse_levels(matrix, key) for key in matrix.data}
    if variants := document.data.get("variant"):
        levels["variant"] = [Level(name, overlay) for name, overlay in variants.items()]
    levels = {key: levels[key] for key in FACTORS if key in levels}
    excluded = [_parse_exclusion(table, levels) for table in document.get_table_list("exclude")]
    if (count := prod(map(len, levels.values()))) > MAX_ARMS:
        document.refuse_key(
            "matrix", f"it has {count:,} combinations", f"reduce the matrix to at most {MAX_ARMS:,} combinations"
        )
    if document.findings:
        return []
    included: dict[tuple[str, ...], Combination] = {}
    for combination in (dict(zip(levels, values, strict=True)) for values in product(*levels.values())):
        if combination["placement"].value == UNPARTITIONED:
            # Only `isolation` may stay enabled, because changing kernel arguments requires a reboot.
            combination |= {feature: _OFF for feature in FEATURES if feature in levels and feature != "isolation"}
        if not any(all(combination[key].label == label for key, label in rule.items()) for rule in excluded):
            included.setdefault(tuple(level.label for level in combination.values()), combination)
    if not included:
        document.refuse_key("exclude", "no combination is left", "remove an entry from `exclude`")
    return list(included.values())


def get_disabled_features(combination: Combination) -> frozenset[str]:
    default = combination["placement"].value != UNPARTITIONED
    return frozenset(
        feature for feature in FEATURES if not (combination[feature].value if feature in combination else default)
    )


def generate_arm_names(arm_combinations: list[Combination]) -> Iterator[str]:
    """Yield the arm name of each combination, composed of the factors that vary."""
    varied = [
        key for key in arm_combinations[0] if len({combination[key].label for combination in arm_combinations}) > 1
    ] or ["placement"]
    for combination in arm_combinations:
        yield ", ".join(
            combination[key].label if key in ("placement", "variant") else f"{key}={combination[key].label}"
            for key in varied
        )


def _parse_levels(matrix: Table, key: str) -> list[Level]:
    configured = matrix.data[key]
    levels = [
        level
        for value in (configured if isinstance(configured, list) else [configured])
        if (level := _parse_level(matrix, key, value))
    ]
    for label, count in Counter(level.label for level in levels).items():
        if count > 1:
            matrix.refuse_key(key, f"{label} is listed twice", "list it once, and increase `repeats`")
    return levels


def _parse_level(table: Table, key: str, value: Any) -> Level | None:
    if key in FEATURES:
        return Level("on", True) if value in (True, "on") else _OFF
    if isinstance(value, dict):
        return Level(value["name"], value)
    if key not in _QUANTITIES:
        return Level(str(value), value)
    parse, units = _QUANTITIES[key]
    try:
        number = parse(str(value))
    except ValueError as error:
        table.refuse_key(key, str(error), f"correct `{key}`")
        return None
    unit = next(unit for unit, scale in units.items() if number % scale == 0 and (number or scale == 1))
    return Level(f"{number // units[unit]}{unit}", number)


def _parse_exclusion(table: Table, levels: dict[str, list[Level]]) -> dict[str, str]:
    rule = {}
    for key, value in table.data.items():
        labels = [level.label for level in levels.get(key, ())]
        level = None if key in FEATURES and value not in (True, False, "on", "off") else _parse_level(table, key, value)
        if level and level.label in labels:
            rule[key] = level.label
        else:
            remedy = f"use one of: {', '.join(labels)}" if labels else f"name a factor: {', '.join(levels)}"
            table.refuse_key(key, f"the matrix has no {key} of {value!r}", remedy)
    return rule
