"""The host's kernel command line: the planned arguments, followed by those of `host.kernel_args`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from partitioner.model.cmdline import KernelArgument, is_equivalent, parse_argument
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.planning.cmdline_requirements import get_requirements, make_cmdline_setting
from partitioner.resources.common.layout import Layout
from partitioner.resources.common.values import (
    find_scalar_settings,
)
from partitioner.resources.kernel.plan.boot import make_kernel_arg_setting
from partitioner.resources.kernel.plan.cmdline_rules import (
    find_violations,
    is_split_lock_detection_disabled,
    make_finding,
)
from partitioner.resources.kernel.plan.parameters import MAX_PLANNED_LENGTH, is_repeatable
from partitioner.resources.kernel.settings import KERNEL_ARG

_SOURCE, _REMEDY = "host.kernel_args", "remove it from `kernel_args`"
_SPLIT_LOCK_KEYS = ("split-locks", "/proc/sys/kernel/split_lock_mitigate")


def complete_cmdline(layout: Layout, settings: Sequence[Setting]) -> tuple[list[Setting], list[Finding]]:
    """Return `settings` with the spec's `kernel_args` added, and the findings about the resulting command line.

    This runs after an experiment has disabled its features, so the user's arguments are the same in every arm.
    """
    planned_arguments = _parse_enforced(settings)
    merged, findings = _merge_user_arguments(settings, layout.spec.host.kernel_args)
    merged.append(make_cmdline_setting(layout, merged))
    arguments, requirements = _parse_enforced(merged), get_requirements(merged, layout.vms)
    for violation in find_violations(arguments, requirements):
        # The key that plans an argument reports a separate finding.
        if not any(is_equivalent(violation.argument, argument) for argument in planned_arguments):
            findings.append(make_finding(violation, _SOURCE, _REMEDY))
    if is_split_lock_detection_disabled(arguments):
        merged = [setting for setting in merged if setting.key not in _SPLIT_LOCK_KEYS]
    length = sum(len(argument.text) + 1 for argument in arguments)
    if length > MAX_PLANNED_LENGTH:
        message = f"the kernel arguments have {length} characters, and the limit is {MAX_PLANNED_LENGTH}"
        findings.append(make_error("cmdline-too-long", message, "name contiguous `cpus`, or shorten `kernel_args`"))
    return sorted(_make_keys_unique(merged), key=lambda setting: setting.phase != "boot"), findings


def list_kernel_args(settings: Sequence[Setting]) -> tuple[str, ...]:
    """Return the enforced kernel arguments of `settings`, in order."""
    return tuple(text for setting, text in find_scalar_settings(settings, KERNEL_ARG) if setting.enforced)


def _parse_enforced(settings: Sequence[Setting]) -> list[KernelArgument]:
    return [parse_argument(text) for text in list_kernel_args(settings)]


def _merge_user_arguments(settings: Sequence[Setting], tokens: Sequence[str]) -> tuple[list[Setting], list[Finding]]:
    """An argument that equals a planned one replaces it, so the user's arguments keep their order."""
    planned = [(parse_argument(text), setting) for setting, text in find_scalar_settings(settings, KERNEL_ARG)]
    effective = {argument.name: argument for argument, setting in planned if setting.enforced}
    replaced_ids: set[int] = set()
    added: list[Setting] = []
    findings: list[Finding] = []
    for argument in map(parse_argument, tokens):
        if not is_repeatable(argument.name):
            earlier = effective.setdefault(argument.name, argument)
            if not is_equivalent(earlier, argument):
                message = f"{_SOURCE}: {argument.text} and {earlier.text} set the same parameter"
                findings.append(make_error("spec-invalid", message, _REMEDY))
                continue
            if any(is_equivalent(argument, other) for other in _parse_enforced(added)):
                continue
        replaced_ids.update(id(setting) for other, setting in planned if is_equivalent(argument, other))
        added.append(make_kernel_arg_setting(argument.text.partition("=")[0], argument.value, "the spec requests it"))
    return [*(setting for setting in settings if id(setting) not in replaced_ids), *added], findings


def _make_keys_unique(settings: Sequence[Setting]) -> Iterator[Setting]:
    """The second occurrence of a parameter gets the key `cmdline:NAME#2`."""
    counts: Counter[str] = Counter()
    for setting in settings:
        counts[setting.key] += 1
        is_repeated = counts[setting.key] > 1 and setting.key.startswith("cmdline:")
        yield replace(setting, key=f"{setting.key}#{counts[setting.key]}") if is_repeated else setting
