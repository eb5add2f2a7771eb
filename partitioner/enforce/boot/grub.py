"""GRUB: a marked block in custom.cfg, which grub.cfg reads last and update-grub does not modify."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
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
from partitioner.system.host import System
lazy from partitioner.enforce.boot import grub_storage
lazy from partitioner.enforce.boot.grub_script import (
    MenuEntry,
    Statement,
    Variables,
    evaluate_assignments,
    expand_token,
    find_menu_entries,
    format_for_kernel,
    get_assignment,
    parse_environment,
    parse_script,
)

_LINUX_COMMANDS = ("linux", "linuxefi", "linux16")
_ENVIRONMENT = "# GRUB Environment Block\nrtpart_try={name}\n"
_ENVIRONMENT_BYTES = 1024
# GRUB selects the trial only after it has saved `rtpart_try=done`. Otherwise it would retry a failing entry endlessly.
_TRY_ONCE = """\
  load_env -f "{directory}/rtpart.env" rtpart_try
  if [ "${{rtpart_try}}" = {name} ]; then
    set rtpart_try=done
    if save_env -f "{directory}/rtpart.env" rtpart_try; then
      set default={name}
    fi
  fi
"""
_FIND_ESP = """\
  insmod part_gpt
  insmod part_msdos
  insmod fat
  search --no-floppy --file --set=rtpart_esp /rtpart.env
"""


class Grub(Loader):
    @classmethod
    def find_installations(cls, system: System) -> Iterator[Loader]:
        return (
            cls(system, directory)
            for directory in ("/boot/grub", "/boot/grub2")
            if system.exists(f"{directory}/grub.cfg")
        )

    @override
    def has_booted_running_kernel(self) -> bool:
        return self._is_started_by_grub()

    @override
    def read_host_entries(self) -> dict[str, HostEntry]:
        commands = [(statement.command, statement.tokens[-1].text) for statement in self._statements]
        if not any(command in ("source", ".") and "/custom.cfg" in path for command, path in commands):
            raise UnsupportedLoader(f"{self.directory}/grub.cfg does not read custom.cfg")
        if any(command == "blscfg" for command, _ in commands):
            raise UnsupportedLoader(
                f"{self.directory}/grub.cfg uses blscfg, so it has no entry of this installation to copy"
            )
        return self.select_installation_entries(list(self._read_entries()))

    @override
    def render_files(self, default: ManagedEntry | None, trial: ManagedEntry | None) -> FileChanges:
        block = "".join(_format_menu_entry(entry) for entry in (default, trial) if entry)
        esp = grub_storage.find_writable_esp(self.system)
        uses_esp = bool(esp and grub_storage.get_write_limitation(self.system, self.directory))
        if entry := default or trial:
            # grub-reboot sets boot_once, and the operator's selection has priority.
            condition = '"${boot_once}" != true'
            if normal_default := self._find_normal_default(entry.host_entry):
                condition += f' -a "x${{default}}" = x{normal_default}'
            block += f"if [ {condition} ]; then\n"
            block += "" if self._get_assignments("fallback") else "  set fallback=0\n"
            block += f"  set default={default.name}\n" if default else ""
            if trial:
                directory = "(${rtpart_esp})" if uses_esp else "${prefix}"
                block += (_FIND_ESP if uses_esp else "") + _TRY_ONCE.format(name=trial.name, directory=directory)
            block += "fi\n"
        custom = f"{self.directory}/custom.cfg"
        files = {custom: replace_managed_block(read_text(self.system, custom), block)}
        files |= {f"{directory}/{grub_storage.FILE_NAME}": None for directory in (self.directory, esp) if directory}
        if trial:
            environment = _ENVIRONMENT.format(name=trial.name).ljust(_ENVIRONMENT_BYTES, "#")
            files[f"{esp if uses_esp else self.directory}/{grub_storage.FILE_NAME}"] = environment
        return files

    @override
    def quote_argument(self, argument: str) -> str:
        return shlex.quote(argument)

    @override
    def get_trial_limitation(self) -> str | None:
        storage = grub_storage.get_write_limitation(self.system, self.directory)
        if storage and not grub_storage.find_writable_esp(self.system):
            return (
                f"GRUB cannot write to {self.directory} on {storage} and no EFI system partition is mounted, "
                "so it cannot boot an entry once"
            )
        return None

    @override
    def get_conditional_defaults(self) -> list[str]:
        assignments = self._get_assignments("default")
        return [value for value, is_conditional in assignments if is_conditional and "next_entry" not in value]

    @cached_property
    def _config(self) -> str:
        return read_text(self.system, f"{self.directory}/grub.cfg") or ""

    @cached_property
    def _statements(self) -> list[Statement]:
        return parse_script(self._config)

    def _read_entries(self) -> Iterator[tuple[str, HostEntry]]:
        """Yield the kernel release and the contents of each entry, in menu order: recovery entries come later."""
        saved_environment = parse_environment(read_text(self.system, f"{self.directory}/grubenv") or "")
        custom = parse_script(remove_managed_block(read_text(self.system, f"{self.directory}/custom.cfg") or ""))
        top_level = (statement for statement in (*self._statements, *custom) if "menuentry" not in statement.blocks)
        global_variables = evaluate_assignments(top_level, {}, saved_environment)
        for entry in find_menu_entries(self._statements):
            linux = next((statement for statement in entry.body if _is_linux_command(statement)), None)
            if linux is None or self._is_from_os_prober(entry):
                continue
            preceding = entry.body[: entry.body.index(linux)]
            depth = len(entry.header.blocks) + 1
            variables = evaluate_assignments(preceding, global_variables, saved_environment, depth)
            kernel_path = "".join(expand_token(linux.tokens[1].text, variables)[-1])
            _, separator, release = kernel_path.rpartition("vmlinuz-")
            if separator and self.system.exists(f"/boot/vmlinuz-{release}"):
                parsed_arguments = tuple(self._read_arguments(linux, variables))
                text = self._config[entry.header.tokens[0].start : entry.end]
                yield (
                    release,
                    HostEntry(
                        "".join(entry_argument.source for entry_argument in parsed_arguments).strip(),
                        text,
                        parsed_arguments,
                    ),
                )

    def _read_arguments(self, linux: Statement, variables: Variables) -> Iterator[EntryArgument]:
        tokens = linux.tokens[2:]
        for index, token in enumerate(tokens, 1):
            gap = self._config[token.end : tokens[index].start] if index < len(tokens) else " "
            expansions = tuple(map(format_for_kernel, expand_token(token.text, variables)))
            yield EntryArgument(token.text + (" " if "\n" in gap else gap), expansions)

    def _is_from_os_prober(self, entry: MenuEntry) -> bool:
        """os-prober adds the entries of other installations, whose kernels can have the same names as this one's."""
        markers = re.findall(r"^### (BEGIN|END) (\S+) ###", self._config[: entry.header.tokens[0].start], re.MULTILINE)
        is_in_section = bool(markers) and markers[-1][0] == "BEGIN" and "os-prober" in markers[-1][1]
        return is_in_section or any("osprober-" in token.text for token in entry.header.tokens)

    def _get_assignments(self, variable: str) -> list[tuple[str, bool]]:
        """Return each value that grub.cfg assigns before the menu appears, and whether a condition selects it."""
        return [
            (assignment[1], any(block != "else" for block in statement.blocks))
            for statement in self._statements
            if not {"menuentry", "submenu"} & set(statement.blocks)
            and (assignment := get_assignment(statement))
            and assignment[0] == variable
        ]

    def _find_normal_default(self, host_entry: HostEntry) -> str | None:
        """Return the value of `default` that the managed entry replaces, if grub.cfg selects among several.

        That is the value that selects the copied entry, or else the value when no condition is true.
        """
        if not self.get_conditional_defaults():
            return None
        assignments = self._get_assignments("default")
        selectors = self._get_selectors(host_entry)
        for value, _ in assignments:
            if "$" not in value and " ".join(expand_token(value, {})[0]) in selectors:
                return value
        return next((value for value, is_conditional in reversed(assignments) if not is_conditional), None) or '""'

    def _get_selectors(self, host_entry: HostEntry) -> set[str]:
        """Return the title, the id and the index of the top-level `host_entry`."""
        headers: Sequence[Statement] = [
            statement
            for statement in self._statements
            if statement.command in ("menuentry", "submenu") and "submenu" not in statement.blocks
        ]
        for index, header in enumerate(headers):
            if self._config.startswith(host_entry.text, header.tokens[0].start):
                fields = (" ".join(expand_token(token.text, {})[0]) for token in header.tokens[1:])
                return {str(index), *(field.removeprefix("--id=") for field in fields if field)}
        return set()


def _is_linux_command(statement: Statement) -> bool:
    return statement.command in _LINUX_COMMANDS and len(statement.tokens) > 1


def _format_menu_entry(entry: ManagedEntry) -> str:
    text = entry.host_entry.text
    header, *statements = parse_script(text)
    # Without this option, a menu that has a password would wait for it.
    options = " --unrestricted" if any(token.text == "--unrestricted" for token in header.tokens) else ""
    for linux in filter(_is_linux_command, reversed(statements)):
        remainder = re.sub(r"\A[ \t]+(?=\n)", "", text[linux.tokens[-1].end :])
        text = f"{text[: linux.tokens[1].end]} {entry.arguments}{remainder}"
    body = text[header.tokens[-1].end :].partition("{")[2].removesuffix("}")
    commands = "\n".join(line for line in body.splitlines() if line.strip() not in ("", "savedefault"))
    return f"menuentry {shlex.quote(entry.title)}{options} --id {entry.name} {{\n{commands}\n}}\n"
