"""rtpart up"""

import click

from partitioner.cli import output
from partitioner.cli.commands.status import print_status
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.options import TIME
from partitioner.model.finding import CheckFailed, has_errors
from partitioner.model.units import SECOND
from partitioner.system.host import System
lazy from partitioner.operate.lifecycle import start_vms


@click.command()
@click.argument("vms", nargs=-1, shell_complete=complete_vm_names)
@click.option(
    "--timeout", "timeout_ns", type=TIME, default="3min", show_default=True, help="Wait this long for the guest agents."
)
@output.json_option
@click.pass_obj
def command(system: System, vms: tuple[str, ...], timeout_ns: int, as_json: bool) -> None:
    """Enforce the applied plan, and start its VMs.

    With VMS, only those are started.
    """
    findings = start_vms(system, vms, timeout_ns / SECOND, output.print_progress)
    if has_errors(findings):
        raise CheckFailed(*findings)
    output.print_findings(findings, err=True)
    print_status(system, as_json)
