"""rtpart audit"""

from collections import Counter
from pathlib import Path

import click
from msgspec.structs import asdict

from partitioner.cli import output
from partitioner.cli.options import PATH, TIME
from partitioner.cli.views.firmware import print_checklist
from partitioner.model.finding import CheckFailed, RebootPending
from partitioner.model.setting import Audit, format_value
from partitioner.model.units import SECOND, format_time
from partitioner.system.host import System
lazy from partitioner.cli.views.acceptance import report_acceptance
lazy from partitioner.enforce.audit import audit_host
lazy from partitioner.enforce.inventory import collect_audited_inventory
lazy from partitioner.report.acceptance import Criteria

_COLOURS = frozendict({"ok": "green", "drift": "red", "unknown": "red"})


@click.command()
@click.option("--deep", is_flag=True, help="Also read the MSRs of real-time CPUs, which briefly interrupts each CPU.")
@click.option("--html", "html_path", type=PATH, metavar="FILE", help="Write this machine's acceptance report to FILE.")
@click.option(
    "--run",
    "run_paths",
    type=PATH,
    multiple=True,
    help="Use this run, or directory of runs, as evidence for acceptance.",
)
@click.option(
    "--min-duration",
    "min_duration_ns",
    type=TIME,
    default="1h",
    show_default=True,
    help="Require this total run duration for each real-time VM.",
)
@click.option("--allow-idle", is_flag=True, help="Count runs without a load towards --min-duration.")
@output.json_option
@click.pass_context
def command(
    ctx: click.Context,
    deep: bool,
    html_path: Path | None,
    run_paths: tuple[Path, ...],
    min_duration_ns: int,
    allow_idle: bool,
    as_json: bool,
) -> None:
    """Compare the applied plan with the kernel's state."""
    system: System = ctx.obj
    result = audit_host(system, deep)
    if not as_json:
        _print_audit(result)
    if html_path or run_paths:
        criteria = Criteria(min_duration_ns, load_required=not allow_idle)
        if not report_acceptance(system, result, run_paths, html_path, criteria, as_json) and result.ok:
            ctx.exit(CheckFailed.exit_code)
    elif as_json:
        output.print_json(asdict(result) | {"box": collect_audited_inventory(system, result)[0]})
    if not result.ok:
        error_codes = {finding.code for finding in result.findings if finding.severity == "error"}
        ctx.exit((RebootPending if error_codes == {"reboot-pending"} else CheckFailed).exit_code)


def _print_audit(result: Audit) -> None:
    state_width = max(len(setting.state) for setting in result.settings)
    key_width = max(len(setting.key) for setting in result.settings)
    for setting in result.settings:
        state = click.style(setting.state.ljust(state_width), fg=_COLOURS.get(setting.state, "yellow"))
        value = format_value(setting.found) if setting.state == "ok" else f"expected {format_value(setting.wanted)}"
        if setting.state in ("drift", "unknown"):
            value += f", found {format_value(setting.found)}" + ("" if setting.required else " (advice)")
        if setting.age_s is not None:
            value += f" (read {format_time(round(setting.age_s) * SECOND or SECOND)} ago)"
        output.print_text(f"{state}  {setting.key:{key_width}}  {value}")
    print_checklist(result.firmware)
    output.print_findings(result.findings)
    state_counts = Counter(setting.state for setting in result.settings)
    counts = ", ".join(f"{count} {state}" for state, count in state_counts.items())
    click.secho(f"audit of generation {result.generation} {'passed' if result.ok else 'FAILED'}: {counts}", bold=True)
