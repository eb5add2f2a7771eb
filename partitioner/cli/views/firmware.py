"""The firmware checklist on a terminal."""

from collections.abc import Iterable

import click

from partitioner.model.setting import FirmwareLine

_COLOURS = frozendict({"seen-right": "green", "seen-wrong": "yellow"})


def print_checklist(lines: Iterable[FirmwareLine]) -> None:
    click.secho("\nFirmware checklist (advice)", bold=True)
    for line in lines:
        state = click.style(f"{line.state:11}", fg=_COLOURS.get(line.state))
        found = f"; found {line.found}" if line.found else ""
        click.echo(f"  {state}  {line.setting}: expected {line.wanted}{found}")
    click.echo()
