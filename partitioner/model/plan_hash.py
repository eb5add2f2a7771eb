"""The hash that identifies a plan in audits, runs and metrics."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from partitioner.model.codec import compute_digest, decode_json
from partitioner.model.plan import Plan


def hash_plan(plan: Plan) -> str:
    """Hash what `plan` enforces. Its findings and each setting's `why` do not affect the result."""
    settings = tuple(
        replace(setting, why="", wanted=msgspec.to_builtins(setting.wanted, order="deterministic", str_keys=True))
        for setting in plan.settings
    )
    return compute_digest(_omit_defaults(replace(plan, findings=(), settings=settings)))


def is_same_plan(stored_hash: str, plan: Plan, stored_plan_json: bytes | None = None) -> bool:
    """Return whether a run that recorded `stored_hash` was made under `plan`.

    Earlier releases stored the digest of the entire plan.json. Such a run is compared through `stored_plan_json`,
    the content of its own plan.json, provided that `stored_hash` is the digest of that content.
    """
    expected = hash_plan(plan)
    if stored_hash in (expected, compute_digest(plan)):
        return True
    if stored_plan_json is None or hashlib.sha256(stored_plan_json).hexdigest()[:16] != stored_hash:
        return False
    try:
        return hash_plan(decode_json(stored_plan_json, Plan)) == expected
    except msgspec.DecodeError:
        return False


def _omit_defaults(value: Any) -> Any:
    """Drop Struct fields that have their default value, so that adding an optional field changes no hash."""
    if isinstance(value, msgspec.Struct):
        return {
            field.encode_name: _omit_defaults(item)
            for field in fields(value)
            if (item := getattr(value, field.name))
            != (field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory())
        }
    if isinstance(value, dict):
        return {key: _omit_defaults(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_omit_defaults(item) for item in value]
    return value
