"""rtpart report"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import click
from msgspec.structs import replace

from partitioner.cli import options, output
from partitioner.model.finding import CheckFailed, has_errors
lazy from partitioner.cli.views.console import print_renderables
lazy from partitioner.report.comparison import Comparison, compare_runs
lazy from partitioner.report.render.export import Targets, check_glyphs, write_files
lazy from partitioner.report.render.terminal import render_report
lazy from partitioner.report.summary import summarise_paths
lazy from partitioner.report.types import Limits


def _parse_missed_limit(text: str) -> int | None:
    if text.strip().lower() == "any":
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is neither a non-negative integer nor `any`")
    return int(text)


MISSED_LIMIT = options.make_option_type("count", _parse_missed_limit)
MAX_MISSED_HELP = "Fail if a loop misses more deadlines than this. `any` disables the limit."
max_latency_option = click.option(
    "--max-latency", "max_latency_ns", type=options.TIME, help="Fail if a loop wakes later than this."
)


def print_runs(
    ctx: click.Context, paths: Sequence[Path], max_missed: int | None, max_latency_ns: int | None, as_json: bool
) -> None:
    print_report(ctx, compare_runs(summarise_paths(paths, Limits(max_missed, max_latency_ns))), as_json)


def print_report(ctx: click.Context, report: Comparison, as_json: bool) -> None:
    if as_json:
        output.print_json(report)
    else:
        print_renderables(*render_report(report))
        output.print_findings(report.findings)
    if has_errors(report.findings):
        ctx.exit(CheckFailed.exit_code)


@click.command("report")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--html", type=options.PATH, metavar="FILE", help="Write one self-contained HTML page.")
@click.option("--svg", type=options.PATH, metavar="FILE", help="Write all charts to one SVG file.")
@click.option("--pdf", type=options.PATH, metavar="FILE", help="Write all charts to one PDF file.")
@click.option("--csv", type=options.PATH, metavar="FILE", help="Write the statistics of every loop as CSV.")
@click.option(
    "--export", type=options.PATH, metavar="DIR", help="Write each chart as SVG and PDF, and all data as CSV."
)
@click.option("--cyclictest-json", type=options.PATH, metavar="FILE", help="Write one run as cyclictest's JSON.")
@click.option(
    "--repeats", is_flag=True, help="Treat runs with the same conditions as repeats, and compute confidence intervals."
)
@click.option(
    "--baseline",
    metavar="ARM",
    help="Compute every ratio against this arm, specified by its name or the path of a run.",
)
@click.option("--with-identity", is_flag=True, help="Keep the machine's identity and the load command in the files.")
@click.option(
    "--unit",
    type=click.Choice(["us", "ns"], False),
    help="Use this unit for cyclictest text that does not state one, and for --cyclictest-json.",
)
@click.option("--max-missed", type=MISSED_LIMIT, default="any", show_default=True, help=MAX_MISSED_HELP)
@max_latency_option
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    /,
    paths: Sequence[Path],
    repeats: bool,
    baseline: str | None,
    with_identity: bool,
    unit: Literal["us", "ns"] | None,
    max_missed: int | None,
    max_latency_ns: int | None,
    as_json: bool,
    **targets: Path | None,
) -> None:
    """Print the latency of one run, or compare several.

    A PATH is a run directory, a directory of runs such as an experiment's, or the saved output of cyclictest, oslat
    or `rtla timerlat hist`.
    """
    report = compare_runs(summarise_paths(paths, Limits(max_missed, max_latency_ns), unit), repeats, baseline)
    outputs = Targets(**targets)
    for path in write_files(report, outputs, unit, with_identity):
        output.print_progress(f"wrote {click.format_filename(path)}")
    print_report(ctx, replace(report, findings=(*report.findings, *check_glyphs(report, outputs))), as_json)
