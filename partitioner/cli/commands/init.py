"""rtpart init"""

import json
import tomllib
from pathlib import Path

import click

from partitioner.cli import output
from partitioner.cli.options import PATH, machine_option
from partitioner.model.finding import Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import select_machine
lazy from partitioner.planning.initial_spec import generate_initial_spec


@click.command()
@click.argument("spec_path", metavar="[SPEC]", type=PATH, required=False)
@machine_option
@output.json_option
@click.pass_obj
def command(system: System, spec_path: Path | None, machine_path: Path | None, as_json: bool) -> None:
    """Write a commented spec that fits the machine.

    Without SPEC, the spec is printed to standard output. If SPEC ends in .json, it is written as JSON, without
    comments.
    """
    text = generate_initial_spec(select_machine(system, machine_path))
    if spec_path and spec_path.suffix.lower() == ".json":
        text = json.dumps(tomllib.loads(text), indent=2) + "\n"
    if spec_path:
        try:
            with spec_path.open("x") as file:
                file.write(text)
        except OSError as error:
            code: FindingCode = "out-exists" if isinstance(error, FileExistsError) else "out-unwritable"
            remedy = "pass a new file in a writable directory as SPEC"
            raise Refused(make_error(code, f"cannot create {spec_path}: {error.strerror}", remedy)) from None
    if as_json:
        output.print_json({"path": spec_path and str(spec_path), "spec": text})
    else:
        click.echo(f"wrote {spec_path}\n" if spec_path else text, nl=False)
