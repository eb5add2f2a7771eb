"""Parsing that the tools' printed tables share. A parser raises ValueError with the reason."""

import re
from collections.abc import Sequence
from itertools import pairwise

from partitioner.report.importers.result import MULTIPLE_RUNS_MESSAGE

ROW = re.compile(r"^(\d+)[ \t]+(\d.*)$", re.MULTILINE)
"""A bucket's label and its counts."""
DECIMAL = r"\d{1,20}(?:\.\d+)?"
RESULT_MARKER = re.compile(
    r"# Histogram\b|# M(?:in|ax) Latencies:|T: *\d+ +\( *\d+\)|Thread \d+ Interval: "
    r"|Index[ \t]+(?:IRQ|Thr|Usr)-\d|over:[ \t]+\d|Core:[ \t]+\d|Maximum:[ \t]+\d|\"file_version\""
)
"""The start of a line that identifies a supported tool's output."""
_MAX_PREFIX_LENGTH = 200
_OUTPUT_OPTION = re.compile(r"--(?:json|histfile|quiet|verbose|unbuffered)\b|-[qv]$|\d?>")


def parse_integers(text: str, widths: Sequence[int], subject: str) -> list[int]:
    tokens = text.split()
    if not all(re.fullmatch("[0-9]{1,20}", token) for token in tokens):
        raise ValueError(f"{subject} contains a value that is not a non-negative integer")
    if widths and len(tokens) not in widths:
        raise ValueError(f"{subject} has {len(tokens)} values, expected {widths[0]}")
    return list(map(int, tokens))


def parse_summary_line(text: str, name: str, width: int, unit: str = "") -> list[float | None]:
    """Return the `width` values of the line `name:` below a table, with None for a column without samples."""
    line = find_unique_match(rf"^{name}:(.*){re.escape(unit)}$", text)
    tokens = line[1].split() if line else []
    if len(tokens) != width or not all(re.fullmatch(f"-|{DECIMAL}", token) for token in tokens):
        raise ValueError(f"the table has no `{name}:` line with a value for each column")
    return [None if token == "-" else float(token) for token in tokens]


def check_ascending(rows: Sequence[float]) -> None:
    for previous, row in pairwise(rows):
        if row <= previous:
            raise ValueError(f"row {row:g} follows row {previous:g}")


def find_unique_match(pattern: str, text: str) -> re.Match[str] | None:
    """Return the match of `pattern`, which one run prints once, or raise ValueError if `text` has several."""
    found = list(re.finditer(pattern, text, re.MULTILINE))
    if len(found) > 1:
        raise ValueError(MULTIPLE_RUNS_MESSAGE)
    return found[0] if found else None


def find_command(text: str, program: str) -> str | None:
    """Return the last command line for `program` in `text`. A dash in a title does not count as an option.

    It ends at a pipe, a list operator or a comment, because the options after those belong to another program.
    """
    found = re.findall(rf"(?:^|[ \t/$#>])({program}[ \t]+--?[A-Za-z](?:.*\\\n)*.*)", text, re.MULTILINE)
    if not found:
        return None
    command = re.split(r"[|;]|(?<!>)&| #", re.sub(r"\\\n>?", " ", found[-1]))[0]
    return " ".join(command.split())


def normalise_options(command: str) -> str:
    """Return the options of `command` that can affect a measurement, in sorted order."""
    options = re.split(r" (?=-|\d?>)", command)[1:]
    return " ".join(sorted(option for option in options if not _OUTPUT_OPTION.match(option)))


def remove_line_prefix(text: str) -> str:
    """Remove what a log has put before each line, such as a time stamp or a container's name.

    The prefix is the text before the first result marker, with any digits. It must precede every marker, and more
    than half of the lines.
    """
    markers = list(RESULT_MARKER.finditer(text))
    starts = [text.rfind("\n", 0, marker.start()) + 1 for marker in markers]
    prefix = text[starts[0] : markers[0].start()].strip() if markers else ""
    if not prefix or "{" in prefix or len(prefix) > _MAX_PREFIX_LENGTH:
        return text
    # Possessive quantifiers keep the match linear. Numbers may be padded, as in dmesg's `[    1.5]`.
    tokens = re.findall(r"\d+|\S", prefix)
    prefix_pattern = "".join(r"[ \t]*+" + (r"\d++" if token.isdecimal() else re.escape(token)) for token in tokens)
    pattern = re.compile(rf"^{prefix_pattern}[ \t]*+", re.MULTILINE)
    stripped, match_count = pattern.subn("", text)
    line_count = sum(map(bool, text.split("\n")))
    return stripped if match_count * 2 > line_count and all(pattern.match(text, start) for start in starts) else text
