"""rtpart status"""

import click

from partitioner.cli import output
from partitioner.model.cpus import format_cpus
from partitioner.model.units import format_time
from partitioner.system.host import System
lazy from partitioner.operate.status import VmStatus, read_status


@click.command()
@output.json_option
@click.pass_obj
def command(system: System, as_json: bool) -> None:
    """Show the VMs, and each loop's counters since its start."""
    print_status(system, as_json)


def print_status(system: System, as_json: bool) -> None:
    status = read_status(system)
    if as_json:
        output.print_json(status)
        return
    title = f"{status.name}: generation {status.generation}" if status.generation else "the applied plan is unknown"
    click.echo(title + (f", {status.staged} awaits a reboot" if status.staged else ""))
    width = max(map(len, status.vms), default=0)
    for name, vm in status.vms.items():
        cpus = format_cpus(vm.cpus) or "shared"
        latency = _describe_latency(vm, status.representative)
        output.print_text(f"  {name:{width}}  {vm.role:11}  {vm.state:9}  CPUs {cpus}  {latency}")
        if vm.agent and vm.agent.fieldbus:
            click.echo(f"  {'':{width}}  fieldbus: {vm.agent.fieldbus.local_counts.describe()}")
    for name, clock in status.clocks.items():
        click.echo(f"  clock of {name}: {clock.describe()}")
    output.print_findings(status.findings)


def _describe_latency(vm: VmStatus, is_representative: bool) -> str:
    if vm.role != "realtime" or vm.state != "running":
        return ""
    if not vm.measured:
        return "latency not measured"
    if not vm.agent or not vm.agent.connected or vm.agent.silent or not vm.agent.loops:
        return "no data"
    loops = vm.agent.loops
    max_wakeup = format_time(max(loop.max_wakeup_ns for loop in loops))
    counts = f"{sum(loop.cycles for loop in loops)} cycles, {sum(loop.missed for loop in loops)} missed"
    return f"{counts}, worst wake-up {max_wakeup}" + ("" if is_representative else " (not representative)")
