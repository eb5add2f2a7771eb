"""Reading and writing the files of the state directory, and their backup copies."""

from contextlib import suppress

import msgspec

from partitioner.model.codec import LaterVersion, decode_json
from partitioner.model.finding import CannotRun, Finding, make_error
from partitioner.system.host import System, write_atomically
from partitioner.system.paths import STATE


class StateDamaged(CannotRun):
    """A state file is missing or corrupt, as opposed to intact and of a later format version."""


def get_backup_path(path: str) -> str:
    return f"{STATE}/backup{path.removeprefix(STATE)}"


def has_state(system: System, path: str) -> bool:
    return system.exists(path) or system.exists(get_backup_path(path))


def read_state[T](system: System, path: str, value_type: type[T]) -> T:
    """Decode `path`, or its backup if `path` is missing or corrupt. A later format version is never bypassed."""
    try:
        return decode_file(system, path, value_type)
    except StateDamaged:
        with suppress(CannotRun):
            return decode_file(system, get_backup_path(path), value_type)
        raise


def decode_file[T](system: System, path: str, value_type: type[T]) -> T:
    try:
        return decode_json(system.resolve_path(path).read_bytes(), value_type)
    except LaterVersion as exception:
        remedy = "use the rtpart that wrote it, or a later one"
        raise CannotRun(make_error("state-unreadable", f"{path}: {exception}", remedy)) from None
    except (OSError, msgspec.DecodeError) as exception:
        # The rest of the state directory, which includes the guests' records, is still valid.
        remedy = (
            f"restore the file; or run `rtpart down`, move the file and {STATE}/{{journal.json,backup}} aside,"
            " reboot, and apply the spec again"
        )
        raise StateDamaged(make_error("state-unreadable", f"{path}: {exception}", remedy)) from None


def write_state(system: System, path: str, data: bytes) -> None:
    """Write `path` and then its backup. Only the write to `path` can fail."""
    system.save_file(path, data)
    _write_backup(system, path, data)


def find_damage(system: System, path: str, value_type: type[object]) -> Finding | None:
    """Return a finding if `path` is damaged and its backup is used instead."""
    try:
        decode_file(system, path, value_type)
    except StateDamaged as damage:
        return make_error("state-unreadable", f"{damage}; its backup is used", "rtpart reconcile")
    return None


def repair_state(system: System, path: str, value_type: type[object]) -> None:
    """Rewrite `path` from its backup if it is damaged, and otherwise update the backup. Requires the lock."""
    data, backup_path = system.read_bytes(path), get_backup_path(path)
    backup_data = system.read_bytes(backup_path)
    if data == backup_data:
        return
    # Whatever cannot be repaired now is reported when it is read or audited.
    with suppress(CannotRun, OSError):
        if not find_damage(system, path, value_type):
            _write_backup(system, path, system.resolve_path(path).read_bytes())
        elif backup_data and not find_damage(system, backup_path, value_type):
            system.save_file(path, backup_data)


def _write_backup(system: System, path: str, data: bytes) -> None:
    backup_path = system.resolve_path(get_backup_path(path))
    try:
        write_atomically(backup_path, data)
    except OSError:
        # An outdated backup would describe a state that the host has left.
        with suppress(OSError):
            backup_path.unlink()
