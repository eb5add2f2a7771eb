"""rtpart monitor"""

import math
import os
import time
from contextlib import suppress

import click
lazy from rich.live import Live

from partitioner.cli import options, output
from partitioner.measure.agents import pin_thread
from partitioner.model.address import Address, parse_address
from partitioner.model.finding import CheckFailed, Refused
from partitioner.model.units import MS, SECOND, format_time, parse_time
from partitioner.system.host import System
lazy from partitioner.cli.views.console import Unpadded, make_console, print_renderables
lazy from partitioner.enforce.journal import NOT_APPLIED, read_latest_plan
lazy from partitioner.monitor.exporter import serve_metrics
lazy from partitioner.monitor.sampler import Sampler
lazy from partitioner.monitor.view import draw_current_snapshot, draw_snapshot


def _parse_interval_s(text: str) -> float:
    if (interval_ns := parse_time(text)) < 100 * MS:
        raise ValueError(f"{format_time(interval_ns)} is shorter than 100 ms")
    return min(interval_ns / SECOND, 1e9)


_ADDRESS = options.make_option_type("address", parse_address)
_INTERVAL = options.make_option_type("interval", _parse_interval_s)


@click.command()
@click.option("--serve", is_flag=True, help="Serve Prometheus metrics instead of showing the view.")
@click.option(
    "--listen", type=_ADDRESS, help=f"Serve metrics on this address, which implies --serve. Default: {Address()}."
)
@click.option("--once", is_flag=True, help="Audit, print one view and exit. --json implies this option.")
@click.option(
    "--interval",
    "interval_s",
    type=_INTERVAL,
    default="1s",
    show_default=True,
    help="Refresh the view at this interval.",
)
@click.option(
    "--audit-interval",
    "audit_interval_s",
    type=_INTERVAL,
    default="1min",
    show_default=True,
    help="Repeat the audit at this interval.",
)
@click.option("--duration", "duration_s", type=_INTERVAL, help="Exit after this long. Default: run until interrupted.")
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    serve: bool,
    listen: Address | None,
    once: bool,
    interval_s: float,
    audit_interval_s: float,
    duration_s: float | None,
    as_json: bool,
) -> None:
    """Watch the loops and the audit, live or through Prometheus."""
    system: System = ctx.obj
    serve, once = serve or listen is not None, once or as_json
    if serve and once:
        raise click.UsageError("--once and --json cannot be combined with --serve or --listen", ctx)
    # The service may start before the first apply has ended.
    if (plan := read_latest_plan(system)) is None and not serve:
        raise Refused(NOT_APPLIED)
    allowed_cpus = frozenset(os.sched_getaffinity(0))
    deadline = time.monotonic() + (duration_s or math.inf)
    with pin_thread((allowed_cpus & plan.host.cpus if plan else None) or allowed_cpus):
        sampler = Sampler(system)
        if serve:
            with suppress(KeyboardInterrupt):
                serve_metrics(sampler, listen or Address(), audit_interval_s, deadline, output.print_progress)
        elif once:
            ctx.exit(0 if _show_once(sampler, as_json) else CheckFailed.exit_code)
        else:
            with suppress(KeyboardInterrupt), sampler.audit_periodically(audit_interval_s):
                _show_live(sampler, interval_s, deadline)


def _show_once(sampler: Sampler, as_json: bool) -> bool:
    sampler.read_clocks()
    has_passed = sampler.run_audit().ok
    snapshot = sampler.take_snapshot()
    if as_json:
        output.print_json(snapshot)
    else:
        print_renderables(draw_snapshot(snapshot))
    return has_passed and not snapshot.findings


def _show_live(sampler: Sampler, interval_s: float, deadline: float) -> None:
    """Refresh the view every `interval_s` until `deadline`. If stdout is a pipe, print the views in sequence."""
    console = make_console()
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        while True:
            if console.is_terminal:
                live.update(Unpadded(draw_current_snapshot(sampler)), refresh=True)
            else:
                print_renderables(draw_current_snapshot(sampler), "")
            if (remaining_s := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(interval_s, remaining_s))
