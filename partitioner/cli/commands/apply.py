"""rtpart apply"""

from pathlib import Path

import click

from partitioner.cli import output
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.options import PATH
from partitioner.cli.views.changes import print_changes, read_restorable_settings, verbose_option
from partitioner.system.host import System
lazy from partitioner.cli.views.map import print_map
lazy from partitioner.cli.views.preview import show_preview
lazy from partitioner.enforce.apply import apply_plan
lazy from partitioner.spec.load import load_spec


@click.command()
@click.argument("spec_path", metavar="SPEC", type=PATH)
@click.option("--check", is_flag=True, help="List the settings that would change, and change nothing.")
@click.option("--draft", "draft_path", type=PATH, help="With --check, read this file as if it were saved as SPEC.")
@click.option(
    "--accept-guest-change",
    "accepted_vms",
    multiple=True,
    metavar="VM",
    shell_complete=complete_vm_names,
    help="Allow this guest's identity or platform to change, which can void its licence.",
)
@verbose_option
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    spec_path: Path,
    check: bool,
    draft_path: Path | None,
    accepted_vms: tuple[str, ...],
    verbose: bool,
    as_json: bool,
) -> None:
    """Partition this machine as SPEC describes.

    If a required setting fails, every change is rolled back.
    """
    system: System = ctx.obj
    if draft_path and not check:
        raise click.UsageError("--draft needs --check, because only a saved spec can be applied", ctx)
    if check:
        show_preview(ctx, spec_path, draft_path, accepted_vms, as_json)
        return
    restorable_settings = [] if as_json else read_restorable_settings(system)
    applied = apply_plan(system, load_spec(spec_path), str(spec_path.resolve()), accepted_vms)
    changes, generation = applied.changes, applied.generation
    has_changes = bool(changes.written or changes.restored)
    if as_json:
        keys = {"written": changes.written, "restored": changes.restored}
        output.print_json(
            {"changed": has_changes, "generation": generation.number, **keys, "findings": changes.findings}
        )
        return
    print_map(applied.machine, generation.plan)
    click.echo()
    print_changes("restored", changes.restored, restorable_settings, verbose)
    print_changes("set", changes.written, generation.plan.settings, verbose)
    output.print_findings(changes.findings)
    click.echo(f"generation {generation.number} is applied" + ("" if has_changes else "; nothing changed"))
