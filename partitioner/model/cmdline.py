"""The kernel command line, parsed with the rules of `next_arg` and `parse_args` in the kernel."""

import re
from collections.abc import Iterable

from msgspec import Struct

from partitioner.model.cpus import format_cpus, parse_cpus

INIT_SEPARATOR = "--"
CPU_LIST_PARAMETERS = ("isolcpus", "nohz_full", "irqaffinity")
"""The parameters that assign CPUs. A second occurrence conflicts with the first or adds to it."""

_TOKEN = re.compile(r'(?:[^\s"]+|"[^"]*"?)+', re.ASCII)
_SIZE = re.compile(r"(0x[0-9a-f]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,19})([kmgtpe]?)")


class KernelArgument(Struct, frozen=True):
    text: str
    """The argument without the quotes that the kernel removes."""
    name: str
    """The parameter name with each dash replaced by an underscore; the kernel treats both as equal."""
    value: str | None
    """None if the argument has no `=`."""


def split_tokens(cmdline: str) -> list[str]:
    """Split `cmdline` at whitespace outside double quotes. The tokens keep their quotes."""
    return _TOKEN.findall(cmdline)


def parse_argument(token: str) -> KernelArgument:
    """Parse one token. Quotes may enclose the complete token or only its value."""
    is_quoted = token.startswith('"')
    name, separator, value = token.removeprefix('"').partition("=")
    if not separator:
        name = name.removesuffix('"') if is_quoted else name
    elif is_quoted or value.startswith('"'):
        value = value.removeprefix('"').removesuffix('"')
    return KernelArgument(f"{name}{separator}{value}", name.replace("-", "_"), value if separator else None)


def parse_cmdline(cmdline: str) -> list[KernelArgument]:
    """Return the arguments before `--`. The kernel passes the remainder to init."""
    arguments = []
    for argument in map(parse_argument, split_tokens(cmdline)):
        if argument.text == INIT_SEPARATOR:
            break
        arguments.append(argument)
    return arguments


def find_last(arguments: Iterable[KernelArgument], name: str) -> KernelArgument | None:
    """Return the last argument that sets parameter `name`, which is the effective one for most parameters."""
    return next((argument for argument in reversed(list(arguments)) if argument.name == name), None)


def is_equivalent(first: KernelArgument, second: KernelArgument) -> bool:
    """Whether both set the same parameter to the same value, however a CPU list is written."""
    if first.name != second.name:
        return False
    if first.name in CPU_LIST_PARAMETERS:
        return split_cpu_list(first.value or "") == split_cpu_list(second.value or "")
    return first.value == second.value


def split_cpu_list(value: str) -> tuple[frozenset[str], str]:
    """Return the flags and the normalised CPU list of a value such as `managed_irq,domain,4,5`."""
    items = value.split(",")
    flags = frozenset(item for item in items if not item[:1].isdigit())
    try:
        return flags, format_cpus(parse_cpus(",".join(item for item in items if item not in flags)))
    except ValueError:
        return flags, value


def parse_number(value: str | None) -> int | None:
    """Parse the start of `value` like `memparse`: decimal, octal or hexadecimal, with an optional binary suffix."""
    match = _SIZE.match((value or "").lower())
    if not match:
        return None
    digits, suffix = match.groups()
    base = 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10
    return int(digits, base) << 10 * ("kmgtpe".index(suffix) + 1 if suffix else 0)
