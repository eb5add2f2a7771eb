"""rtpart reconcile"""

import click

from partitioner.cli import output
from partitioner.cli.options import TIME
from partitioner.model.finding import CheckFailed, has_errors
from partitioner.model.units import SECOND
from partitioner.system.host import System
lazy from partitioner.enforce.upgrade import update_units
lazy from partitioner.operate.port_watch import watch_ports
lazy from partitioner.operate.unattended import handle_event, handle_kernel_change, start_partition


@click.command()
@click.option("--start", is_flag=True, help="Audit as at boot, and start the VMs that have not run in this boot.")
@click.option("--entries", is_flag=True, help="Only update the boot entries for the installed kernels.")
@click.option(
    "--units", is_flag=True, help="Only update the installed units and hooks to run this installation of rtpart."
)
@click.option(
    "--watch", is_flag=True, help="Keep running, and queue a reconcile when a port's IRQs or PTP hardware clock change."
)
@click.option(
    "--timeout",
    "timeout_ns",
    type=TIME,
    default="3min",
    show_default=True,
    help="With --start, wait this long at each stage.",
)
@output.json_option
@click.pass_obj
def command(
    system: System, start: bool, entries: bool, units: bool, watch: bool, timeout_ns: int, as_json: bool
) -> None:
    """Apply the booted generation again.

    The installed units and hooks run this command.
    """
    if start + entries + units + watch > 1:
        raise click.UsageError("--start, --entries, --units and --watch are mutually exclusive")
    if watch:
        watch_ports(system)
    if start:
        findings = start_partition(system, timeout_ns / SECOND, output.print_progress)
    elif units:
        findings = update_units(system)
    else:
        findings = handle_kernel_change(system) if entries else handle_event(system)
    if has_errors(findings):
        raise CheckFailed(*findings)
    if as_json:
        output.print_json({"findings": findings})
    else:
        output.print_findings(findings)
