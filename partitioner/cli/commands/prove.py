"""rtpart prove"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from partitioner.cli import options, output
from partitioner.cli.completers import complete_vm_names
from partitioner.cli.signals import catch_interrupts
from partitioner.cli.views.firmware import print_checklist
from partitioner.model.finding import CheckFailed, has_errors
from partitioner.model.units import GIB, SECOND, format_frequency, format_size, format_time, parse_time
lazy from partitioner.prove.cache import prove_cache
lazy from partitioner.prove.controls import prove_controls
lazy from partitioner.prove.firmware import prove_firmware
lazy from partitioner.prove.frequency import prove_frequency
lazy from partitioner.prove.harness import Harness, open_harness
lazy from partitioner.spec.load import load_spec
lazy from partitioner.spec.types import Spec

_spec_argument = click.argument("spec_path", metavar="[SPEC]", type=options.PATH, required=False)
_vm_option = click.option(
    "--vm",
    metavar="NAME",
    shell_complete=complete_vm_names,
    help="Use the core of this real-time VM. Default: the only one.",
)


def _make_duration_option(default: str, minimum_s: int, maximum_s: int, help_text: str) -> Callable[[Any], Any]:
    def parse_duration(text: str) -> int:
        if not minimum_s * SECOND <= (duration_ns := parse_time(text)) <= maximum_s * SECOND:
            limits = f"{format_time(minimum_s * SECOND)} to {format_time(maximum_s * SECOND)}"
            raise ValueError(f"{text} is outside the range {limits}")
        return duration_ns

    option_type = options.make_option_type("time", parse_duration)
    return click.option(
        "--duration", "duration_ns", type=option_type, default=default, show_default=True, help=help_text
    )


@click.group("prove")
def command() -> None:
    """Test hardware behaviour that an audit cannot show.

    All VMs must be stopped. The machine is restored afterwards.
    """


@command.command("firmware")
@_make_duration_option("1min", 1, 86400, "Sample for this long.")
@click.option(
    "--limit",
    "limit_ns",
    type=options.TIME,
    default="10us",
    show_default=True,
    help="Fail if a gap is longer than this.",
)
@output.json_option
@click.pass_context
def run_firmware_proof(ctx: click.Context, duration_ns: int, limit_ns: int, as_json: bool) -> None:
    """Test the board for firmware latency.

    This uses the kernel's hardware latency tracer and the SMI count.
    """
    with _open_harness(ctx) as harness:
        proof = prove_firmware(harness, duration_ns, limit_ns)
    if not as_json:
        print_checklist(proof.firmware)
    longest = ", ".join(f"{format_time(gap)} on CPU {cpu}" for cpu, gap in proof.longest_gap_ns.items())
    rows = {
        "gaps": f"{proof.gaps} above {format_time(proof.limit_ns)}" + (f"; up to {longest}" if longest else ""),
        "SMIs": "not visible" if proof.smis is None else str(proof.smis),
    }
    _print_proof(ctx, proof, as_json, rows.items(), f"the board is {proof.verdict}")


@command.command("cache")
@_spec_argument
@_vm_option
@_make_duration_option("2s", 1, 600, "Measure each run for this long.")
@click.option(
    "--repeats",
    type=click.IntRange(3, 100),
    default=5,
    show_default=True,
    help="Repeat each of the three runs this many times.",
)
@click.option(
    "--working-set",
    "working_set_bytes",
    type=options.SIZE,
    help="Set the size of the working set. Default: half of the VM's cache allocation.",
)
@output.json_option
@click.pass_context
def run_cache_proof(
    ctx: click.Context,
    spec_path: Path | None,
    vm: str | None,
    duration_ns: int,
    repeats: int,
    working_set_bytes: int | None,
    as_json: bool,
) -> None:
    """Show whether the cache partition helps.

    A pointer chase is timed alone, with a neighbour load, and with the partition of SPEC or of the applied plan.
    """
    if working_set_bytes is not None and not 0 < working_set_bytes <= GIB:
        raise click.BadParameter(
            f"{format_size(working_set_bytes)} is outside the range 1 B to 1 GiB", ctx, param_hint="--working-set"
        )
    spec = _load_optional_spec(spec_path)
    with _open_harness(ctx) as harness:
        proof = prove_cache(harness, spec, vm, duration_ns, repeats, working_set_bytes)
    rows = {"chase": f"{format_size(proof.working_set_bytes)} on CPU {proof.cpu} of {proof.vm}; execution times:"}
    for name, arm in proof.arms.items():
        rows[name] = "  ".join(
            f"{statistic} {format_time(getattr(arm.execution_ns, statistic)):10}" for statistic in ("p50", "p99", "max")
        )
    verb = {"did-nothing": "did nothing", "not-enforced": "is not enforced"}.get(proof.verdict, proof.verdict)
    _print_proof(ctx, proof, as_json, rows.items(), f"the partition {verb}")


@command.command("frequency")
@_spec_argument
@_vm_option
@_make_duration_option("30s", 10, 3600, "Run the pulsed load (5 s on, 5 s off) for this long.")
@output.json_option
@click.pass_context
def run_frequency_proof(
    ctx: click.Context, spec_path: Path | None, vm: str | None, duration_ns: int, as_json: bool
) -> None:
    """Show whether the CPU frequency is stable under load.

    The frequency is that of SPEC or of the applied plan. The stall of a frequency change and the package power are
    shown too.
    """
    spec = _load_optional_spec(spec_path)
    with _open_harness(ctx) as harness:
        proof = prove_frequency(harness, spec, vm, duration_ns)
    watts = proof.package_watts
    rows = {
        "planned": f"{format_frequency(proof.planned_khz)} on CPU {proof.cpu}" if proof.planned_khz else None,
        "measured": format_frequency(proof.measured_khz) if proof.measured_khz else None,
        "slowdown": f"{proof.slowdown:.1%} in the slowest quarter second",
        "stall": None if proof.stall_ns is None else f"{format_time(proof.stall_ns)}, over {proof.changes} changes",
        "package": ", ".join(f"{name} {value} W" for name, value in watts.items()) if watts else None,
    }
    _print_proof(ctx, proof, as_json, rows.items(), f"the frequency is {proof.verdict}")


@command.command("controls")
@output.json_option
@click.pass_context
def run_controls_proof(ctx: click.Context, as_json: bool) -> None:
    """Test each cache, frequency and idle control.

    Each control that this machine supports is set, read back and restored.
    """
    with _open_harness(ctx) as harness:
        proof = prove_controls(harness)
    rows = ((control.state, f"{control.name}: {control.detail}") for control in proof.controls)
    ok_count = sum(control.state == "ok" for control in proof.controls)
    _print_proof(
        ctx, proof, as_json, rows, f"{proof.verdict}: {ok_count} of {len(proof.controls)} controls work on this machine"
    )


def _load_optional_spec(spec_path: Path | None) -> Spec | None:
    return load_spec(spec_path) if spec_path else None


@contextmanager
def _open_harness(ctx: click.Context) -> Iterator[Harness]:
    with catch_interrupts() as interrupt, open_harness(ctx.obj, output.print_progress, interrupt) as harness:
        yield harness


def _print_proof(
    ctx: click.Context, proof: Any, as_json: bool, rows: Iterable[tuple[str, str | None]], verdict: str
) -> None:
    if as_json:
        output.print_json(proof)
    else:
        for label, text in rows:
            output.print_text(f"{label:12} {text or 'not available'}")
        output.print_findings(proof.findings)
        click.secho(verdict, bold=True)
    if has_errors(proof.findings):
        ctx.exit(CheckFailed.exit_code)
