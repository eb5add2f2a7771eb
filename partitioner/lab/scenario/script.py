"""Tracking which command of a `run` script is executing. POSIX sh has neither an ERR trap nor a reliable LINENO."""

import subprocess
from collections.abc import Iterator

LINE_FILE = "/run/rtpart-lab-line"
# It preserves $?, and runs on the left of && so that a non-zero status does not trigger `set -e`.
_RECORD_LINE = f'rtpart_record_line() {{ set -- "$1" $?; echo "$1" 2>/dev/null >|{LINE_FILE}; return "$2"; }}'
_MAX_EXCERPT_LENGTH = 200


class Script:
    """The top-level commands of a shell script."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        self._last_lines = dict(_find_commands(self._lines))

    @property
    def has_several_commands(self) -> bool:
        return len(self._last_lines) > 1

    def render_instrumented(self) -> str:
        """Return the script under `set -e`, with unchanged line numbers, which it writes to LINE_FILE as it runs."""
        if not self.has_several_commands:
            return "set -e; " + "\n".join(self._lines)
        lines = (
            f"rtpart_record_line {number} && :; {line}" if number in self._last_lines else line
            for number, line in enumerate(self._lines, 1)
        )
        return f"set -e; {_RECORD_LINE}; " + "\n".join(lines)

    def describe_command(self, line_file_content: str) -> str:
        """Return the position and first line of the command that LINE_FILE names, or "" if it names none."""
        first = next((number for number in self._last_lines if str(number) == line_file_content.strip()), None)
        if first is None:
            return ""
        last = self._last_lines[first]
        position = f"line {first}" if last == first else f"lines {first}-{last}"
        return f"{position}: {self._lines[first - 1].strip()[:_MAX_EXCERPT_LENGTH]}"


def _find_commands(lines: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the first and last line number of each top-level command. What sh cannot parse counts as one command."""
    numbers = [number for number, line in enumerate(lines, 1) if line.strip() and not line.lstrip().startswith("#")]
    first = None
    for number in numbers:
        first = first or number
        if number == numbers[-1] or _is_complete(lines[first - 1 : number]):
            yield first, number
            first = None


def _is_complete(lines: list[str]) -> bool:
    """An open here-document or a trailing backslash is valid syntax in isolation, but consumes the `fi`."""
    source = "\n".join(["if :; then", *lines, "fi\n"]).encode(errors="replace")
    return subprocess.run(["/bin/sh", "-n"], input=source, capture_output=True).returncode == 0
