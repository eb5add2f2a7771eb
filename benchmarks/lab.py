"""The demo scenario's speed and reliability. Prints its table of docs/performance.md.

    .venv/bin/python benchmarks/lab.py

Exits 1 where a target is missed. The results of a run that fails stay in lab-results/.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import click

from partitioner.lab.vm.session import PLAIN_VARIABLE

FIRST_SAMPLE_S = 30


class Run(NamedTuple):
    ok: bool
    first_sample_s: float | None
    seconds: float


def run_demo(plain: bool = False) -> Run:
    started = time.monotonic()
    command = [sys.executable, "-m", "partitioner", "lab", "run", "demo", "--require", "emulation", "--json"]
    done = subprocess.run(command, env=os.environ | {PLAIN_VARIABLE: "1" * plain}, capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        click.echo(done.stderr + done.stdout, err=True)
        return Run(False, None, seconds)
    result = json.loads(done.stdout)
    shutil.rmtree(result["folder"])
    (first,) = (step["first_sample_s"] for step in result["scenarios"][0]["steps"] if step["do"] == "measure")
    click.echo(f"{'plain' if plain else 'resumed'}: first sample at {first:.1f} s, done at {seconds:.1f} s", err=True)
    return Run(True, first, seconds)


def list_first_sample_times(runs: list[Run]) -> list[float]:
    return [run.first_sample_s for run in runs if run.first_sample_s is not None] or [float("nan")]


def format_range(values: list[float]) -> str:
    return f"{median(values):.1f} s ({min(values):.1f} to {max(values):.1f})"


@click.command(help=__doc__)
@click.option("--runs", default=20, type=click.IntRange(1), show_default=True, help="Resumed runs in a row.")
@click.option("--plain", default=3, type=click.IntRange(1), show_default=True, help="Plain boots, spread among them.")
@click.option("--together", default=3, type=click.IntRange(1), show_default=True, help="Runs at once, at the end.")
def main(runs: int, plain: int, together: int) -> None:
    if not run_demo().ok:
        raise click.ClickException("the run that fills the cache failed")
    resumed, booted = [], []
    for number in range(runs):
        if len(booted) * runs <= number * plain:
            booted.append(run_demo(plain=True))
        resumed.append(run_demo())
    with ThreadPoolExecutor(together) as pool:
        parallel = list(pool.map(run_demo, [False] * together))

    arms = {"Resumed": resumed, "Plain boot": booted, f"{together} at once": parallel}
    click.echo("| Demo | Passed | First sample | Whole run |\n|---|---|---|---|")
    for name, arm in arms.items():
        passed = f"{sum(run.ok for run in arm)} of {len(arm)}"
        first_samples, durations = list_first_sample_times(arm), [run.seconds for run in arm]
        click.echo(f"| {name} | {passed} | {format_range(first_samples)} | {format_range(durations)} |")
    first = median(list_first_sample_times(resumed))
    share = first / median(list_first_sample_times(booted))
    targets = [
        ("No run fails", "", all(run.ok for arm in arms.values() for run in arm)),
        (f"First sample within {FIRST_SAMPLE_S} s", f"{first:.1f} s", first <= FIRST_SAMPLE_S),
        ("In under half of a plain boot's time", f"{share:.1%}", share < 0.5),
    ]
    click.echo("\n| Target | Measured | Met |\n|---|---|---|")
    for target, measured, met in targets:
        click.echo(f"| {target} | {measured} | {'yes' if met else 'no'} |")
    sys.exit(not all(met for _, _, met in targets))


if __name__ == "__main__":
    main()
