"""rtpart apply --check"""

from pathlib import Path

import click

from partitioner.cli import output
from partitioner.enforce.preview import preview_apply
from partitioner.model.finding import RebootPending
from partitioner.spec.load import load_spec


def show_preview(
    ctx: click.Context, spec_path: Path, draft_path: Path | None, accepted_vms: tuple[str, ...], as_json: bool
) -> None:
    """Print the keys that applying `spec_path` would change, and exit with the code that `apply` would return."""
    preview = preview_apply(ctx.obj, load_spec(spec_path, draft_path), str(spec_path.resolve()), accepted_vms)
    if as_json:
        output.print_json(preview)
    else:
        write_verb = "would stage" if preview.reboot else "would set"
        for verb, keys in (("would restore", preview.restored), (write_verb, preview.written)):
            for key in keys:
                click.echo(f"{verb}  {key}")
        output.print_findings(preview.findings)
        state = "needs a reboot" if preview.reboot else "would be applied" if preview.changed else "is applied"
        click.echo(f"generation {preview.generation} {state}; nothing was changed")
    if preview.reboot:
        ctx.exit(RebootPending.exit_code)
