"""The action of each kind of scenario step. A new kind is one entry in ACTIONS and one in schemas/scenario.json."""

import posixpath
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct

from partitioner.lab.image.user_files import get_readable_mode
from partitioner.lab.scenario import artifacts, faults
from partitioner.lab.scenario.script import LINE_FILE, Script
from partitioner.lab.scenario.types import Scenario, Step
from partitioner.lab.vm import guests
from partitioner.lab.vm.channel import Completed, Listener
from partitioner.lab.vm.host import Host
from partitioner.lab.vm.session import get_spec_path, read_planned_args
from partitioner.model.finding import CannotRun, CheckFailed, Failure, make_error
from partitioner.system.documents import load_document

COMMANDS = ("inspect", "plan", "apply", "audit", "undo", "up", "down", "status", "reconcile", "measure", "experiment")
_SUCCESS = Completed(0, "", "")
_LINE_FILE_TIMEOUT_S = 20


class Context(Struct, frozen=True):
    host: Host
    scenario: Scenario
    label: str
    """The base name of this step's files in the results directory."""
    on_out: Listener
    on_err: Listener
    reached: frozenset[str]
    """The VMs in which steps may run."""


def describe_step(step: Step) -> str:
    """Return the title of `step`. For a script, that is its first line."""
    script = step.command.strip().partition("\n")[0].removeprefix("# ")
    arguments = [step.do, *step.args, *filter(None, (step.kind, step.to, step.source_path, step.nic))]
    if step.do == "experiment" and step.file:
        arguments.insert(1, step.file.name)
    location = f" in {step.vm}" if step.vm else "" if step.cpu is None else f" on CPU {step.cpu}"
    return step.name or (script or shlex.join(arguments)) + location


def build_step_arguments(step: Step, scenario: Scenario, label: str) -> list[str]:
    """Return the arguments of `step`, which must be an rtpart command."""
    first = [get_spec_path(scenario.spec)] if step.do in ("plan", "apply") else []
    if step.do == "measure":
        # A nested host misses deadlines that a physical one meets.
        first = ["--out", f"/root/{label}", "--max-missed", "any"]
    elif step.do == "experiment":
        directory = _get_experiment_directory(step)
        first = [f"{directory}.json", "--out", directory]
    return [*first, *(["--json"] if step.expect.reads_findings else []), *step.args]


def _run_shell(context: Context, step: Step, command: str) -> Completed:
    return context.host.run(command, step.timeout_s, context.on_out, context.on_err)


def _run_rtpart(context: Context, step: Step, prefix: str = "") -> Completed:
    arguments = ["rtpart", step.do, *build_step_arguments(step, context.scenario, context.label)]
    return _run_shell(context, step, prefix + shlex.join(arguments))


def _get_permission_prefix(scenario: Scenario) -> str:
    """Files that the spec names by a relative path are in /root, which QEMU must be able to traverse."""
    return "chmod o+x /root; " if scenario.files else ""


def _run_apply(context: Context, step: Step) -> Completed:
    host, scenario = context.host, context.scenario
    completed = _run_rtpart(context, step, _get_permission_prefix(scenario))
    for vm in sorted(context.reached):
        if not scenario.loaded_spec.vms[vm].agent:
            guests.define_channel(host, vm)
    return completed


def _run_undo(context: Context, step: Step) -> Completed:
    return _run_rtpart(context, step, f"{artifacts.KEEP_DOMAINS}\n")


def _run_measure(context: Context, step: Step) -> Completed:
    directory, completed = f"/root/{context.label}", _run_rtpart(context, step)
    if completed.code == 0 or context.host.run(f"test -d {directory}").code == 0:
        context.host.get_directory(directory, context.host.results / context.label)
    return completed


def _get_experiment_directory(step: Step) -> str:
    """Return the experiment's output directory. It is independent of the step, so a later step can resume it."""
    assert step.file
    return f"/root/experiment-{load_document(step.file, 'experiment')['name']}"


def _run_experiment(context: Context, step: Step) -> Completed:
    assert step.file
    host, directory = context.host, _get_experiment_directory(step)
    document = load_document(step.file, "experiment")
    if isinstance(document.get("spec"), str):
        document["spec"] = get_spec_path(context.scenario.spec)
    host.put(f"{directory}.json", msgspec.json.encode(document))

    def collect_runs() -> None:
        if host.run(f"test -d {directory}").code == 0:
            host.get_directory(directory, host.results / context.label)

    try:
        completed = _run_rtpart(context, step, _get_permission_prefix(context.scenario))
    except CheckFailed:
        with suppress(Failure):
            collect_runs()
        raise
    collect_runs()
    return completed


def _run_script(context: Context, step: Step) -> Completed:
    script = Script(step.command).render_instrumented()
    try:
        if step.vm:
            return guests.run_command(context.host, step.vm, script, step.timeout_s, context.on_out, context.on_err)
        return _run_shell(context, step, script)
    except CheckFailed as failure:
        if failure.findings[0].code != "lab-timeout":
            raise
        message = f"the script did not end within {step.timeout_s:g} s"
        if line := find_failing_line(context, step):
            message += f"; {line}"
        remedy = f"see its output so far in {context.host.results}/{context.label}.log, or raise `timeout`"
        raise CheckFailed(make_error("lab-timeout", message, remedy)) from None


def find_failing_line(context: Context, step: Step) -> str:
    """Describe and log the last command that a `run` script started. Returns "" if it has only one."""
    if not (script := Script(step.command)).has_several_commands:
        return ""
    host, command, line = context.host, f"cat {LINE_FILE} && rm {LINE_FILE}", ""
    # The script may have stopped its host or guest.
    with suppress(Failure):
        completed = guests.run_command(host, step.vm, command, _LINE_FILE_TIMEOUT_S) if step.vm else host.run(command)
        line = script.describe_command(completed.out)
    if line:
        context.on_err(f"rtpart: the script stopped at {line}\n".encode())
    return line


def _get_file(context: Context, step: Step) -> Completed:
    host, source = context.host, posixpath.normpath(step.source_path)
    destination = host.results / context.label / posixpath.basename(source)
    if not step.vm and host.run(f"test -d {shlex.quote(source)}").code == 0:
        host.get_directory(source, destination)
    else:
        data = guests.get_file(host, step.vm, source, step.timeout_s) if step.vm else host.get(source)
        destination.parent.mkdir(exist_ok=True)
        destination.write_bytes(data)
    return _SUCCESS


def _put_file(context: Context, step: Step) -> Completed:
    assert step.file
    data, mode = step.file.read_bytes(), get_readable_mode(step.file.stat().st_mode)
    if step.vm:
        guests.put_file(context.host, step.vm, step.to, data, mode, step.timeout_s)
    else:
        context.host.put(step.to, data, mode)
    return _SUCCESS


def _inject_fault(context: Context, step: Step) -> Completed:
    return _run_shell(context, step, faults.prepare_fault(context.host, step, context.scenario))


def _reboot_host(context: Context, step: Step) -> Completed:
    host, scenario = context.host, context.scenario
    planned = (
        read_planned_args(host, get_spec_path(scenario.spec))
        if step.planned and not scenario.machine_config.loader
        else []
    )
    host.shut_down()
    return _power_on_host(context, step, [*planned, *scenario.kernel_args, *step.kernel_args])


def _cut_power(context: Context, step: Step) -> Completed:
    context.host.cut_power()
    return _power_on_host(context, step, None)


def _power_on_host(context: Context, step: Step, kernel_args: list[str] | None) -> Completed:
    host = context.host
    if step.panics:
        earlier = host.console.read_bytes()
        with suppress(CannotRun):
            host.power_on(kernel_args)
        # QEMU exits instead of resetting the machine, so the console log is the evidence of a restart.
        console_output = host.console.read_bytes().removeprefix(earlier)
        if not (b"Kernel panic" in console_output and b"Rebooting in" in console_output):
            context.on_err(b"the kernel did not panic and restart\n")
            return Completed(1, "", "")
    host.power_on(kernel_args)
    return _SUCCESS


ACTIONS: Mapping[str, Callable[[Context, Step], Completed]] = {
    **dict.fromkeys(COMMANDS, _run_rtpart),
    "apply": _run_apply,
    "undo": _run_undo,
    "measure": _run_measure,
    "experiment": _run_experiment,
    "run": _run_script,
    "put": _put_file,
    "get": _get_file,
    "fault": _inject_fault,
    "reboot": _reboot_host,
    "cut-power": _cut_power,
}
