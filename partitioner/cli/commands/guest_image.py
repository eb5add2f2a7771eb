"""rtpart guest-image"""

from pathlib import Path

import click

from partitioner.cli import output
from partitioner.cli.options import PATH
from partitioner.images import guest_image
from partitioner.system import paths
from partitioner.system.host import System


@click.command()
@click.option(
    "--out", "output_directory", type=PATH, help=f"Write to this directory. Default: {paths.GUEST}, which `up` reads."
)
@click.option("--module", "modules", multiple=True, metavar="NAME", help="Also load this kernel module in the guest.")
@click.option("--refresh", is_flag=True, help="Fetch Debian's current packages, even if older ones are cached.")
@output.json_option
@click.pass_obj
def command(
    system: System, output_directory: Path | None, modules: tuple[str, ...], refresh: bool, as_json: bool
) -> None:
    """Build the built-in guest from Debian's RT kernel."""
    if output_directory is None:
        system.require_root(f"write to {paths.GUEST} (--out selects another directory)")
        output_directory = system.resolve_path(paths.GUEST)
    guest_image.find_agent()
    guest_image.check_output_directory(output_directory)
    manifest = guest_image.assemble_guest(
        guest_image.fetch_guest_root(output.print_progress, refresh), output_directory, modules
    )
    if as_json:
        output.print_json({"folder": str(output_directory), "manifest": manifest})
    else:
        versions = f"Linux {manifest.kernel}, stress-ng {manifest.stress_ng}"
        click.echo(f"wrote the built-in guest to {output_directory}: {versions}")
