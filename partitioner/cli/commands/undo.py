"""rtpart undo"""

import click

from partitioner.cli import output
from partitioner.cli.views.changes import print_changes, read_restorable_settings, verbose_option
from partitioner.system.host import System
lazy from partitioner.enforce.undo import undo_plan


@click.command()
@verbose_option
@output.json_option
@click.pass_obj
def command(system: System, verbose: bool, as_json: bool) -> None:
    """Restore every value that `apply` changed."""
    restorable_settings = [] if as_json else read_restorable_settings(system)
    changes = undo_plan(system)
    if as_json:
        output.print_json({"restored": changes.restored, "findings": changes.findings})
        return
    print_changes("restored", changes.restored, restorable_settings, verbose)
    if not changes.restored:
        click.echo("nothing to restore")
    output.print_findings(changes.findings)
