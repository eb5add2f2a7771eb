"""Loading the scenarios of one `rtpart lab` command or one pytest module, with the overrides from its options."""

from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from partitioner.lab.image.root import Flavour
from partitioner.lab.scenario import steps
from partitioner.lab.scenario.load import CODE, find_scenario, load_scenario, parse_kernel
from partitioner.lab.scenario.types import Scenario
from partitioner.model.finding import Finding, Refused, make_error
from partitioner.model.units import SECOND, format_time
lazy from partitioner.experiment.design import load_experiment


def load_scenarios(
    names: Sequence[Path], flavour: Flavour | None, kernel: str | None, root_command: click.Command
) -> list[Scenario]:
    """Load the scenarios `names` with the `flavour` and `kernel` overrides, or raise the errors of all files.

    `root_command` is the `rtpart` group. It is a parameter because that group imports this module.
    """
    scenarios: list[Scenario] = []
    findings: list[Finding] = []
    for name in names:
        try:
            scenarios.append(load_scenario(find_scenario(name)))
        except Refused as error:
            findings += error.findings
        else:
            findings += _check_arguments(scenarios[-1], root_command) + _check_experiments(scenarios[-1])
    if findings:
        raise Refused(*dict.fromkeys(findings))
    return [override_software(scenario, flavour, kernel) for scenario in scenarios]


def override_software(scenario: Scenario, flavour: Flavour | None, kernel: str | None) -> Scenario:
    software = scenario.software
    try:
        selected_kernel = software.kernel if kernel is None else parse_kernel(kernel)
    except ValueError as error:
        raise Refused(make_error("usage", f"--kernel: {error}", "pass rt, generic, or a linux-image .deb")) from None
    return replace(scenario, software=replace(software, flavour=flavour or software.flavour, kernel=selected_kernel))


def _check_arguments(scenario: Scenario, root_command: click.Command) -> list[Finding]:
    """Check each step's `args` with its command's parser, unless the step expects a usage error."""
    assert isinstance(root_command, click.Group)
    findings = []
    for index, step in enumerate(scenario.steps):
        if step.args and step.expect.exit != Refused.exit_code and "usage" not in step.expect.finding:
            command = root_command.get_command(click.Context(root_command), step.do)
            assert command, f"the scenario schema allows `args` only for commands, not for {step.do}"
            try:
                command.make_context(step.do, steps.build_step_arguments(step, scenario, "run"), help_option_names=[])
            except click.UsageError as error:
                message = f"{scenario.source}: step[{index}].args: {error.format_message()}"
                findings.append(
                    make_error(CODE, message, f"put one argument in each item; see `rtpart {step.do} --help`")
                )
    return findings


def _check_experiments(scenario: Scenario) -> list[Finding]:
    findings: list[Finding] = []
    for index, step in enumerate(scenario.steps):
        if step.do != "experiment" or step.file is None or step.expect.exit == Refused.exit_code:
            continue
        try:
            duration_ns = load_experiment(step.file).measuring_ns
        except Refused as error:
            findings += error.findings
            continue
        if step.expect.exit == 0 and "--check" not in step.args and duration_ns >= step.timeout_s * SECOND:
            message = f"{scenario.source}: step[{index}].timeout: the runs alone last {format_time(duration_ns)}"
            findings.append(make_error(CODE, message, "raise `timeout`, or shorten the experiment"))
    return findings
