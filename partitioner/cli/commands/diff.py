"""rtpart diff"""

from pathlib import Path

import click

from partitioner.cli import output
from partitioner.cli.options import PATH
from partitioner.model.finding import CheckFailed
from partitioner.model.setting import format_value
lazy from partitioner.report.conditions import replace_unprintable
lazy from partitioner.report.host_diff import compare_hosts


@click.command()
@click.argument("path_a", metavar="A", type=PATH)
@click.argument("path_b", metavar="B", type=PATH)
@output.json_option
@click.pass_context
def command(ctx: click.Context, path_a: Path, path_b: Path, as_json: bool) -> None:
    """Compare two machines.

    A and B are files that contain `inspect --json` or `audit --json` output.
    """
    result = compare_hosts(path_a, path_b)
    if as_json:
        output.print_json(result)
    else:
        click.echo(f"A  {path_a}\nB  {path_b}\n")
        for difference in result.differences:
            click.secho(replace_unprintable(difference.key), bold=True)
            for label, value in (("A", difference.a), ("B", difference.b)):
                output.print_text(f"  {label}  {replace_unprintable(format_value(value))}")
        if result.identity:
            identity_keys = ", ".join(difference.key for difference in result.identity)
            click.echo(f"unique to each machine: {replace_unprintable(identity_keys)}")
        count = len(result.differences)
        click.secho(output.format_count(count, "difference") if count else "no differences", bold=True)
    if not result.same:
        ctx.exit(CheckFailed.exit_code)
