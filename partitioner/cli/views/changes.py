"""The settings that `apply` or `undo` changed, grouped by resource."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import get_args

import click

from partitioner.cli.output import format_count
from partitioner.enforce.journal import read_journal
from partitioner.model.finding import Failure
from partitioner.model.setting import Resource, Setting
from partitioner.resources.services.settings import BOOT_ENTRY_KEY
from partitioner.system.host import System

_UNKNOWN_RESOURCE = "other"
_RESOURCES = (*get_args(Resource), _UNKNOWN_RESOURCE)
_RESOURCE_WIDTH = max(map(len, _RESOURCES))

verbose_option = click.option("-v", "--verbose", is_flag=True, help="List the key of each changed setting.")


def read_restorable_settings(system: System) -> list[Setting]:
    """Return the settings in the journal. Call this before a change, which removes those that it restores."""
    # The change itself reads the journal too, and reports an error after its privilege check.
    with suppress(Failure, OSError):
        journal = read_journal(system)
        return [entry.setting for entry in (*journal.originals, *(journal.attempt.steps if journal.attempt else ()))]
    return []


def print_changes(verb: str, keys: Sequence[str], settings: Iterable[Setting], verbose: bool) -> None:
    """Print the number of `keys` for each resource, or each key if `verbose`. `settings` supplies the resources."""
    if not keys:
        return
    resources = {BOOT_ENTRY_KEY: "startup"} | {setting.key: setting.resource for setting in settings}
    click.secho(f"{verb} {format_count(len(keys), 'setting')}", bold=True)
    for resource in _RESOURCES:
        if resource_keys := [key for key in keys if resources.get(key, _UNKNOWN_RESOURCE) == resource]:
            for value in resource_keys if verbose else [f"{len(resource_keys):3}"]:
                click.echo(f"  {resource:{_RESOURCE_WIDTH}}  {value}")
