"""The order of a report's arms, and which arms get a ratio to which. Each arm is represented by its first run."""

import os
from collections.abc import Sequence

from partitioner.model.finding import Refused, make_error, suggest_name
from partitioner.report.inputs import make_natural_sort_key
from partitioner.report.types import RunReport
from partitioner.runs.format import Trial

# An arm's name has the value of these factors alone, and `factor=value` for every other factor that varies.
_UNLABELLED_FACTORS = ("placement", "variant")


def get_trial(run: RunReport) -> Trial | None:
    return run.conditions.trial if run.conditions else None


def sort_groups(runs: Sequence[RunReport], groups: Sequence[list[int]]) -> list[list[int]]:
    """Sort `groups` of run indices in input order, but an experiment's arms as its file lists them.

    Where runs do not record that order, bare metal comes first, then arms without load, then the rest by name.
    """
    experiment_indices: dict[str, int] = {}

    def get_key(group: list[int]) -> tuple[int, int, bool, bool, str]:
        run = runs[group[0]].conditions
        if not run or not run.trial:
            return group[0], 0, False, False, ""
        experiment_index = experiment_indices.setdefault(run.trial.experiment, group[0])
        arm_index = run.trial.arm_index or 0
        return (
            experiment_index,
            arm_index,
            run.vm is not None,
            run.load is not None,
            make_natural_sort_key(run.trial.arm),
        )

    return sorted(groups, key=get_key)


def find_named_baseline(baseline: str, names: Sequence[str], arms: Sequence[Sequence[RunReport]]) -> int:
    """Return the index of the arm that has the name `baseline`, or a run at that path."""
    if baseline in names:
        return names.index(baseline)
    path = os.path.realpath(baseline)
    for index, runs in enumerate(arms):
        if any(os.path.realpath(run.exact_path) == path for run in runs):
            return index
    remedy = suggest_name(baseline, names, f"use one of: {'; '.join(names)}")
    raise Refused(
        make_error("usage", f"--baseline {baseline!r} is neither an arm's name nor the path of a run", remedy)
    )


def select_baselines(arms: Sequence[RunReport]) -> list[list[int]]:
    """Return, for each arm, the indices of the arms to which it gets a ratio.

    In an experiment, for each factor, that is the first arm that differs in this factor alone. Any other arm, and the
    first arm of each further experiment, is compared with the first arm of the report.
    """
    first_indices: dict[object, int] = {}
    baselines = []
    for index, arm in enumerate(arms):
        trial = get_trial(arm)
        is_first = not trial or first_indices.setdefault(trial.experiment, index) == index
        candidates = []
        if trial:
            levels = _get_levels(trial)
            # The same arm occurs twice if its repeats differ, or the experiment was run again.
            if (same_arm := first_indices.setdefault((trial.experiment, trial.arm), index)) != index:
                candidates.append(same_arm)
            else:
                for factor in levels:
                    others = frozenset(pair for pair in levels.items() if pair[0] != factor)
                    candidates.append(first_indices.setdefault((trial.experiment, factor, others), index))
        baselines.append([other for other in dict.fromkeys([0] if is_first else candidates) if other != index])
    return baselines


def _get_levels(trial: Trial) -> dict[str, str]:
    """Return the factors that the file sets, in the order of the arm's name. The others follow from the placement."""
    name = f", {trial.arm}, "
    labelled = [key for key, value in trial.factors.items() if f", {key}={value}, " in name]
    labelled.sort(key=lambda key: name.index(f", {key}="))
    return {key: trial.factors[key] for key in (*_UNLABELLED_FACTORS, *labelled) if key in trial.factors}
