"""The differences between two machines, from their saved `inspect --json` or `audit --json` output."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from partitioner.machine.facts import Machine
from partitioner.machine.load import convert_machine, load_machine
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.identity import remove_identity
from partitioner.model.inventory import Inventory
from partitioner.model.setting import Audit
from partitioner.system.documents import read_document
from partitioner.system.inputs import MAX_SAVED_BYTES, UPGRADE

_CODE: FindingCode = "diff-invalid"
_SAVE_REMEDY = "save `rtpart inspect --json` or `rtpart audit --json` on each machine"
_IDENTITY_KEYS = ("identity", "hostname", "serial", "plan_hash", "generation")

Facts = dict[str, Any]


class Difference(Struct, frozen=True):
    """One fact that differs. `a` or `b` is None if that machine does not have the fact."""

    key: str
    a: Any
    b: Any


class HostComparison(Struct, frozen=True):
    kind: Literal["inspect", "audit"]
    same: bool
    differences: tuple[Difference, ...]
    identity: tuple[Difference, ...]
    """The facts that are unique to each machine. They do not affect `same`."""


class _Audit(Audit, frozen=True, kw_only=True):
    inventory: Inventory = field(name="box")


def compare_hosts(path_a: Path, path_b: Path) -> HostComparison:
    a, b = _load_document(path_a), _load_document(path_b)
    if isinstance(a, Machine) and isinstance(b, Machine):
        return _compare_facts("inspect", dict(_list_machine_facts(a, b)), dict(_list_machine_facts(b, a)))
    if isinstance(a, _Audit) and isinstance(b, _Audit):
        return _compare_facts("audit", dict(_list_audit_facts(a, b)), dict(_list_audit_facts(b, a)))
    machine, audit = (path_a, path_b) if isinstance(a, Machine) else (path_b, path_a)
    raise Refused(
        make_error(_CODE, f"{machine} describes a machine, and {audit} is an audit", "pass two machines or two audits")
    )


def _load_document(path: Path) -> Machine | _Audit:
    if path.is_dir() or not path.exists():
        return load_machine(path)
    try:
        data = read_document(path, _CODE, always_json=True, limit=MAX_SAVED_BYTES)
    except Refused as error:
        (finding,) = error.findings
        raise Refused(
            finding if finding.remedy == UPGRADE else make_error(_CODE, finding.message, _SAVE_REMEDY)
        ) from None
    if isinstance(data, dict) and "cores" in data:
        return convert_machine(data, path)
    if isinstance(data, dict) and set(data) == {"findings"}:
        raise Refused(
            make_error(_CODE, f"{path} is the output of a command that failed", "see its findings; " + _SAVE_REMEDY)
        )
    try:
        return msgspec.convert(data, _Audit)
    except msgspec.ValidationError as error:
        raise Refused(make_error(_CODE, f"{path} is neither a machine nor an audit: {error}", _SAVE_REMEDY)) from None


def _compare_facts(kind: Literal["inspect", "audit"], a: Facts, b: Facts) -> HostComparison:
    differences: list[Difference] = []
    identity: list[Difference] = []
    for key in a | b:
        value_a, value_b = a.get(key), b.get(key)
        if value_a == value_b:
            continue
        if isinstance(value_a, frozenset) or isinstance(value_b, frozenset):
            value_a, value_b = _subtract_sets(value_a, value_b), _subtract_sets(value_b, value_a)
        is_identity = key in _IDENTITY_KEYS or remove_identity(_format_json(value_a)) == remove_identity(
            _format_json(value_b)
        )
        (identity if is_identity else differences).append(Difference(key, value_a, value_b))
    return HostComparison(kind, not differences, tuple(differences), tuple(identity))


def _subtract_sets(members: Any, other_members: Any) -> list[Any] | None:
    """Return the sorted `members` that are not in `other_members`, or None if `members` is None."""
    return None if members is None else sorted(members - (other_members or frozenset()))


def _format_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _list_machine_facts(machine: Machine, other: Machine) -> Iterator[tuple[str, Any]]:
    facts = msgspec.structs.asdict(machine)
    # NICs and nodes are keyed by name, so that an additional one does not shift the indices of the others.
    common_nics = {nic.name for nic in other.nics}
    facts["nics"] = {nic.name: nic if nic.name in common_nics else nic.driver or "present" for nic in machine.nics}
    del facts["firmware"]  # it follows from the other facts, and a capture has none
    facts["nodes"] = {node.id: node for node in machine.nodes}
    facts["cores"] = {"count": len(machine.cores)}
    for core in machine.cores:
        location = ", ".join(
            f"{name} {part}" for name in ("package", "node") if (part := getattr(core, name)) is not None
        )
        facts["cores"].setdefault(f"{core.type or 'of one type'} ({location})".removesuffix(" ()"), []).append(
            core.cpus
        )
    facts["iommu_groups"] = machine.iommu_groups and {
        key: " ".join(devices) for key, devices in machine.iommu_groups.items()
    }
    return _flatten_facts("", facts)


def _list_audit_facts(audit: _Audit, other: _Audit) -> Iterator[tuple[str, Any]]:
    """Yield the facts of `audit`. Omit the found value of a setting that is ok in `other` too: it is only a reading."""
    yield from (("ok", audit.ok), ("generation", audit.generation))
    yield from _flatten_facts("", audit.inventory)
    states = {setting.key: setting.state for setting in other.settings}
    for setting in audit.settings:
        if setting.key not in states:
            yield f"{setting.key}: wanted", setting.wanted
            continue
        yield from ((f"{setting.key}: state", setting.state), (f"{setting.key}: wanted", setting.wanted))
        if (setting.state, states[setting.key]) != ("ok", "ok"):
            yield f"{setting.key}: found", setting.found
    yield from ((f"firmware.{line.setting}", line.found or line.state) for line in audit.firmware)
    yield "findings", frozenset(f"{finding.severity} {finding.code}" for finding in audit.findings)


def _flatten_facts(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _flatten_facts(f"{key}.{name}".lstrip("."), member)
    elif isinstance(value, tuple) and value and isinstance(value[0], Struct):
        yield from _flatten_facts(key, dict(enumerate(value)))
    elif isinstance(value, frozenset) and key.endswith("cpus"):
        yield key, format_cpus(value)
    elif isinstance(value, list | tuple) and all(isinstance(item, frozenset) for item in value):
        yield key, " ".join(map(format_cpus, value)) or None
    else:
        yield key, value if isinstance(value, frozenset) else msgspec.to_builtins(value, order="deterministic")
