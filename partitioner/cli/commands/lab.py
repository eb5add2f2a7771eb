"""rtpart lab"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
from msgspec.structs import replace

from partitioner.cli import output
from partitioner.cli.options import PATH
from partitioner.cli.signals import INTERRUPTED_EXIT_CODE
from partitioner.lab.image.root import Flavour
from partitioner.lab.vm.accelerator import AcceleratorRequest
from partitioner.model.finding import CannotRun, Refused, make_error
from partitioner.system.host import System
lazy from partitioner.cli.scenarios import load_scenarios
lazy from partitioner.lab import doctor as lab_doctor
lazy from partitioner.lab.repeat import format_repeat_command
lazy from partitioner.lab.result_writer import ResultWriter, compute_cache_key, open_results_directory
lazy from partitioner.lab.results import Results
lazy from partitioner.lab.runner import Job, OutputHandlers
lazy from partitioner.lab.scenario.types import Scenario
lazy from partitioner.lab.vm.shell import attach_terminal

_write_stdout = partial(click.echo, nl=False)
_write_stderr = partial(click.echo, nl=False, err=True)

scenarios_argument = click.argument("names", metavar="SCENARIO...", nargs=-1, required=True, type=PATH)
out_option = click.option(
    "--out",
    "output_directory",
    type=PATH,
    help="Write the results to this new directory. Default: one under lab-results/.",
)
require_option = click.option(
    "--require",
    "--accelerator",
    "accelerator",
    type=click.Choice(get_args(AcceleratorRequest), False),
    default="auto",
    help="Use this accelerator, or fail. Default: KVM if a nested guest runs on it, otherwise emulation.",
)


def _add_software_options(function: Callable[..., Any]) -> Callable[..., Any]:
    flavour = click.option(
        "--flavour", type=click.Choice(get_args(Flavour), False), help="Override the scenario's distribution."
    )
    kernel = click.option("--kernel", metavar="rt|generic|DEB", help="Override the scenario's kernel.")
    return flavour(kernel(function))


@click.group()
def command() -> None:
    """Run disposable PREEMPT_RT KVM hosts inside QEMU."""


@command.command("run")
@scenarios_argument
@out_option
@_add_software_options
@require_option
@output.json_option
@click.pass_context
def run_scenarios(
    ctx: click.Context,
    /,
    names: Sequence[Path],
    output_directory: Path | None,
    accelerator: AcceleratorRequest,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Run each SCENARIO on a separate lab host.

    A SCENARIO is a file, or `demo`. A failed scenario does not stop the others.
    """
    scenarios = _load_scenarios(names, overrides)
    lab_doctor.require_accelerator(ctx.obj, accelerator)
    handlers = OutputHandlers(output.print_progress, _write_stderr if as_json else _write_stdout, _write_stderr)
    with open_results_directory(
        scenarios[0].name if len(scenarios) == 1 else "scenarios", output_directory
    ) as directory:
        writer = ResultWriter(directory, compute_cache_key(scenarios), _read_process_start_time())
        jobs = [
            Job(scenario, writer, _build_repeat_command(name, accelerator, overrides), handlers)
            for name, scenario in zip(names, scenarios, strict=True)
        ]
        output.print_progress(f"cache key {writer.results.cache_key}")
        try:
            with _interrupt_on_sigterm():
                for job in jobs:
                    output.print_progress(f"\nscenario {job.result.name}")
                    job.run(accelerator)
            exit_code = max(job.exit_code for job in jobs)
        except KeyboardInterrupt:
            exit_code = INTERRUPTED_EXIT_CODE
    if as_json:
        output.print_json(writer.results)
    else:
        _print_results(writer.results)
    ctx.exit(exit_code)


@command.command("key")
@scenarios_argument
@_add_software_options
@output.json_option
def print_cache_key(names: Sequence[Path], as_json: bool, **overrides: Any) -> None:
    """Print the key for a CI cache.

    Each SCENARIO is validated, and nothing is built.
    """
    cache_key = compute_cache_key(_load_scenarios(names, overrides))
    if as_json:
        output.print_json({"cache_key": cache_key})
    else:
        click.echo(cache_key)


@command.command("shell")
@click.argument("name", metavar="[SCENARIO]", type=PATH, default="demo")
@click.option(
    "--steps", "step_count", type=click.IntRange(0), help="Run this many steps first. Default: up to the first `up`."
)
@out_option
@_add_software_options
@require_option
@output.json_option
@click.pass_obj
def open_shell(
    system: System,
    /,
    name: Path,
    step_count: int | None,
    output_directory: Path | None,
    accelerator: AcceleratorRequest,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Open a root shell on the partitioned host of SCENARIO.

    The default SCENARIO is `demo`. The host is discarded when the shell exits.
    """
    (scenario,) = _load_scenarios([name], overrides)
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise Refused(
            make_error("no-terminal", "stdin and stderr must be a terminal", 'use a step with do = "run" in a scenario')
        )
    lab_doctor.require_accelerator(system, accelerator)
    if step_count is None:
        step_count = next(
            (number for number, step in enumerate(scenario.steps, 1) if step.do == "up"), len(scenario.steps)
        )
    with open_results_directory(scenario.name, output_directory) as directory, _interrupt_on_sigterm():
        writer = ResultWriter(directory, compute_cache_key([scenario]), _read_process_start_time())
        handlers = OutputHandlers(output.print_progress, _write_stderr, _write_stderr)
        job = Job(
            replace(scenario, steps=scenario.steps[:step_count]),
            writer,
            _build_repeat_command(name, accelerator, overrides),
            handlers,
        )
        with job.booted(accelerator):
            job.run_steps()
            output.print_findings(writer.results.findings, err=True)
            output.print_progress("\nthis is the lab host; `exit` discards it")
            attach_terminal(job.host, sys.stdin.fileno(), sys.stderr.fileno())
    if as_json:
        output.print_json(writer.results)


@command.command("doctor")
@require_option
@output.json_option
@click.pass_context
def run_doctor(ctx: click.Context, accelerator: AcceleratorRequest, as_json: bool) -> None:
    """Check whether the lab can run here, and on which accelerator."""
    diagnosis = lab_doctor.diagnose_lab(ctx.obj, accelerator)
    if as_json:
        output.print_json(diagnosis)
    else:
        on_kvm = diagnosis.kvm == "usable" and accelerator != "emulation"
        click.echo(f"KVM      {diagnosis.kvm}")
        click.echo(f"runs on  {'KVM, if a nested guest passes the probe' if on_kvm else 'emulation'}")
        click.echo(f"cache    {diagnosis.cache}")
        click.echo(f"image    {diagnosis.image} ({'built' if diagnosis.image_built else 'the first run builds it'})")
        output.print_findings(diagnosis.findings)
    if not diagnosis.ok:
        ctx.exit(CannotRun.exit_code)


@command.command("clean")
@click.option("--images", is_flag=True, help="Remove the cached images too.")
@output.json_option
def clean_lab(images: bool, as_json: bool) -> None:
    """Remove the files that killed lab jobs left behind."""
    removed = lab_doctor.clean_cache(images)
    if as_json:
        output.print_json({"removed": removed})
    else:
        click.echo("\n".join(f"removed {directory}" for directory in removed) or "nothing to remove")


def _load_scenarios(names: Sequence[Path], overrides: dict[str, Any]) -> list[Scenario]:
    return load_scenarios(names, **overrides, root_command=click.get_current_context().find_root().command)


def _build_repeat_command(name: Path, accelerator: AcceleratorRequest, overrides: dict[str, str | None]) -> str:
    options = [f"--{key}={value}" for key, value in sorted(overrides.items()) if value]
    if accelerator != "auto":
        options.append(f"--require={accelerator}")
    file = f"./{name}" if str(name).startswith("-") else str(name)
    return format_repeat_command(["rtpart", "lab", "run", file, *options], Path.cwd())


def _read_process_start_time() -> float:
    """Return this process's start time on the monotonic clock, so that durations include Python's start-up."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM too, because CI systems cancel a job with either signal."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_results(results: Results) -> None:
    output.print_findings(results.findings, err=True)
    click.echo()
    for scenario in results.scenarios:
        suffix = f" under {scenario.accelerator}" if scenario.accelerator else ""
        verdict = {"error": "could not start", "interrupted": "was interrupted", "skipped": "was not run"}
        click.echo(f"{scenario.name} {verdict.get(scenario.functional, scenario.functional)}{suffix}")
        for number, step in enumerate(scenario.steps, 1):
            for check in step.checks:
                if check.kind == "timing":
                    click.echo(f"  not evaluated  step {number}, {check}")
    click.echo(f"results and evidence are in {results.directory}")
