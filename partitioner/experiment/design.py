"""Parsing an experiment file into arms, and ordering their runs."""

import hashlib
import re
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from partitioner.experiment.factors import (
    BARE_METAL,
    PARTITIONED,
    Combination,
    generate_arm_names,
    get_disabled_features,
    list_combinations,
)
from partitioner.measure.request import BARE_METAL_LOOP, HMI_REBOOT, Request, configure_loop
from partitioner.model.finding import Finding, Refused, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import SECOND, parse_time
from partitioner.planning.ablation import FEATURES
from partitioner.spec.load import parse_spec
from partitioner.spec.table import CODE as SPEC_CODE
from partitioner.spec.table import Table
from partitioner.spec.types import STARTUP, Spec
from partitioner.system.documents import check_document, read_document
from partitioner.system.inputs import locate_file

CODE: FindingCode = "experiment-invalid"
_CACHE_LINE_BYTES = 64


class Arm(Struct, frozen=True):
    name: str
    factors: dict[str, str]
    spec: Spec | None
    """None if the arm applies no plan."""
    vm: str | None
    """The real-time VM whose core the loop runs on, on bare metal too."""
    request: Request
    """The runner sets `out` and `cpu` for each run."""


class Slot(Struct, frozen=True):
    """One scheduled run."""

    arm: Arm
    repeat: int
    directory_name: str


class Experiment(Struct, frozen=True):
    name: str
    source: str
    seed: int
    repeats: int
    arms: tuple[Arm, ...]
    allow_field_ports: bool = False

    @property
    def measuring_ns(self) -> int:
        """The total duration of all runs and their warm-ups."""
        return self.repeats * sum(arm.request.warm_up_ns + arm.request.duration_ns for arm in self.arms)

    @property
    def order(self) -> list[Slot]:
        """Every arm once per repeat, shuffled by a hash so that the order is independent of the Python version."""

        def shuffle_arms(repeat: int) -> list[Arm]:
            return sorted(
                self.arms, key=lambda arm: hashlib.sha256(f"{self.seed} {repeat} {arm.name}".encode()).digest()
            )

        pairs = [(arm, repeat) for repeat in range(1, self.repeats + 1) for arm in shuffle_arms(repeat)]
        return [
            Slot(arm, repeat, f"{number:04}-{re.sub('[^A-Za-z0-9_]+', '-', arm.name)[:150]}-r{repeat}")
            for number, (arm, repeat) in enumerate(pairs, start=1)
        ]


def load_experiment(path: Path) -> Experiment:
    return parse_experiment(read_document(path, CODE), path)


def parse_experiment(data: Any, source: Path) -> Experiment:
    """Parse `data`, which follows schemas/experiment.json. Its paths are relative to the directory of `source`."""
    findings: list[Finding] = check_document(data, "experiment", source, CODE)
    _raise_findings(findings)
    document = Table(data, source, findings)
    arm_combinations = list_combinations(document, PARTITIONED if "spec" in data else BARE_METAL)
    duration, warm_up, trace = (document.parse_value(key, parse_time) for key in ("duration", "warm_up", "trace"))
    _check_dependencies(document, arm_combinations)
    _raise_findings(findings)
    assert duration is not None
    base_request = Request(
        out=Path(),
        duration_ns=duration,
        warm_up_ns=5 * SECOND if warm_up is None else warm_up,
        trace_ns=trace,
        require_audit=True,
        **document.select_keys("cpu", "raw", "pmu"),
    )
    base = _load_base_spec(document)
    arms = tuple(
        _build_arm(document, base, name, combination, base_request)
        for name, combination in zip(generate_arm_names(arm_combinations), arm_combinations, strict=True)
    )
    if "task" in data and not any(arm.request.task for arm in arms):
        document.refuse_key(
            "task", "no arm runs it", 'add the placement "bare-metal" and `wake = "own"`, or remove `task`'
        )
    _raise_findings(findings)
    seed, repeats = data.get("seed", 1), data.get("repeats", 3)
    return Experiment(
        data["name"], str(source.resolve()), seed, repeats, arms, **document.select_keys("allow_field_ports")
    )


def _raise_findings(findings: list[Finding]) -> None:
    if findings:
        raise Refused(*dict.fromkeys(replace(finding, code=CODE) for finding in findings))


def _check_dependencies(document: Table, arm_combinations: list[Combination]) -> None:
    if "spec" not in document.data:
        for key in (
            *document.select_keys("variant", "vm"),
            *(f"matrix.{key}" for key in document.get_table("matrix").select_keys(*FEATURES)),
        ):
            document.refuse_key(key, "there is no `spec` for it to act on", 'add `spec = "FILE"`')
        if any(combination["placement"].value != BARE_METAL for combination in arm_combinations):
            document.refuse_key("matrix.placement", "a VM needs a spec", 'add `spec = "FILE"`')
    elif "cpu" in document.data:
        document.refuse_key("cpu", "the spec determines the loop's CPU", "remove `cpu`, and set `cpus` for the VM")
    for combination in arm_combinations:
        if (
            combination["placement"].value == BARE_METAL
            and "load" in combination
            and combination["load"].value == HMI_REBOOT
        ):
            remedy = f'add `exclude = [{{ placement = "{BARE_METAL}", load = "{HMI_REBOOT}" }}]`'
            document.refuse_key("matrix.load", "no HMI runs beside a bare-metal loop", remedy)


def _load_base_spec(document: Table) -> tuple[dict[str, Any], Path] | None:
    spec_value = document.data.get("spec")
    if not isinstance(spec_value, str):
        return None if spec_value is None else (spec_value, document.source)
    path = locate_file(document.source.resolve().parent, spec_value)
    data = read_document(path, SPEC_CODE)
    parse_spec(data, path)
    return data, path


def _build_arm(
    document: Table,
    base: tuple[dict[str, Any], Path] | None,
    name: str,
    combination: Combination,
    base_request: Request,
) -> Arm:
    values = {key: level.value for key, level in combination.items()}
    factors = {key: level.label for key, level in combination.items()}
    spec, vm, default_loop = None, None, BARE_METAL_LOOP
    if base:
        disabled_features = get_disabled_features(combination)
        spec, vm = _build_spec(document, *base, combination)
        # No start-up unit: a reboot during the experiment must not start the PLC on an incomplete partition.
        spec = replace(spec, without=disabled_features | {STARTUP})
        factors |= {feature: "off" if feature in disabled_features else "on" for feature in FEATURES}
        loop = spec.vms[vm].loop
        assert loop
        default_loop = replace(default_loop, **{key: getattr(loop, key) for key in _LOOP_KEYS})
    load, bare_metal = values.get("load", "none"), values["placement"] == BARE_METAL
    working_set, reads = values.get("working_set", default_loop.working_set_bytes), values.get("reads")
    request = replace(
        base_request,
        bare_metal=bare_metal,
        vm=None if bare_metal else vm,
        wake=values.get("wake", default_loop.wake),
        period_ns=values.get("period", default_loop.period_ns),
        deadline_ns=default_loop.deadline_ns if base else None,
        working_set_bytes=working_set,
        span_bytes=values.get("span"),
        reads=-(-working_set // _CACHE_LINE_BYTES) if reads == "all" else reads,
        load="command" if isinstance(load, dict) else None if load == "none" else load,
        load_command=load["command"] if isinstance(load, dict) else None,
    )
    if request.wake == "own":
        overrides = {
            key: getattr(request, key) if factor in values else None for factor, key in _USER_TASK_FIELDS.items()
        }
        request = replace(
            request, deadline_ns=None, task=document.data.get("task") if bare_metal else None, **overrides
        )
        if bare_metal and base and not request.task:
            message = f"{document.source}: {name}: the plan moves every task that it finds off the loop's core"
            raise Refused(make_error(CODE, message, "add `task`, the command that starts your loop on $RTPART_CPU"))
    try:
        configure_loop(request, replace(default_loop, wake=request.wake or default_loop.wake))
    except Refused as error:
        raise Refused(
            *(
                make_error(
                    CODE,
                    f"{document.source}: {name}: {_convert_options_to_keys(finding.message)}",
                    _convert_options_to_keys(finding.remedy),
                )
                for finding in error.findings
            )
        ) from None
    return Arm(name, factors, spec, vm, request)


_LOOP_KEYS = ("period_ns", "deadline_ns", "working_set_bytes", "wake")
_USER_TASK_FIELDS = frozendict({"period": "period_ns", "working_set": "working_set_bytes"})


def _build_spec(document: Table, base: dict[str, Any], source: Path, combination: Combination) -> tuple[Spec, str]:
    """Return the spec for `combination`, and the name of the VM to measure.

    The loop's factors are merged into the spec, because halt polling and timers are planned for the loop's period.
    """
    data = _merge_tables(base, combination["variant"].value) if "variant" in combination else base
    realtime = [name for name, vm in parse_spec(data, source).vms.items() if vm.realtime]
    name = document.data.get("vm", realtime[0] if len(realtime) == 1 else "")
    if name not in realtime:
        remedy = f"set `vm`: {suggest_name(name, realtime)}" if realtime else "add a real-time VM to the spec"
        raise Refused(make_error(CODE, f"{document.source}: vm: it is not clear which real-time VM to measure", remedy))
    vm = data["vm"][name]
    loop = {key: value for key, value in vm.get("loop", {}).items() if key != "deadline" or "period" not in combination}
    loop |= {key: combination[key].label for key in ("wake", "period", "working_set") if key in combination}
    vm = vm | {"loop": loop} | document.select_keys("pmu")
    return parse_spec(data | {"vm": data["vm"] | {name: vm}}, source), name


def _merge_tables(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merge_tables(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in overlay.items()
    }


def _convert_options_to_keys(text: str) -> str:
    """Replace each `measure` option in `text` with the corresponding experiment key."""
    return re.sub(r"--([a-z-]+)", lambda option: f"`{option[1].replace('-', '_')}`", text)
