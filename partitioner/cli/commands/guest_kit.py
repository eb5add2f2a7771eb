"""rtpart guest-kit"""

import shlex
from pathlib import Path

import click

from partitioner.cli import output
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.options import PATH, machine_option
from partitioner.model.finding import Refused
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import select_machine
lazy from partitioner.enforce.journal import NOT_APPLIED, read_latest_plan
lazy from partitioner.images.guest_kit import select_kit_vm, write_kit
lazy from partitioner.planning.planner import make_plan
lazy from partitioner.spec.load import load_spec


@click.command()
@click.argument("spec_path", metavar="[SPEC]", type=PATH, required=False)
@click.option(
    "--vm",
    metavar="NAME",
    shell_complete=complete_vm_names,
    help="Write the kit for this VM. Default: the real-time VM.",
)
@click.option(
    "--out", "output_directory", type=PATH, default="guest-kit", show_default=True, help="Write to this directory."
)
@machine_option
@output.json_option
@click.pass_obj
def command(
    system: System,
    spec_path: Path | None,
    vm: str | None,
    output_directory: Path,
    machine_path: Path | None,
    as_json: bool,
) -> None:
    """Write a kit that prepares your own Linux guest.

    The kit contains the agent, its units and the kernel arguments. Without SPEC, the applied plan is used.
    """
    if machine_path and not spec_path:
        raise click.UsageError("--machine needs a SPEC", click.get_current_context())
    plan = None if machine_path else read_latest_plan(system)
    if spec_path:
        plan = make_plan(load_spec(spec_path), select_machine(system, machine_path), plan)
    if plan is None:
        raise Refused(NOT_APPLIED)
    vm_name = select_kit_vm(plan, vm)
    files = write_kit(plan, vm_name, output_directory)
    if as_json:
        kernel_args = plan.vms[vm_name].kernel_args
        output.print_json({"vm": vm_name, "folder": str(output_directory), "files": files, "kernel_args": kernel_args})
    else:
        install = shlex.join(["sudo", "sh", str(output_directory / "install.sh")])
        click.echo(f"wrote the kit for {vm_name} to {output_directory}. To install it:")
        click.echo(f"  in the guest:           {install}\n  into its mounted image: {install} ROOT")
