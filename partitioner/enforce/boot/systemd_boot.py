"""systemd-boot: managed entries sort first, and the trial entry has a boot counter of 1."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import override

from partitioner.enforce.boot.base import (
    EntryArgument,
    FileChanges,
    HostEntry,
    Loader,
    ManagedEntry,
    UnsupportedLoader,
    read_text,
    remove_managed_block,
    replace_managed_block,
)
from partitioner.model.cmdline import split_tokens
from partitioner.system.host import System
from partitioner.system.paths import STATE

_CMDLINE, _CMDLINE_COPY = "/etc/kernel/cmdline", f"{STATE}/kernel-cmdline"
_PARTITIONS = ("/efi", "/boot/efi", "/boot")
_MANAGED_HEADER = "# `rtpart undo` removes this file\n"
_REPLACED = re.compile(r"\s*(#|(title|sort-key|options)\s|$)")
_DEFAULT_VARIABLE = "/sys/firmware/efi/efivars/LoaderEntryDefault-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"


class SystemdBoot(Loader):
    @classmethod
    def find_installations(cls, system: System) -> Iterator[Loader]:
        return (cls(system, directory) for directory in _PARTITIONS if system.exists(f"{directory}/EFI/systemd"))

    @override
    def has_booted_running_kernel(self) -> bool:
        return self.system.exists("/sys/firmware/efi") and not self._is_started_by_grub()

    @override
    def read_host_entries(self) -> dict[str, HostEntry]:
        if self.system.exists(_DEFAULT_VARIABLE):
            raise UnsupportedLoader(
                'the EFI variable LoaderEntryDefault sets the default entry; `bootctl set-default ""` clears it'
            )
        if re.search(r"[@\[/]", pattern := self._read_default_pattern()):
            raise UnsupportedLoader(f"`default {pattern}` in loader.conf cannot be extended to match another entry")
        candidates = []
        texts = self._read_entry_files()
        # A recovery entry's name is the normal entry's with a suffix, so the shortest path comes first.
        for path in sorted(texts, key=lambda path: (not self._is_default(path), len(path))):
            text = texts[path]
            if (
                not text.startswith(_MANAGED_HEADER)
                and _find_values(text, "linux")
                and (release := _find_values(text, "version"))
            ):
                options = " ".join(_find_values(text, "options"))
                candidates.append((release[-1], HostEntry(options, text, tuple(_split_options(options)))))
        return self.select_installation_entries(candidates)

    @override
    def render_files(self, default: ManagedEntry | None, trial: ManagedEntry | None) -> FileChanges:
        # An entry with no boot attempts left sorts last. The `default` pattern must also match the host's entry, or
        # systemd-boot would select the exhausted entry anyway.
        pattern = self._read_default_pattern()
        literal = pattern.replace("*", "").replace("?", "x")
        prefix = literal.removesuffix(".conf")
        needs_wider_pattern = not self._is_default(f"{prefix}rtpart-1.conf")
        prefix = f"{literal}-" if needs_wider_pattern else prefix
        config = f"{self.directory}/loader/loader.conf"
        block = f"default {pattern}*\n" if needs_wider_pattern and (default or trial) else ""
        files = self._render_kernel_cmdline(trial or default) | {
            config: replace_managed_block(read_text(self.system, config), block)
        }
        for entry, order, count in ((default, 2, ""), (trial, 1, "+1")):
            if entry:
                files[f"{self._entry_directory}/{prefix}{entry.name}{count}.conf"] = _format_entry(entry, order)
        stale = (
            path
            for path, text in self._read_entry_files().items()
            if text.startswith(_MANAGED_HEADER) and path not in files
        )
        return files | dict.fromkeys(stale)

    def _render_kernel_cmdline(self, entry: ManagedEntry | None) -> FileChanges:
        """Return the changes that keep the plan's arguments out of the entries that kernel-install creates.

        Without /etc/kernel/cmdline it copies /proc/cmdline. That file allows no comment, so a copy in the state
        directory marks it as managed. If the two differ, the user has edited it, and it is left unchanged.
        """
        found, copy = read_text(self.system, _CMDLINE), read_text(self.system, _CMDLINE_COPY)
        if found not in (None, copy):
            return {_CMDLINE_COPY: None}
        if entry is None or self.system.exists("/usr/lib/kernel/cmdline"):
            return {_CMDLINE: None, _CMDLINE_COPY: None}
        return dict.fromkeys((_CMDLINE_COPY, _CMDLINE), f"{entry.host_entry.arguments}\n")

    @property
    def _entry_directory(self) -> str:
        """An entry can load kernels only from the partition that contains it, which may be an XBOOTLDR partition."""
        return f"{'/boot' if self.system.list_directory('/boot/loader/entries') else self.directory}/loader/entries"

    def _read_entry_files(self) -> dict[str, str]:
        directory = self._entry_directory
        paths = (
            f"{directory}/{name}"
            for name in self.system.list_directory(directory)
            if name.endswith(".conf") and name[0] != "."
        )
        return {path: read_text(self.system, path) or "" for path in paths}

    def _read_default_pattern(self) -> str:
        config = remove_managed_block(read_text(self.system, f"{self.directory}/loader/loader.conf") or "")
        return ["*", *_find_values(config, "default")][-1].strip('"')

    def _is_default(self, path: str) -> bool:
        return fnmatchcase(path.rpartition("/")[2].lower(), self._read_default_pattern().lower())


def _split_options(options: str) -> Iterator[EntryArgument]:
    for token in split_tokens(options):
        remainder = options.lstrip().removeprefix(token)
        options = remainder.lstrip()
        yield EntryArgument(token + (remainder.removesuffix(options) or " "), (token,))


def _find_values(text: str, key: str) -> list[str]:
    return re.findall(rf"^[ \t]*{key}[ \t]+(.*\S)", text, re.MULTILINE)


def _format_entry(entry: ManagedEntry, order: int) -> str:
    copied_lines = (line for line in entry.host_entry.text.splitlines() if not _REPLACED.match(line))
    lines = (f"title {entry.title}", f"sort-key 00-rtpart-{order}", *copied_lines, f"options {entry.arguments}")
    return _MANAGED_HEADER + "".join(f"{line}\n" for line in lines)
