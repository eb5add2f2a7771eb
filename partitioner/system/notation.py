"""Parsing TOML or JSON to plain data, with a nesting limit that makes later recursion safe."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any
lazy import json
lazy import tomllib

MAX_DEPTH = 32
MAX_INTEGER_BITS = 128
_KEY = r"""[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*(?:{_KEY})[ \t]*\.){{{MAX_DEPTH + 1}}}", re.MULTILINE)
_QUOTED = (
    r'"""(?:[^\\]|\\[\s\S]?)*?(?:"{3,5}|\Z)',
    r"'{3}[\s\S]*?(?:'{3,5}|\Z)",
    r'"(?:[^"\\\n]|\\.)*"?',
    r"'[^'\n]*'?",
)
_QUOTED_OR_SPACE = re.compile(rf"({'|'.join(_QUOTED)}|#.*)|[\xa0\u2000-\u200a\u202f\u3000]")


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def parse_text(text: str, is_json: bool) -> Any:
    """Parse `text` as JSON or TOML. Raises ValueError if it is invalid."""
    try:
        data = (_parse_json if is_json else _parse_toml)(_normalize_spaces(text))
    except RecursionError:
        raise TooDeep from None
    return to_plain_data(data)


def to_plain_data(value: Any, key_path: tuple[str, ...] = ()) -> Any:
    """Convert Python containers, paths and integer types to the types that `json.loads` returns.

    Other values are returned unchanged, for a schema to reject. Raises ValueError if `value` exceeds a limit.
    """
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping | Sequence | Set) and not isinstance(value, bytes | bytearray):
        if len(key_path) >= MAX_DEPTH:
            raise TooDeep
        return _convert_container(value, key_path)
    if hasattr(value, "tolist"):  # a numpy array or scalar
        return to_plain_data(value.tolist(), key_path)
    if isinstance(value, int):
        # Python cannot format an integer of thousands of digits, so no later error message could show it.
        if value.bit_length() > MAX_INTEGER_BITS:
            raise ValueError(f"{_format_key_path(key_path)}: the integer exceeds the limit of {MAX_INTEGER_BITS} bits")
        return int(value)
    return value


def _convert_container(container: Mapping[Any, Any] | Sequence[Any] | Set[Any], key_path: tuple[str, ...]) -> Any:
    if isinstance(container, Mapping):
        if not all(isinstance(key, str) for key in container):
            raise ValueError(f"{_format_key_path(key_path)}: every key must be a string")
        return {str.__str__(key): to_plain_data(item, (*key_path, key)) for key, item in container.items()}
    items = [to_plain_data(item, (*key_path, str(index))) for index, item in enumerate(container)]
    return sorted(items, key=lambda item: (len(str(item)), str(item))) if isinstance(container, Set) else items


def _format_key_path(key_path: tuple[str, ...]) -> str:
    return ".".join(key_path)[:200] or "the top level"


def _parse_json(text: str) -> Any:
    data = json.loads(text, object_pairs_hook=_build_unique_dict)
    if re.search(r"\\u[Dd][89A-Fa-f]", text):
        # JSON can encode a lone surrogate, which cannot be printed or stored. This raises for one.
        json.dumps(data, ensure_ascii=False).encode()
    return data


def _parse_toml(text: str) -> Any:
    # tomllib's time and memory grow with the square of a key's depth.
    if _DEEP_KEY.search(text):
        raise TooDeep
    return tomllib.loads(text)


def _normalize_spaces(text: str) -> str:
    """Replace the no-break spaces of text copied from a web page or a PDF, except in strings, such as a path."""
    return text if text.isascii() else _QUOTED_OR_SPACE.sub(lambda match: match[1] or " ", text)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table
