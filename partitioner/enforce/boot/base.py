"""The interface of a boot loader, and rtpart's marked block in a configuration file."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from partitioner.machine.kernel import read_running_arguments
from partitioner.model.cmdline import find_last, parse_cmdline
from partitioner.system.host import System

FileChanges = dict[str, str | None]
"""Contents by path, in a write order that leaves the host bootable after each step. None removes a file."""

_BEGIN, _END = "\n# BEGIN rtpart: `rtpart undo` removes this block\n", "# END rtpart\n"
_BLOCK = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)


class UnsupportedLoader(OSError):
    """rtpart cannot add an entry to this boot loader. The message contains the reason."""


class EntryArgument(Struct, frozen=True):
    """One kernel argument of an entry, or a variable that expands to several."""

    source: str
    """In the boot loader's syntax, with the whitespace that follows it."""
    expansions: tuple[str, ...]
    """What the kernel receives. There are several if the argument contains a variable that is set conditionally."""


class HostEntry(Struct, frozen=True):
    """A boot entry that rtpart does not manage."""

    arguments: str
    text: str
    parsed_arguments: tuple[EntryArgument, ...]


class ManagedEntry(Struct, frozen=True):
    """A copy of `host_entry` with other kernel `arguments`."""

    name: str
    title: str
    host_entry: HostEntry
    arguments: str


class Loader(ABC):
    def __init__(self, system: System, directory: str) -> None:
        self.system, self.directory = system, directory

    @abstractmethod
    def has_booted_running_kernel(self) -> bool: ...

    @abstractmethod
    def read_host_entries(self) -> dict[str, HostEntry]:
        """Return the unmanaged entry for each kernel release, or raise UnsupportedLoader."""

    @abstractmethod
    def render_files(self, default: ManagedEntry | None, trial: ManagedEntry | None) -> FileChanges:
        """Return the file changes that make `default` and `trial` the only managed entries."""

    def quote_argument(self, argument: str) -> str:
        return argument

    def get_trial_limitation(self) -> str | None:
        """Return the reason if this loader cannot boot an entry exactly once."""
        return None

    def get_conditional_defaults(self) -> list[str]:
        """Return the entries that the unmanaged configuration selects under a condition, such as a boot counter."""
        return []

    def select_installation_entries(self, candidates: Sequence[tuple[str, HostEntry]]) -> dict[str, HostEntry]:
        """Return the first entry for each release. If any entry has the running `root=`, ignore those with another."""
        running_root = find_last(read_running_arguments(self.system), "root")
        roots = [
            find_last(parse_cmdline(expand_arguments(host_entry.parsed_arguments)[-1]), "root")
            for _, host_entry in candidates
        ]
        selected: dict[str, HostEntry] = {}
        for (release, host_entry), root in zip(candidates, roots, strict=True):
            if root in (None, running_root) or running_root is None or running_root not in roots:
                selected.setdefault(release, host_entry)
        return selected

    def _is_started_by_grub(self) -> bool:
        return find_last(read_running_arguments(self.system), "BOOT_IMAGE") is not None


def expand_arguments(parsed_arguments: Sequence[EntryArgument]) -> list[str]:
    """Return kernel command lines that together contain every expansion of each word."""
    line_count = max((len(entry_argument.expansions) for entry_argument in parsed_arguments), default=1)
    return [
        " ".join(
            filter(
                None,
                (
                    entry_argument.expansions[min(index, len(entry_argument.expansions) - 1)]
                    for entry_argument in parsed_arguments
                ),
            )
        )
        for index in range(line_count)
    ]


def read_text(system: System, path: str) -> str | None:
    """Return the file's content, decoded so that `os.fsencode` restores every byte, or None if it is absent."""
    return os.fsdecode(system.resolve_path(path).read_bytes()) if system.exists(path) else None


def remove_managed_block(text: str) -> str:
    return _BLOCK.sub("", text)


def replace_managed_block(text: str | None, block: str) -> str | None:
    """Return `text` with `block` as its marked block. Return None if the file should not exist."""
    marked = f"{_BEGIN}{block}{_END}" if block else ""
    if text and _BLOCK.search(text):
        return _BLOCK.sub(lambda _: marked, text) or None
    return (text or "") + marked if marked else text
