"""Reading scenario files. Every validation that needs no boot is done here."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from partitioner.lab.image.root import Software
from partitioner.lab.scenario import faults, files
from partitioner.lab.scenario.capacity import check_capacity
from partitioner.lab.scenario.checks import LIMITS
from partitioner.lab.scenario.steps import COMMANDS
from partitioner.lab.scenario.types import EXPERIMENT_TIMEOUT_S, STEP_TIMEOUT_S, Expectation, Scenario, Step
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.finding import Finding, Refused, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import GIB, MIB, SECOND, format_size, parse_size, parse_time
from partitioner.spec.load import load_spec
from partitioner.spec.table import Table
from partitioner.system.documents import check_document, load_document
from partitioner.system.inputs import locate_file
from partitioner.system.paths import get_shipped_path

CODE: FindingCode = "scenario-invalid"
_MIN_MEMORY_BYTES = GIB // 2
_MAX_TIMEOUT_S = 7 * 86400
_DEB_MAGIC = b"!<arch>\ndebian-binary"


def find_scenario(name: Path) -> Path:
    """Return `name` if it is a path, and otherwise the shipped scenario of that name."""
    if name.is_file() or len(name.parts) > 1:
        return name
    examples = {path.stem: path for path in sorted(get_shipped_path("examples/scenarios").glob("*.toml"))}
    if name.name not in examples:
        raise Refused(make_error(CODE, f"{name} is no file and no shipped scenario", suggest_name(name.name, examples)))
    return examples[name.name]


def load_scenario(path: Path) -> Scenario:
    return _parse_scenario(load_document(path, "scenario"), path)


def make_spec_scenario(spec: Path) -> Scenario:
    """Return a scenario that applies `spec` on the default host and starts its VMs."""
    data = {"spec": str(spec.absolute()), "step": [{"do": "apply"}, {"do": "up"}]}
    return replace(_parse_scenario(data, spec), source=None)


def read_step(data: dict[str, Any], scenario: Scenario, source: Path) -> Step:
    """Parse `data` as an additional step of `scenario`, with the same validation as in a file."""
    _raise_on_findings(check_document({"version": 1, "spec": "-", "step": [data]}, "scenario", source, CODE))
    table = Table(data, source, [])
    step = _read_step(table, scenario)
    _raise_on_findings(table.findings)
    return step


def parse_kernel(text: str, directory: Path = Path()) -> Literal["rt", "generic"] | Path:
    """Parse `text` as `rt`, `generic`, or the path of a kernel package relative to `directory`."""
    if (argument := text.strip().lower()) in ("rt", "generic"):
        return "rt" if argument == "rt" else "generic"
    path = locate_file(directory, text).absolute()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(f"{text!r} is neither rt, generic nor a file that you can read")
    with path.open("rb") as file:
        if file.read(len(_DEB_MAGIC)) != _DEB_MAGIC:
            raise ValueError(f"{text} is no Debian package: `make bindeb-pkg` builds a linux-image one")
    return path


def _parse_scenario(data: dict[str, Any], path: Path) -> Scenario:
    top = Table(data, path, [])
    host = top.get_table("host")
    machine_config, software = _read_machine_config(host), _read_software(host)
    spec = files.read_local_path(top, "spec")
    if spec is None:
        raise Refused(*_set_scenario_code(top.findings))
    try:
        loaded_spec = load_spec(spec)
    except Refused as exception:
        raise Refused(*_set_scenario_code(top.findings), *exception.findings) from None
    scenario = Scenario(
        name=path.stem,
        source=path,
        spec=spec,
        loaded_spec=loaded_spec,
        machine_config=machine_config,
        software=software,
        debian_disk=host.data.get("debian_disk", False),
        planned=host.data.get("planned", not machine_config.loader),
        kernel_args=tuple(host.data.get("kernel_args", ())),
    )
    scenario = replace(scenario, steps=tuple(_read_step(table, scenario) for table in top.get_table_list("step")))
    scenario = files.load_files(top, scenario)
    _raise_on_findings(top.findings)
    if findings := list(check_capacity(scenario)):
        raise Refused(*findings)
    return scenario


def _set_scenario_code(findings: Sequence[Finding]) -> list[Finding]:
    return [replace(finding, code=CODE) for finding in findings]


def _raise_on_findings(findings: Sequence[Finding]) -> None:
    if findings:
        raise Refused(*_set_scenario_code(findings))


def _read_machine_config(host: Table) -> MachineConfig:
    machine_config = MachineConfig(**host.select_keys("cpus", "nodes", "nics", "peer", "loader"))
    if (size := host.parse_value("memory", parse_size)) is not None:
        machine_config = replace(machine_config, memory_bytes=-(-size // MIB) * MIB)
        if size < _MIN_MEMORY_BYTES:
            host.refuse_key(
                "memory", f"a lab host needs at least {format_size(_MIN_MEMORY_BYTES)}", 'write it like "2GiB"'
            )
    if machine_config.cpus % machine_config.nodes or machine_config.memory_bytes // MIB % machine_config.nodes:
        resources = f"{machine_config.cpus} CPUs and {machine_config.memory_bytes // MIB} MiB"
        reason = f"{resources} do not divide evenly among {machine_config.nodes}"
        host.refuse_key("nodes", reason, "make `cpus` and `memory` multiples of `nodes`")
    return machine_config


def _read_software(host: Table) -> Software:
    kernel = host.parse_value("kernel", lambda text: parse_kernel(text, host.source.resolve().parent))
    packages = tuple(sorted(set(host.data.get("packages", ()))))
    return Software(**host.select_keys("flavour"), kernel=kernel or "rt", packages=packages)


def _read_step(table: Table, scenario: Scenario) -> Step:
    data = table.data
    step = Step(
        **table.select_keys("do", "name", "vm", "to", "kind", "cpu", "nic", "planned", "panics"),
        # CRLF normalisation is optional for a TOML parser, and a JSON parser does none.
        command=data.get("command", "").replace("\r\n", "\n"),
        args=tuple(data.get("args", ())),
        kernel_args=tuple(data.get("kernel_args", ())),
        file=files.read_local_path(table, "file"),
        source_path=data.get("from", ""),
        expect=_read_expectation(table),
        timeout_s=table.parse_value("timeout", _parse_seconds)
        or (EXPERIMENT_TIMEOUT_S if data["do"] == "experiment" else STEP_TIMEOUT_S),
        within_s=table.parse_value("within", _parse_seconds) or 0,
    )
    for key in table.select_keys("planned", "kernel_args") if scenario.machine_config.loader else ():
        table.refuse_key(key, "the boot loader chooses the kernel's arguments", f"remove `{key}`")
    if step.vm is not None and step.vm not in scenario.loaded_spec.vms:
        table.refuse_key("vm", f"the spec has no VM {step.vm}", suggest_name(step.vm, scenario.loaded_spec.vms))
    elif step.do == "fault":
        faults.check_fault(table, step, scenario)
    elif step.vm and scenario.loaded_spec.vms[step.vm].hardware.windows:
        table.refuse_key(
            "vm", f"{step.vm} runs Windows, and steps need /bin/sh in the guest", "reach it over its network"
        )
    if step.do == "experiment":
        _check_experiment(table, step, scenario)
    return _read_measure(table, step, scenario) if step.do == "measure" else step


def _check_experiment(table: Table, step: Step, scenario: Scenario) -> None:
    if _get_option(step, "--out") is not None:
        table.refuse_key("args", "the lab chooses the experiment's directory", "remove `--out`")
    if step.file is None:
        return
    try:
        spec = load_document(step.file, "experiment").get("spec")
    except Refused as refusal:
        table.findings.extend(refusal.findings)
        return
    if isinstance(spec, str) and locate_file(step.file.resolve().parent, spec).resolve() != scenario.spec.resolve():
        reason = f"its spec is {spec}, but the lab host has only the scenario's, {scenario.spec}"
        table.refuse_key("file", reason, "name the same spec in both files")


def _read_measure(table: Table, step: Step, scenario: Scenario) -> Step:
    if _get_option(step, "--out") is not None:
        table.refuse_key("args", "the lab chooses the run's directory", "remove `--out`")
    for option, limit in (("--max-missed", "max_missed"), ("--max-latency", "max_wakeup")):
        if _get_option(step, option) not in (None, "any"):
            remedy = f"remove it, and write `{limit}` under `limits`"
            table.refuse_key("args", f"{option} would evaluate the timing of a nested host", remedy)
    if step.expect.exit == 0 and (vm := _get_option(step, "--vm")) is not None and vm not in scenario.loaded_spec.vms:
        table.refuse_key("args", f"the spec has no VM {vm}", suggest_name(vm, scenario.loaded_spec.vms))
    try:
        length_ns = sum(parse_time(_get_option(step, option) or "0s") for option in ("--duration", "--warm-up"))
    except ValueError:
        return step  # The command's option parser reports the invalid value.
    if "timeout" not in table.data:
        return replace(step, timeout_s=STEP_TIMEOUT_S + length_ns / SECOND)
    if step.timeout_s <= length_ns / SECOND:
        table.refuse_key("timeout", "it is shorter than the run's duration", "raise `timeout`, or remove it")
    return step


def _get_option(step: Step, name: str) -> str | None:
    """Return the last value of the option `name` in the arguments of `step`."""
    tokens = [
        part for argument in step.args for part in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    return dict(zip(tokens, [*tokens[1:], ""], strict=False)).get(name)


def _read_expectation(table: Table) -> Expectation:
    def get_strings(key: str) -> tuple[str, ...]:
        value = table.data.get(key, ())
        return (value,) if isinstance(value, str) else tuple(value)

    for key in ("finding", "output"):
        for both in sorted(set(get_strings(key)) & set(get_strings(f"no_{key}"))):
            table.refuse_key(f"no_{key}", f"`{key}` asks for {both!r} too", "keep one of the two")
    # A misspelt `no_finding` could never fail. A script's JSON output may contain any code.
    for key in table.select_keys("finding", "no_finding") if table.data["do"] in COMMANDS else ():
        known = msgspec.json.decode(get_shipped_path("schemas/finding-codes.json").read_bytes())["enum"]
        for unknown in (code_name for code_name in get_strings(key) if code_name not in known):
            table.refuse_key(
                key, f"rtpart has no finding {unknown}", suggest_name(unknown, known, "see docs/findings.md")
            )
    code = table.data.get("exit", "any" if "finding" in table.data else 0)
    limits = table.get_table("limits")
    return Expectation(
        exit=None if code == "any" else code,
        finding=get_strings("finding"),
        no_finding=get_strings("no_finding"),
        output=get_strings("output"),
        no_output=get_strings("no_output"),
        output_matches=table.parse_value("output_matches", _parse_pattern),
        limits={key: limits.parse_value(key, parse_time if LIMITS[key].is_time else int) or 0 for key in limits.data},
    )


def _parse_pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except (re.error, OverflowError, RecursionError) as exception:
        raise ValueError(f"it is no regular expression: {exception}") from None


def _parse_seconds(text: str) -> float:
    if not 1 <= (seconds := parse_time(text) / SECOND) <= _MAX_TIMEOUT_S:
        raise ValueError("it has to lie between a second and a week")
    return seconds
