"""The command that repeats a lab job. It contains no path of the machine that ran the job."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

_SCRIPT = """\
#!/bin/sh
# Run this in a checkout of the project, or leave it where the job wrote it.
for directory in . "$(git rev-parse --show-toplevel 2>/dev/null)" "$(dirname "$0")"/{relative_root}; do
    [ -n "$directory" ] && [ -e "$directory"/{marker} ] && CDPATH= cd -- "$directory" && break
done
{command}
"""


def find_project_root(directory: Path) -> Path:
    """Return the root of the Git checkout that contains `directory`, or else `directory`."""
    return next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), directory)


def format_repeat_command(arguments: Sequence[str], working_directory: Path) -> str:
    """Return a shell command, for the project's root, that runs `arguments` in `working_directory`."""
    root = find_project_root(working_directory)

    def make_relative(argument: str) -> str:
        option, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        if not Path(value).is_relative_to(root):
            return argument
        return option + separator + _format_path(os.path.relpath(value, working_directory))

    command = shlex.join(map(make_relative, arguments))
    subdirectory = _format_path(str(working_directory.relative_to(root)))
    return command if root == working_directory else f"cd {shlex.quote(subdirectory)} && {command}"


def write_repeat_script(path: Path, command: str, input_file: Path) -> None:
    """Return a script for `command`, from `format_repeat_command`. It finds the project root by `input_file`."""
    root = find_project_root(Path.cwd())
    relative_root, marker = os.path.relpath(root, path.parent.resolve()), os.path.relpath(input_file, root)
    text = _SCRIPT.format(relative_root=shlex.quote(relative_root), marker=shlex.quote(marker), command=command)
    path.write_text(text, errors="surrogateescape")
    path.chmod(0o755)


def _format_path(relative_path: str) -> str:
    return f"./{relative_path}" if relative_path.startswith("-") else relative_path
