"""rtpart experiment"""

from pathlib import Path

import click
from msgspec.structs import replace

from partitioner.cli import options, output
from partitioner.cli.commands import report
from partitioner.cli.signals import catch_interrupts
from partitioner.model.finding import RebootPending, Refused
from partitioner.model.units import format_size, format_time
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import select_machine
lazy from partitioner.enforce.journal import read_latest_plan
lazy from partitioner.experiment import runner
lazy from partitioner.experiment.design import Experiment, load_experiment
lazy from partitioner.experiment.disk_space import check_disk_space, estimate_size
lazy from partitioner.experiment.preflight import plan_arms


@click.command("experiment")
@click.argument("file", type=options.PATH, required=False)
@click.option(
    "--out",
    "output_directory",
    type=options.PATH,
    help="Write to this new directory, or resume the experiment in it. Default: runs/NAME.",
)
@click.option("--check", is_flag=True, help="Plan every arm and list the runs, and change nothing.")
@options.machine_option
@click.option("--restore", is_flag=True, help="Without FILE, restore the machine after an experiment was killed.")
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    file: Path | None,
    output_directory: Path | None,
    check: bool,
    machine_path: Path | None,
    restore: bool,
    as_json: bool,
) -> None:
    """Run or resume a matrix of measurements.

    The machine is restored afterwards.
    """
    if restore == (file is not None) or (restore and (check or output_directory)):
        raise click.UsageError("pass either FILE, or --restore without other options", ctx)
    if machine_path and not check:
        raise click.UsageError("--machine needs --check", ctx)
    if file is None:
        findings = runner.abandon_experiment(ctx.obj, output.print_progress)
        if as_json:
            output.print_json({"findings": findings})
        else:
            click.echo("no experiment has a lease on this machine now")
            output.print_findings(findings)
        return
    experiment = load_experiment(file)
    output_directory = output_directory or Path("runs", experiment.name)
    if check:
        _print_preview(ctx.obj, experiment, output_directory, machine_path, as_json)
        return
    with catch_interrupts() as interrupt:
        outcome = runner.run_experiment(ctx.obj, experiment, output_directory, output.print_progress, interrupt)
    output.print_progress(f"wrote {click.format_filename(outcome.page)}")
    try:
        report.print_report(ctx, outcome.report, as_json)
    finally:
        if outcome.reboot_pending:
            ctx.exit(RebootPending.exit_code)


def _print_preview(
    system: System, experiment: Experiment, output_directory: Path, machine_path: Path | None, as_json: bool
) -> None:
    plans = plan_arms(
        experiment, select_machine(system, machine_path), None if machine_path else read_latest_plan(system)
    )
    order = experiment.order
    measuring_ns = experiment.measuring_ns
    command_line_count = len({plan.kernel_args for plan in plans.values()})
    findings = list(dict.fromkeys(finding for plan in plans.values() for finding in plan.findings))
    output_bytes = estimate_size(order, plans)
    try:
        check_disk_space(experiment, plans, output_directory)
    except Refused as error:
        if not machine_path:
            raise
        # With --machine, the experiment may run on another disk.
        findings += (replace(finding, severity="warning") for finding in error.findings)
    if as_json:
        runs = [{"arm": slot.arm.name, "repeat": slot.repeat, "factors": slot.arm.factors} for slot in order]
        totals = {"measuring_ns": measuring_ns, "output_bytes": output_bytes, "command_lines": command_line_count}
        output.print_json({"runs": runs, **totals, "findings": findings})
        return
    for number, slot in enumerate(order, start=1):
        click.echo(f"{number:4}  {slot.arm.name}, repeat {slot.repeat}")
    duration, size = format_time(measuring_ns), format_size(output_bytes)
    click.echo(f"{output.format_count(len(order), 'run')}, {duration} of measurement, about {size} on disk")
    if command_line_count > 1:
        click.echo(f"the arms need {command_line_count} kernel command lines, so the experiment will stop for reboots")
    output.print_findings(findings)
