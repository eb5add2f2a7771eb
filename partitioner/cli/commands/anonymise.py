"""rtpart anonymise"""

from pathlib import Path

import click

from partitioner.cli import options, output
lazy from partitioner.runs.anonymise import anonymise_runs


@click.command("anonymise")
@click.argument("path", type=options.PATH)
@click.option(
    "--out", "output_directory", required=True, type=options.PATH, help="Write the copy to this new or empty directory."
)
@output.json_option
def command(path: Path, output_directory: Path, as_json: bool) -> None:
    """Copy runs without identifiers, addresses and secrets.

    PATH is a run directory or an experiment's directory.
    """
    copies, findings = anonymise_runs(path, output_directory)
    if as_json:
        output.print_json({"runs": [str(copy) for copy in copies], "findings": findings})
    else:
        click.echo("\n".join(map(str, copies)))
        output.print_findings(findings, err=True)
