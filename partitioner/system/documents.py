"""Files that users write: TOML or JSON, checked against a shipped schema."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

lazy import jsonschema
lazy import jsonschema_rs

from partitioner.model.codec import LaterVersion, check_version
from partitioner.model.finding import Finding, Refused, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.system.inputs import MAX_DOCUMENT_BYTES, UPGRADE, read_text
from partitioner.system.notation import TooDeep, parse_text, to_plain_data
from partitioner.system.paths import get_shipped_path

MAX_FINDINGS = 50
_CODES_BY_SCHEMA: frozendict[str, FindingCode] = frozendict(
    experiment="experiment-invalid", scenario="scenario-invalid", spec="spec-invalid"
)
_TYPE_NAMES = frozendict(string="text in quotes", integer="a whole number", object="a table", array="a list")


def read_document(path: Path, code: FindingCode, always_json: bool = False, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    """Parse `path` as JSON if its suffix is .json or `always_json` is set, and otherwise as TOML."""
    text = read_text(path, code, limit)
    is_json = always_json or path.suffix.lower() == ".json"
    try:
        data = parse_text(text, is_json)
        check_version(data.get("version") if isinstance(data, dict) else None)
    except LaterVersion as exception:
        raise Refused(make_error(code, f"{path}: {exception}", UPGRADE)) from None
    except TooDeep as exception:
        raise Refused(make_error(code, f"{path}: {exception}", "check that it is the right file")) from None
    except ValueError as exception:
        remedy = "correct the JSON there" if is_json else 'correct the TOML there; text needs plain quotes: "1GiB"'
        raise Refused(make_error(code, f"{path}: {exception}", remedy)) from None
    return data


def convert_document(value: object, source: object, code: FindingCode) -> Any:
    """Convert a document that was built in Python to the data that `read_document` would return for it."""
    try:
        data = to_plain_data(value)
        check_version(data.get("version") if isinstance(data, dict) else None)
    except ValueError as exception:
        remedy = UPGRADE if isinstance(exception, LaterVersion) else "use only values that a TOML file can contain"
        raise Refused(make_error(code, f"{source}: {exception}", remedy)) from None
    return data


def check_document(data: Any, schema: str, source: object, code: FindingCode) -> list[Finding]:
    """Validate `data` against schemas/`schema`.json, and return up to MAX_FINDINGS errors."""
    rules = json.loads(get_shipped_path(f"schemas/{schema}.json").read_bytes())
    if _is_valid(data, rules):
        return []
    # JSON Schema counts 1.0 as an integer; the code behind the schema does not.
    types = jsonschema.Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        jsonschema.Draft202012Validator, type_checker=types
    )
    errors = validator(rules).iter_errors(data)
    descriptions = islice((pair for error in errors for pair in _describe_error(error)), MAX_FINDINGS)
    return [make_error(code, f"{source}: {message}", remedy) for message, remedy in dict.fromkeys(descriptions)]


def load_document(path: Path, schema: str) -> Any:
    """Read `path` and validate it against `schema`. Raise Refused with the schema's finding code if it is invalid."""
    code = _CODES_BY_SCHEMA[schema]
    data = read_document(path, code)
    if findings := check_document(data, schema, path, code):
        raise Refused(*findings)
    return data


def _is_valid(data: Any, rules: dict[str, Any]) -> bool:
    """Validate with jsonschema_rs. jsonschema loads four times slower, so it handles only what this rejects."""
    try:
        return jsonschema_rs.Draft202012Validator(rules).is_valid(data) and not _has_float(data)
    except ValueError:  # a value that JSON does not have, such as a date
        return False


def _has_float(data: Any) -> bool:
    children = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return isinstance(data, float) or any(map(_has_float, children))


def _describe_error(error: jsonschema.ValidationError) -> Iterator[tuple[str, str]]:
    def format_key_path(*keys: str) -> str:
        return ".".join(map(str, [*error.absolute_path, *keys])) or "the top level"

    schema: Any = error.schema
    rule: Any = error.validator_value
    value: Any = error.instance
    formatted_value = json.dumps(value, ensure_ascii=False, default=str)[:80]
    if error.validator == "additionalProperties":
        for key in value:
            if key not in schema["properties"]:
                yield f"{format_key_path(key)}: unknown key", suggest_name(key, schema["properties"])
    elif error.validator == "required":
        for key in rule:
            if key not in value:
                examples = schema.get("properties", {}).get(key, {}).get("examples")
                yield (
                    f"{format_key_path(key)} is missing",
                    f"add `{key} = {json.dumps(examples[0])}`" if examples else f"add `{key}`",
                )
    elif error.validator in ("maxItems", "maxProperties"):
        yield f"{format_key_path()} has {len(value):,} entries, and the limit is {rule:,}", f"keep to {rule:,}"
    elif error.validator == "enum":
        yield f"{format_key_path()}: {formatted_value} is not allowed", suggest_name(str(value), map(str, rule))
    else:
        reason = f"{formatted_value} is not allowed"
        if error.validator == "type":
            expected = [rule] if isinstance(rule, str) else rule
            reason = f"{formatted_value} is not {' or '.join(_TYPE_NAMES.get(name, f'a {name}') for name in expected)}"
        elif error.validator not in ("anyOf", "oneOf", "pattern", "not"):
            reason = error.message[-200:]
        examples = " or ".join(json.dumps(example) for example in schema.get("examples", ()))
        remedy = " ".join(filter(None, [schema.get("description"), examples and f"For example: {examples}"]))
        yield f"{format_key_path()}: {reason}", remedy or f"correct the value of {format_key_path()}"
