"""Evaluation of the kernel parameter table. The spec, the host's boot entry and the running kernel all use this."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from partitioner.model.cmdline import KernelArgument, is_equivalent, parse_number
from partitioner.model.cpus import Cpus, format_cpus, parse_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import format_size
from partitioner.resources.kernel.plan import parameters
from partitioner.resources.kernel.plan.parameters import ANY, RULES, Rule, is_repeatable

_FIRST_OCCURRENCE_WINS = ("isolcpus", "nohz_full")
_IMPACT_ORDER = ("fatal", "degraded", "uncertain")


class Requirements(Struct, frozen=True):
    """What a plan requires of the kernel. `features` contains the names that rules use."""

    features: frozenset[str]
    online_cpus: Cpus
    isolated_cpus: Cpus
    memory_bytes: int


class Violation(Struct, frozen=True):
    argument: KernelArgument
    rule: Rule

    @property
    def is_fatal(self) -> bool:
        return self.rule.impact == "fatal"


def find_violations(arguments: Sequence[KernelArgument], requirements: Requirements) -> list[Violation]:
    """Return the most severe violation for each effective argument of a complete command line, by effect."""
    occurrences: dict[str, list[KernelArgument]] = defaultdict(list)
    for argument in arguments:
        occurrences[argument.name].append(argument)
    violations = [
        violation
        for rule in RULES
        if rule.parameter in occurrences and (rule.feature is None or rule.feature in requirements.features)
        for violation in _match_rule(rule, occurrences[rule.parameter])
    ]
    for same_parameter in occurrences.values():
        violations += _check_values(same_parameter, requirements)
    strongest: dict[tuple[KernelArgument, bool], Violation] = {}
    for violation in sorted(violations, key=lambda violation: _IMPACT_ORDER.index(violation.rule.impact)):
        is_security = violation.rule.effect not in ("defeats-plan", "disables-driver")
        strongest.setdefault((violation.argument, is_security), violation)
    return list(strongest.values())


def is_split_lock_detection_disabled(arguments: Sequence[KernelArgument]) -> bool:
    violations = find_violations(arguments, Requirements(frozenset({"realtime"}), frozenset(), frozenset(), 0))
    return any(violation.rule.effect == "disables-split-lock-detection" for violation in violations)


def make_finding(violation: Violation, source: str, remedy: str) -> Finding:
    """`source` names the command line that contains the argument."""
    effect = violation.rule.effect
    message = f"{source}: {violation.argument.text} {violation.rule.reason}"
    if effect == "disables-mitigation":
        return make_warning("mitigations-off", message, f"unless every guest is trusted, {remedy}")
    if effect == "disables-split-lock-detection":
        return make_warning("split-lock-off", message, remedy)
    code: FindingCode = "cmdline-disables-driver" if effect == "disables-driver" else "cmdline-conflict"
    return (make_error if violation.is_fatal else make_warning)(code, message, remedy)


def _match_rule(rule: Rule, occurrences: Sequence[KernelArgument]) -> list[Violation]:
    if not is_repeatable(rule.parameter):
        last = occurrences[-1]
        return [Violation(last, rule)] if re.fullmatch(rule.value_pattern, last.value or "") else []
    violations: list[Violation] = []
    for argument in occurrences:
        for option in (argument.value or "").split(","):
            if re.fullmatch(rule.value_pattern, option):
                violations.append(Violation(argument, rule))
            elif rule.cancel_pattern and re.fullmatch(rule.cancel_pattern, option):
                violations.clear()
    return violations


def _check_values(occurrences: Sequence[KernelArgument], requirements: Requirements) -> Iterator[Violation]:
    """Check the parameters whose value must be compared with the plan's CPUs, memory, modules or devices."""
    last = occurrences[-1]
    for argument in occurrences:
        name = argument.name
        if (
            name in _FIRST_OCCURRENCE_WINS
            and "nohz_full" in requirements.features
            and not is_equivalent(argument, last)
        ):
            yield Violation(argument, Rule(name, ANY, None, f"precedes {last.text}, which the kernel then ignores"))
        elif argument is last or is_repeatable(name):
            for reason in _get_exceeded_limits(argument, requirements):
                yield Violation(argument, Rule(name, ANY, None, reason))
            for reason in _get_disabled_drivers(argument, requirements):
                yield Violation(argument, Rule(name, ANY, None, reason, "disables-driver"))


def _get_exceeded_limits(argument: KernelArgument, requirements: Requirements) -> Iterator[str]:
    name, limit, cpus = argument.name, parse_number(argument.value), requirements.online_cpus
    if name in parameters.HOUSEKEEPING_CPU_LISTS:
        with suppress(ValueError):
            if overlap := parse_cpus(argument.value or "") & requirements.isolated_cpus:
                yield f"runs the host's tasks on the real-time CPUs {format_cpus(overlap)}"
    elif limit is None:
        return
    elif name in parameters.CPU_COUNT_LIMITS and max(limit, 1) < len(cpus):
        yield f"brings only {max(limit, 1)} of the plan's {len(cpus)} CPUs online"
    elif name in parameters.CPU_NUMBER_LIMITS and 0 < limit <= max(cpus, default=0):
        yield f"removes the plan's CPUs {format_cpus(cpu for cpu in cpus if cpu >= limit)}"
    elif name in parameters.MEMORY_LIMITS and 0 < limit < requirements.memory_bytes:
        yield f"limits memory to less than the {format_size(requirements.memory_bytes)} that the plan requires"


def _get_disabled_drivers(argument: KernelArgument, requirements: Requirements) -> Iterator[str]:
    for item in (argument.value or "").split(","):
        module, device_id = item.replace("-", "_"), ":".join(item.lower().split(":")[:2])
        if argument.name in parameters.MODULE_BLACKLISTS and f"module:{module}" in requirements.features:
            yield f"disables the module {module}, which the plan uses"
        elif argument.name in parameters.DEVICE_STUBS and f"device:{device_id}" in requirements.features:
            yield f"unbinds the port {device_id} from its driver, which the plan uses"
