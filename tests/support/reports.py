"""Run directories as an experiment writes them."""

from partitioner.report.comparison import compare_runs
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from partitioner.runs.format import Trial
from tests.support.agents import make_cycles, write_run


def write_repeat(directory, arm, repeat, wakeup_ns, **conditions):
    """Write a run of 200 cycles that wake `wakeup_ns` late, except the last, which wakes ten times as late."""
    trial = Trial(experiment="press", arm=arm, repeat=repeat, factors={"placement": arm}, seed=1)
    return write_run(
        directory / f"{arm}-{repeat}", make_cycles([wakeup_ns] * 199 + [10 * wakeup_ns]), trial=trial, **conditions
    )


def write_experiment(directory, **conditions):
    for arm, wakeups in {"bare-metal": (100, 110, 121), "partitioned": (200, 220, 242)}.items():
        for repeat, wakeup_ns in enumerate(wakeups, 1):
            write_repeat(directory, arm, repeat, wakeup_ns, **conditions)
    return directory


def compare_written_runs(*paths, repeats=False):
    return compare_runs(summarise_paths(paths, Limits()), repeats)
