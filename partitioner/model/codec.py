"""Deterministic JSON encoding of rtpart's data: equal data produces equal bytes."""

from codecs import BOM_UTF8
lazy import hashlib
lazy from ipaddress import IPv4Interface

import msgspec

VERSION = 1
"""The version of every format. A release that raises it continues to read the earlier versions."""


class LaterVersion(msgspec.DecodeError):
    pass


class _Versioned(msgspec.Struct):
    version: object = None


def check_version(version: object) -> None:
    """Raise LaterVersion if `version` is too new. Call this first: a later format can redefine any other key."""
    if type(version) is int and version > VERSION:
        raise LaterVersion(f"it has format version {version}, and this rtpart reads version {VERSION}")


def decode_json[T](data: bytes, struct_type: type[T]) -> T:
    """Decode `data`, the output of `encode_json`, as `struct_type`. Raise msgspec.DecodeError with the reason."""
    data = data.removeprefix(BOM_UTF8)
    try:
        check_version(msgspec.json.decode(data, type=_Versioned).version)
        return msgspec.json.decode(data, type=struct_type)
    except (UnicodeError, RecursionError) as exception:
        raise msgspec.DecodeError(str(exception)) from None


def encode_json(data: object) -> bytes:
    plain = msgspec.to_builtins(data, order="deterministic", str_keys=True, enc_hook=_encode_address)
    return msgspec.json.format(msgspec.json.encode(plain), indent=2) + b"\n"


def _encode_address(value: object) -> str:
    """A spec's network address is the only value that msgspec cannot encode itself."""
    if not isinstance(value, IPv4Interface):
        raise TypeError(f"cannot encode a value of type {type(value).__name__}")
    return str(value)


def compute_digest(data: object) -> str:
    return hashlib.sha256(encode_json(data)).hexdigest()[:16]
