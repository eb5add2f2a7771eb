"""Wake-up latency beside cyclictest. Prints its tables of docs/performance.md.

    sudo .venv/bin/python benchmarks/wakeup.py

Exits 1 where a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import click
import numpy as np

from partitioner.model.units import SECOND, format_time
from partitioner.runs.format import read_run

PERIOD_US = 250
ARMS = ("cyclictest", "sleep", "spin")


def run_cyclictest(cpu: int, seconds: int, directory: Path) -> np.ndarray:
    """Return every cyclictest sample in nanoseconds. Like rtpart, it keeps idle states and reports from another CPU."""
    others = os.sched_getaffinity(0) - {cpu}
    options = f"--default-system -m -N -v -p 80 -t 1 -a {cpu} -i {PERIOD_US} -D {seconds} --mainaffinity={min(others)}"
    with (directory / "cyclictest").open("w+") as file:
        subprocess.run(["cyclictest", *options.split()], stdout=file, check=True)
        file.seek(0)
        rows = ([field.strip() for field in line.split(":")] for line in file)
        return np.array([int(row[2]) for row in rows if len(row) == 3 and row[0] == "0"])


def run_rtpart(wake: str, cpu: int, seconds: int, output_directory: Path) -> np.ndarray:
    options = f"--bare-metal --cpu {cpu} --wake {wake} --period {PERIOD_US}us --duration {seconds}s --max-missed any"
    command = [
        sys.executable,
        "-m",
        "partitioner",
        "measure",
        *options.split(),
        "--raw",
        "--out",
        str(output_directory),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr + done.stdout)
    return np.load(output_directory / "samples-0.npy")["wakeup_ns"]


def check_targets(p50: dict[str, float], p99: dict[str, float]) -> Iterator[tuple[str, str, bool]]:
    difference = p50["sleep"] / p50["cyclictest"] - 1
    yield "`sleep`: median within 10 % of cyclictest's", f"{difference * 100:+.1f} %", abs(difference) <= 0.1
    for name, latencies, factor in (("median", p50, 20), ("p99", p99, 2)):
        ratio = latencies["cyclictest"] / latencies["spin"]
        yield f"`spin`: {name} at least {factor} times lower", f"{ratio:.1f} times", ratio >= factor


@click.command(help=__doc__)
@click.option("--cpu", type=int, default=max(os.sched_getaffinity(0)), show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=6, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=5, show_default=True)
def main(cpu: int, rounds: int, seconds: int) -> None:
    rows: dict[str, list[np.ndarray]] = {arm: [] for arm in ARMS}
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for round_index in range(rounds):
            click.echo(f"round {round_index + 1} of {rounds}", err=True)
            for arm in np.roll(ARMS, round_index):
                if arm == "cyclictest":
                    samples = run_cyclictest(cpu, seconds, directory)
                else:
                    samples = run_rtpart(arm, cpu, seconds, directory / f"{arm}-{round_index}")
                rows[arm].append(np.percentile(samples, [50, 99, 100], method="inverted_cdf"))
        run = read_run(directory / "sleep-0")[0]
        brand = json.loads((directory / "sleep-0/machine.json").read_bytes())["processor"]["brand"]

    warning = "" if run.representative else " A virtual machine: not representative."
    click.echo(f"{brand}, Linux {run.host_kernel}, {rounds} rounds of {format_time(seconds * SECOND)}.{warning}\n")
    click.echo("| Loop | p50 | p99 | max |\n|---|---|---|---|")
    for arm in ARMS:
        columns = np.transpose(rows[arm])
        cells = (f"{format_time(median(c))} ({format_time(min(c))} to {format_time(max(c))})" for c in columns)
        click.echo(f"| {arm if arm == 'cyclictest' else f'`--wake {arm}`'} | {' | '.join(cells)} |")
    p50, p99 = ({arm: median(row[column] for row in rows[arm]) for arm in ARMS} for column in (0, 1))
    verdicts = list(check_targets(p50, p99))
    click.echo("\n| Target | Measured | Met |\n|---|---|---|")
    for target, measured, met in verdicts:
        click.echo(f"| {target} | {measured} | {'yes' if met else 'NO'} |")
    sys.exit(not all(met for *_, met in verdicts))


if __name__ == "__main__":
    main()
