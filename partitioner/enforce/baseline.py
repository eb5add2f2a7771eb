"""The live machine as it would be without rtpart's changes."""

from collections.abc import Sequence
from pathlib import Path
from typing import override

from partitioner.machine.facts import Machine
from partitioner.system.host import System
lazy from partitioner.enforce.journal import read_journal
lazy from partitioner.enforce.registry import get_kind
lazy from partitioner.machine.load import load_machine
lazy from partitioner.machine.probe import probe_machine
lazy from partitioner.resources.common.cached_reads import load_facts


def select_machine(system: System, path: Path | None) -> Machine:
    """Load the machine at `path`, or probe the live one if `path` is None."""
    if path is None:
        return probe_baseline(system)
    return load_machine(path)


def probe_baseline(system: System) -> Machine:
    journal = read_journal(system)
    files = load_facts(system)
    entries = (*journal.originals, *(journal.attempt.steps if journal.attempt else ()))
    for entry in reversed(entries):
        files |= get_kind(entry.setting.kind).get_original_files(entry.setting, entry.snapshot)
    machine = probe_machine(_OverlaySystem(system, files) if files else system)
    for entry in entries:
        machine = get_kind(entry.setting.kind).restore_hidden_facts(entry.setting, entry.snapshot, machine)
    return machine


class _OverlaySystem(System):
    """Reads `files` instead of the real ones. A content of None hides the file."""

    def __init__(self, system: System, files: dict[str, str | None]) -> None:
        super().__init__(system.resolve_path("/"))
        self._system, self._files = system, files

    @override
    def read_bytes(self, path: str, limit: int = -1) -> bytes | None:
        if path not in self._files:
            return self._system.read_bytes(path, limit)
        text = self._files[path]
        return None if text is None else text.encode()

    @override
    def exists(self, path: str) -> bool:
        return self._files[path] is not None if path in self._files else self._system.exists(path)

    @override
    def list_directory(self, path: str) -> Sequence[str]:
        return [name for name in self._system.list_directory(path) if self._files.get(f"{path}/{name}", "") is not None]
