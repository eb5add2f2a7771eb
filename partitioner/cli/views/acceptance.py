"""rtpart audit --html and --run"""

from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import asdict

from partitioner.agent.client import read_agent_status
from partitioner.cli import output
from partitioner.enforce.inventory import collect_audited_inventory
from partitioner.model.setting import Audit, format_value
from partitioner.report.acceptance import Criteria, assess_machine
from partitioner.report.render.page import render_page
from partitioner.system.host import System
from partitioner.system.outputs import save_results


def report_acceptance(
    system: System, audit: Audit, run_paths: Sequence[Path], html_path: Path | None, criteria: Criteria, as_json: bool
) -> bool:
    """Print the verdict, write the report to `html_path` if it is set, and return whether the verdict is `passed`."""
    inventory, plan = collect_audited_inventory(system, audit)
    statuses = {name: read_agent_status(system, name) for name, vm in plan.vms.items() if vm.agent}
    agents = {name: status for name, status in statuses.items() if status and status.is_live}
    result = assess_machine(audit, inventory, plan, agents, run_paths, criteria)
    if html_path:
        page = render_page(
            "acceptance.html",
            audit=audit,
            inventory=inventory,
            result=result,
            advice=plan.findings,
            format_value=format_value,
        )
        save_results([(html_path, page.encode(errors="replace"))])
    if as_json:
        output.print_json(asdict(audit) | {"box": inventory, "acceptance": result})
    else:
        output.print_findings(result.findings)
        for line in result.not_tested:
            click.echo(f"not tested  {line}")
        for line in result.unmet:
            click.echo(f"not met  {line}")
        click.secho(f"acceptance: {result.verdict}" + (f"; wrote {html_path}" if html_path else ""), bold=True)
    return result.verdict == "passed"
