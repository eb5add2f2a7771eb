"""Option types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.types import FuncParamType

from partitioner.cli.completers import complete_machine_names
from partitioner.model.units import parse_size, parse_time


def make_option_type(name: str, parse: Callable[[str], Any]) -> click.ParamType[Any]:
    """Return a type that the help shows as `name`. A ValueError from `parse` becomes a usage error."""
    option_type = FuncParamType(parse)
    option_type.name = name
    return option_type


PATH = click.Path(path_type=Path)
SIZE = make_option_type("size", parse_size)
TIME = make_option_type("time", parse_time)

machine_option = click.option(
    "--machine",
    "machine_path",
    type=PATH,
    shell_complete=complete_machine_names,
    help="Use another machine: saved `inspect --json` output, a directory that contains sys/ and proc/, or a shipped "
    "model (atom-x7425e, core-i7-13800hre or xeon-2s).",
)
