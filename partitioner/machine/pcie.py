"""Parses the configuration space of a PCI Express device. Only root can read more than its first 64 bytes."""

from collections.abc import Iterator

ADDRESS = r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_FIRST, _EXTENDED = 0x34, 0x100
_EXPRESS, _LINK_CONTROL, _ASPM_BITS = 0x10, 0x10, 0b11
_PTM, _PTM_CONTROL = 0x1F, 8
_DOWNSTREAM_PORT = 6


def is_aspm_enabled(config: bytes) -> bool | None:
    """Return None if the link control register is not within `config`."""
    offset = _find_express_capability(config)
    return (
        bool(config[offset + _LINK_CONTROL] & _ASPM_BITS) if offset and offset + _LINK_CONTROL < len(config) else None
    )


def is_ptm_enabled(config: bytes) -> bool | None:
    """Return None if the device has no PTM capability."""
    offset = next(
        (
            offset
            for offset in _walk_capabilities(config, _EXTENDED, 20, 0xFFC)
            if _read_dword(config, offset) & 0xFFFF == _PTM
        ),
        None,
    )
    return bool(_read_dword(config, offset + _PTM_CONTROL) & 1) if offset else None


def is_downstream_port(config: bytes) -> bool:
    offset = _find_express_capability(config)
    return offset is not None and _read_dword(config, offset) >> 20 & 0xF == _DOWNSTREAM_PORT


def _find_express_capability(config: bytes) -> int | None:
    offsets = _walk_capabilities(config, _read_dword(config, _FIRST) & 0xFC, 8, 0xFC)
    return next((offset for offset in offsets if _read_dword(config, offset) & 0xFF == _EXPRESS), None)


def _walk_capabilities(config: bytes, offset: int, shift: int, mask: int) -> Iterator[int]:
    """Yield the offset of each capability in the linked list at `offset`. A faulty device's list can be cyclic."""
    visited = set()
    while offset and offset not in visited:
        visited.add(offset)
        yield offset
        offset = _read_dword(config, offset) >> shift & mask


def _read_dword(config: bytes, offset: int) -> int:
    return int.from_bytes(config[offset : offset + 4], "little")
