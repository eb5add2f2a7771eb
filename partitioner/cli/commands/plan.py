"""rtpart plan"""

import shlex
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from partitioner.cli import output
from partitioner.cli.options import PATH, machine_option
from partitioner.cli.views.gate_cycle import print_cycles
from partitioner.cli.views.map import print_map
from partitioner.model.codec import decode_json, encode_json
from partitioner.model.finding import Refused, make_error
from partitioner.model.plan import Plan
from partitioner.model.setting import format_value
from partitioner.spec.types import Spec
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import select_machine
lazy from partitioner.enforce.boot.cmdline import check_host_arguments
lazy from partitioner.enforce.guest_identity import check_identity_changes
lazy from partitioner.enforce.journal import read_latest_plan
lazy from partitioner.model.xml import parse_domain
lazy from partitioner.planning.planner import make_plan
lazy from partitioner.resources.common.domains import get_domain_xml
lazy from partitioner.resources.common.settings import Registers, describe_registers
lazy from partitioner.resources.vm.plan.fw_cfg import read_guest_files
lazy from partitioner.spec.load import load_spec
lazy from partitioner.system.outputs import compute_checksums, read_previous_output, update_directory

_PLAN_FILE = "plan.json"


@click.command()
@click.argument("spec_path", metavar="SPEC", type=PATH)
@machine_option
@click.option(
    "--out",
    "output_directory",
    type=PATH,
    help="Write each VM's XML, the kernel arguments and the plan to this directory.",
)
@output.json_option
@click.pass_obj
def command(
    system: System, spec_path: Path, machine_path: Path | None, output_directory: Path | None, as_json: bool
) -> None:
    """Show what SPEC would change, and why.

    The machine is not changed.
    """
    spec = load_spec(spec_path)
    machine = select_machine(system, machine_path)
    plan = make_plan(spec, machine, None if machine_path else read_latest_plan(system))
    if output_directory:
        _write_files(plan, output_directory, _collect_input_paths(spec_path, spec))
    if not machine_path:
        # Only `apply` refuses these. The planner omits them, so that a plan is the same before and after `apply`.
        findings = list(check_identity_changes(system, plan, shlex.join(["rtpart", "apply", str(spec_path)])))
        findings += check_host_arguments(system, plan)
        plan = replace(plan, findings=(*(replace(finding, severity="warning") for finding in findings), *plan.findings))
    if as_json:
        output.print_json(plan)
        return
    print_map(machine, plan)
    print_cycles(plan)
    click.secho("\nSettings", bold=True)
    for setting in plan.settings:
        state = "" if setting.enforced else "  (not-enforced)"
        value = describe_registers(setting.wanted) if setting.kind == Registers.KIND else setting.wanted
        line = value if setting.key.startswith("cmdline:") else f"{setting.key} = {format_value(value)}"
        output.print_text(f"  {setting.phase:10}  {line}{state}\n{'':14}{click.style(setting.why, dim=True)}")
    if plan.findings:
        click.echo()
        output.print_findings(plan.findings)


def _collect_input_paths(spec_path: Path, spec: Spec) -> set[Path]:
    return {spec_path.resolve(), *(Path(vm.template).resolve() for vm in spec.vms.values() if vm.template)}


def _render_files(plan: Plan) -> dict[str, bytes]:
    files = {f"{name}.xml": xml.encode() for name, xml in get_domain_xml(plan).items()}
    arguments = {"host": plan.kernel_args} | {f"guest-{name}": vm.kernel_args for name, vm in plan.vms.items()}
    files |= {f"{name}.cmdline": f"{' '.join(tokens)}\n".encode() for name, tokens in arguments.items() if tokens}
    for name, xml in get_domain_xml(plan).items():
        files |= {f"guest-{name}.{file}": text.encode() for file, text in read_guest_files(parse_domain(xml)).items()}
    return files | {_PLAN_FILE: encode_json(plan)}


def _read_previous_files(directory: Path) -> dict[str, bytes]:
    """Return the files that the plan saved in `directory` produced, or none if that plan is damaged."""
    try:
        return _render_files(decode_json(read_previous_output(directory / _PLAN_FILE) or b"", Plan))
    except msgspec.DecodeError, ValueError, AttributeError:
        return {}


def _write_files(plan: Plan, directory: Path, input_paths: set[Path]) -> None:
    files = _render_files(plan)
    if conflicts := [name for name in files if (directory / name).resolve() in input_paths]:
        message = f"{directory / conflicts[0]} is an input of this plan, and would be overwritten"
        raise Refused(make_error("out-exists", message, "pass another directory to --out"))
    previous_files = {
        name: data
        for name, data in _read_previous_files(directory).items()
        if (directory / name).resolve() not in input_paths
    }
    for path in update_directory(directory, files, compute_checksums(previous_files)):
        output.print_progress(f"removed {click.format_filename(path)}, which belonged to the previous plan")
