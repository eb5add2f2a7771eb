"""rtpart down"""

import click

from partitioner.cli import output
from partitioner.cli.commands.status import print_status
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.options import TIME
from partitioner.model.units import SECOND
from partitioner.system.host import System
lazy from partitioner.operate.lifecycle import stop_vms
lazy from partitioner.operate.unattended import stop_vms_at_shutdown


@click.command()
@click.argument("vms", nargs=-1, shell_complete=complete_vm_names)
@click.option(
    "--timeout",
    "timeout_ns",
    type=TIME,
    default="2min",
    show_default=True,
    help="Wait this long for a guest to shut down.",
)
@click.option("--force", is_flag=True, help="Power off the VMs without a guest shutdown.")
@click.option("--with-host", is_flag=True, hidden=True, help="Stop the VMs for rtpart-shutdown.service.")
@output.json_option
@click.pass_obj
def command(system: System, vms: tuple[str, ...], timeout_ns: int, force: bool, with_host: bool, as_json: bool) -> None:
    """Shut down the VMs, real-time ones last.

    With VMS, only those are shut down. The partition remains applied.
    """
    if with_host:
        stop_vms_at_shutdown(system, timeout_ns / SECOND, output.print_progress)
        return
    stop_vms(system, vms, timeout_ns / SECOND, force, output.print_progress)
    print_status(system, as_json)
