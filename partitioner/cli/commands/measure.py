"""rtpart measure"""

from contextlib import suppress
from typing import Any

import click

from partitioner.cli import options, output
from partitioner.cli.commands import report
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.fieldbus_options import add_fieldbus_options, pop_fieldbus
from partitioner.cli.signals import catch_interrupts
from partitioner.measure.request import LOADS, Request
lazy from partitioner.measure.measurement import run_measurement
lazy from partitioner.report.comparison import compare_runs
lazy from partitioner.report.summary import summarise_run
lazy from partitioner.report.types import Limits, Report


@click.command("measure")
@click.option(
    "--vm",
    metavar="NAME",
    shell_complete=complete_vm_names,
    help="Measure this real-time VM. Default: the plan's only one.",
)
@click.option("--bare-metal", is_flag=True, help="Run the same loop on this host.")
@click.option("--out", required=True, type=options.PATH, help="Write the run to this new or empty directory.")
@click.option(
    "--duration", "duration_ns", type=options.TIME, default="5s", show_default=True, help="Record for this long."
)
@click.option(
    "--period", "period_ns", type=options.TIME, help="Set the loop's period. Default: the VM's, or 250us on bare metal."
)
@click.option(
    "--deadline", "deadline_ns", type=options.TIME, help="Set the loop's deadline. Default: the VM's, or the period."
)
@click.option(
    "--cpu", type=click.IntRange(0), metavar="N", help="With --bare-metal, run on this CPU. Default: the last free CPU."
)
@click.option(
    "--wake",
    type=click.Choice(["sleep", "spin", "own"], False),
    help="Set how the loop waits for each cycle. Default: the VM's mode, or sleep.",
)
@click.option(
    "--working-set",
    "working_set_bytes",
    type=options.SIZE,
    help="Set the size of the loop's working set. Default: the VM's, or 64KiB.",
)
@click.option("--span", "span_bytes", type=options.SIZE, help="Scatter the working set over this much memory.")
@click.option(
    "--reads",
    type=click.IntRange(0, 2**24),
    metavar="N",
    help="Follow this many pointers in each cycle. Default: 1024.",
)
@click.option(
    "--load",
    type=click.Choice(["none", *LOADS, "guest-command"], False),
    default="none",
    help="Run this load during the measurement.",
)
@click.option("--load-command", metavar="COMMAND", help="Run this shell command as the load, on the housekeeping CPUs.")
@click.option(
    "--task",
    metavar="COMMAND",
    help="With --bare-metal --wake own, run this command to start your loop on $RTPART_CPU.",
)
@click.option("--warm-up", "warm_up_ns", type=options.TIME, default="0s", help="Run this long before recording.")
@click.option("--pmu", is_flag=True, help="Count cache misses and instructions in each cycle.")
@click.option(
    "--trace",
    "trace_ns",
    type=options.TIME,
    help="Trace the host around cycles that end later than this. Tracing adds latency.",
)
@click.option("--inject-stall", "stall_ns", type=options.TIME, default="0s", help="Delay one wake-up by this much.")
@click.option("--raw", is_flag=True, help="Keep every sample, at 32 bytes each.")
@add_fieldbus_options
@click.option("--max-missed", type=report.MISSED_LIMIT, default="0", show_default=True, help=report.MAX_MISSED_HELP)
@report.max_latency_option
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    /,
    load: str,
    max_missed: int | None,
    max_latency_ns: int | None,
    as_json: bool,
    **parameters: Any,
) -> None:
    """Record a control loop's latency, in a VM or on bare metal."""
    fieldbus = pop_fieldbus(ctx, parameters)
    implied_load = None if parameters["load_command"] is None else "command"
    request = Request(load=implied_load if load == "none" else load, fieldbus=fieldbus, **parameters)
    with catch_interrupts() as interrupt:
        measurement = run_measurement(ctx.obj, request, output.print_progress, interrupt)
    if not measurement.write_error:
        report.print_runs(ctx, [measurement.path], max_missed, max_latency_ns, as_json)
        return
    run = summarise_run(measurement.path, measurement.run, measurement.results, Limits(max_missed, max_latency_ns))
    with suppress(click.exceptions.Exit):
        report.print_report(ctx, compare_runs(Report((run,), run.findings)), as_json)
    ctx.exit(measurement.write_error.exit_code)
