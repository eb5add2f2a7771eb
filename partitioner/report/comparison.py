"""Comparing runs. Samples are never pooled: each repeat contributes one value to a confidence interval."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from pathlib import PurePath

from msgspec import Struct

from partitioner.model.finding import Finding, make_note, make_warning
from partitioner.report.baselines import find_named_baseline, get_trial, select_baselines, sort_groups
from partitioner.report.conditions import Facts, replace_unprintable
from partitioner.report.intervals import MAX_INTERVAL_FACTOR, Interval, estimate_mean, estimate_ratio
from partitioner.report.limits import get_worst_stage
from partitioner.report.published import INTEL, Context
from partitioner.report.types import Report, RunReport

MEASURES = frozendict({"wakeup_ns": "wake-up", "execution_ns": "execution"})
STATISTICS = frozendict({"mean": "mean", "p50": "p50", "p99": "p99", "p99_9": "p99.9", "max": "max"})
HEADLINE_STATISTICS = ("p50", "p99", "max")
_ABSENT = "–"


class Estimate(Struct, frozen=True):
    """One statistic of an arm."""

    runs: tuple[float, ...]
    """The value of each repeat's worst loop."""
    mean: Interval
    ratio: Interval | None
    """The ratio to the arm's `baseline`."""


class Arm(Struct, frozen=True, kw_only=True):
    """Runs that are repeats of each other, or a single run. A statistic is omitted unless every run has it."""

    name: str
    runs: tuple[int, ...]
    """Indices into the report's runs."""
    baseline: str | None
    """The name of the first arm to which it has a ratio."""
    representative: bool | None
    cycles: int
    missed: int | None
    wakeup_ns: dict[str, Estimate]
    execution_ns: dict[str, Estimate]


class Ratios(Struct, frozen=True):
    """One arm's statistics, divided by those of another arm with the same measure."""

    arm: str
    baseline: str
    wakeup_ns: dict[str, Interval]
    execution_ns: dict[str, Interval]


class Comparison(Report, frozen=True):
    arms: tuple[Arm, ...]
    ratios: tuple[Ratios, ...]
    differing_conditions: dict[str, tuple[str, ...]]
    """A value for each arm."""
    differing_settings: dict[str, tuple[str, ...]]
    published: Context

    def get_arm_runs(self, arm: Arm) -> list[RunReport]:
        return [self.runs[index] for index in arm.runs]


def compare_runs(report: Report, repeats: bool = False, baseline: str | None = None) -> Comparison:
    """Group the runs of `report` into arms, and compute their intervals and ratios.

    An experiment records its repeats. If `repeats` is true, all runs with the same conditions are repeats.
    `baseline` is the name of an arm, or the path of one of its runs, to which every other arm gets a ratio.
    """
    runs = report.runs
    groups = _group_repeats(runs, repeats)
    names, members = _make_arm_names(runs, groups), [[runs[index] for index in group] for group in groups]
    first_runs = [arm_runs[0] for arm_runs in members]
    if baseline is None:
        baselines = select_baselines(first_runs)
    else:
        baseline_index = find_named_baseline(baseline, names, members)
        baselines = [[] if index == baseline_index else [baseline_index] for index in range(len(groups))]
    ratios = [
        [
            _compute_ratios(names[index], members[index], names[other], members[other])
            for other in others
            if first_runs[other].facts["measures"] == first_runs[index].facts["measures"]
        ]
        for index, others in enumerate(baselines)
    ]
    arms = tuple(
        map(_build_arm, names, groups, members, (next(iter(arm_ratios), None) for arm_ratios in ratios), strict=True)
    )
    all_ratios = tuple(chain.from_iterable(ratios))
    conditions, settings = (
        _find_differing_facts([run.facts for run in first_runs]),
        _find_differing_facts([run.settings for run in first_runs]),
    )
    findings = (
        *report.findings,
        *_check_comparability(first_runs, conditions, repeats),
        *_check_intervals(arms, all_ratios),
    )
    return Comparison(runs, findings, arms, all_ratios, conditions, settings, INTEL)


def get_worst_statistic(run: RunReport, measure: str, statistic: str) -> float | None:
    values = [getattr(getattr(loop, measure), statistic) for loop in run.loops]
    if (measure, statistic) == ("wakeup_ns", "max"):
        values += [get_worst_stage(loop)[1] for loop in run.loops]
    return max(values) if values and None not in values else None


def _get_arm_key(run: RunReport) -> tuple[str, str] | None:
    trial = get_trial(run)
    return (trial.experiment, trial.arm) if trial else None


def _make_repeat_key(run: RunReport) -> object:
    # The facts are rounded for display, so the key also includes the loop's exact parameters.
    exact_parameters = run.conditions and (run.conditions.loop, run.conditions.duration_ns, *run.conditions.periods_ns)
    return _get_arm_key(run), frozenset(run.facts.items()), frozenset(run.settings.items()), exact_parameters


def _group_repeats(runs: Sequence[RunReport], repeats: bool) -> list[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    occurrences: Counter[object] = Counter()
    for index, run in enumerate(runs):
        trial = get_trial(run)
        if not run.complete or not (repeats or trial):
            groups[index].append(index)
        elif trial and not repeats:
            # A repeat number occurs twice if the experiment was run again, possibly after an unrecorded change.
            occurrences[_make_repeat_key(run), trial.repeat] += 1
            groups[_make_repeat_key(run), occurrences[_make_repeat_key(run), trial.repeat]].append(index)
        else:
            groups[_make_repeat_key(run)].append(index)
    return sort_groups(runs, list(groups.values()))


def _make_arm_names(runs: Sequence[RunReport], groups: Sequence[Sequence[int]]) -> list[str]:
    """Return each group's arm name from its experiment, or else the shortest unique suffix of its path."""

    def get_path_suffix(index: int, depth: int) -> str:
        return str(PurePath(*PurePath(runs[index].path).parts[-depth:]))

    def make_name(group: Sequence[int], depth: int) -> str:
        if arm := _get_arm_key(runs[group[0]]):
            return (
                replace_unprintable(arm[1])
                if depth == 1
                else f"{replace_unprintable(arm[1])} ({get_path_suffix(group[0], depth)})"
            )
        if len(group) == 1:
            return get_path_suffix(group[0], depth)
        character_columns = zip(*(get_path_suffix(index, depth) for index in group), strict=False)
        common_prefix = "".join(
            column[0] for column in takewhile(lambda column: len(set(column)) == 1, character_columns)
        )
        return (
            f"{common_prefix}*"
            if len(common_prefix) > 1
            else f"{get_path_suffix(group[0], depth)} and {len(group) - 1} more"
        )

    names = [make_name(group, 1) for group in groups]
    for depth in range(2, 2 + max(len(PurePath(run.path).parts) for run in runs)):
        name_counts = Counter(names)
        names = [
            make_name(group, depth) if name_counts[name] > 1 else name
            for name, group in zip(names, groups, strict=True)
        ]
    name_counts = Counter(names)
    return [f"{name} #{number}" if name_counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _compute_ratios(
    name: str, runs: Sequence[RunReport], baseline_name: str, baseline_runs: Sequence[RunReport]
) -> Ratios:
    def compute_intervals(measure: str) -> Iterator[tuple[str, Interval]]:
        for statistic in STATISTICS:
            values, baseline_values = (
                _collect_values(runs, measure, statistic),
                _collect_values(baseline_runs, measure, statistic),
            )
            if values and baseline_values and (ratio := estimate_ratio(values, baseline_values)):
                yield statistic, ratio

    return Ratios(name, baseline_name, dict(compute_intervals("wakeup_ns")), dict(compute_intervals("execution_ns")))


def _build_arm(name: str, group: Sequence[int], runs: Sequence[RunReport], ratios: Ratios | None) -> Arm:
    def compute_estimates(measure: str) -> Iterator[tuple[str, Estimate]]:
        for statistic in STATISTICS:
            if values := _collect_values(runs, measure, statistic):
                ratio = getattr(ratios, measure).get(statistic) if ratios else None
                yield statistic, Estimate(values, estimate_mean(values), ratio)

    missed = [loop.missed for run in runs for loop in run.loops]
    return Arm(
        name=name,
        runs=tuple(group),
        baseline=ratios.baseline if ratios else None,
        representative=runs[0].representative,
        cycles=sum(loop.cycles for run in runs for loop in run.loops),
        missed=None if None in missed else sum(filter(None, missed)),
        wakeup_ns=dict(compute_estimates("wakeup_ns")),
        execution_ns=dict(compute_estimates("execution_ns")),
    )


def _collect_values(runs: Sequence[RunReport], measure: str, statistic: str) -> tuple[float, ...]:
    """Return `statistic` of `measure` for each of `runs`, or an empty tuple if any run does not have it."""
    values = tuple(value for run in runs if (value := get_worst_statistic(run, measure, statistic)) is not None)
    return values if len(values) == len(runs) else ()


def _find_differing_facts(arm_facts: Sequence[Facts]) -> dict[str, tuple[str, ...]]:
    names = dict.fromkeys(name for facts in arm_facts for name in facts)
    rows = {name: tuple(facts.get(name, _ABSENT) for facts in arm_facts) for name in names}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _check_comparability(
    first_runs: Sequence[RunReport], differing: dict[str, tuple[str, ...]], repeats: bool
) -> Iterator[Finding]:
    runs_by_arm: dict[tuple[str, str], list[RunReport]] = defaultdict(list)
    for run in first_runs:
        if arm := _get_arm_key(run):
            runs_by_arm[arm].append(run)
    for (_, name), runs in runs_by_arm.items():
        if reasons := [
            *_find_differing_facts([run.facts for run in runs]),
            *_find_differing_facts([run.settings for run in runs]),
        ]:
            arm_name, differences = replace_unprintable(name), ", ".join(reasons[:5])
            message = f"the repeats of {arm_name} differ in {differences}, so they are shown separately"
            yield make_warning("unlike-repeats", message, "run the experiment again without that change")
    if "measures" in differing:
        message = f"these runs have different measures: {', '.join(dict.fromkeys(differing['measures']))}"
        yield make_warning("unlike-measures", message, "compare only runs with the same measure")
    repeat_counts = Counter(_make_repeat_key(run) for run in first_runs if run.conditions and run.complete)
    if not repeats and max(repeat_counts.values(), default=0) > 1:
        message = "some runs have the same recorded conditions, and are shown separately"
        yield make_note(
            "maybe-repeats", message, "if nothing changed between them, add --repeats for confidence intervals"
        )


def _check_intervals(arms: Sequence[Arm], ratios: Sequence[Ratios]) -> Iterator[Finding]:
    repeated = {arm.name for arm in arms if len(arm.runs) > 1}
    too_wide = [
        arm.name
        for arm in arms
        for estimate in (*arm.wakeup_ns.values(), *arm.execution_ns.values())
        if arm.name in repeated and all(estimate.runs) and estimate.mean.low is None
    ]
    too_wide += [
        pair.arm
        for pair in ratios
        for ratio in (*pair.wakeup_ns.values(), *pair.execution_ns.values())
        if {pair.arm, pair.baseline} <= repeated and ratio.low is None
    ]
    if too_wide:
        message = (
            f"some confidence intervals of {'; '.join(list(dict.fromkeys(too_wide))[:5])} span more than a factor of "
            f"{MAX_INTERVAL_FACTOR}, and are omitted: those statistics are not reliable"
        )
        yield make_warning("interval-too-wide", message, "measure more repeats, or longer runs")
