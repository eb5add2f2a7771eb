"""Times each command and Python entry point on generated inputs, and checks the targets of docs/performance.md.

    sudo .venv/bin/python benchmarks/commands.py [CASE]...

A CASE such as `report` also selects `report-html`. Commands that change a host run on a model of the kernel under a
temporary root, and touch nothing else. Exits 1 where a target is missed or could not be checked.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click
from inputs import SIZES, Inputs
from rival import build_virt_install_commands

from partitioner.system.paths import get_shipped_path

HERE = Path(__file__).resolve().parent
PROGRAMS = {
    "rtpart": [sys.executable, "-m", "partitioner"],
    "modelled": [sys.executable, HERE / "modelled.py", "{0.root}"],
    "api": [sys.executable, HERE / "call.py"],
}
_MEASURE = "--bare-metal --duration 1s --period {0.period} --max-missed any --out out"
# The command, and for a modelled host the stage that it starts from.
CASES = {
    "version": ("rtpart --version", None),
    "inspect": ("rtpart inspect --machine {0.root}", "booted"),
    "init": ("rtpart init --machine {0.machine}", None),
    "plan": ("rtpart plan {0.spec} --machine {0.root} --out out", "booted"),
    "guest-kit": ("rtpart guest-kit {0.measured} --machine {0.machine} --vm vm0 --out out", None),
    "diff": ("rtpart diff {0.machine} {0.machine}", None),
    "experiment-check": ("rtpart experiment {0.experiment} --check --machine {0.machine}", None),
    "model-alone": ("modelled --version", "booted"),
    "apply-check": ("modelled apply {0.spec} --check", "booted"),
    "apply": ("modelled apply {0.spec}", "booted"),
    "undo": ("modelled undo", "applied"),
    "apply-again": ("modelled apply {0.spec}", "applied"),
    "up": ("modelled up", "applied"),
    "audit": ("modelled audit", "running"),
    "audit-html": ("modelled audit --html out", "running"),
    "api-audit": ("api audit {0.root}", "running"),
    "status": ("modelled status", "running"),
    "reconcile": ("modelled reconcile", "running"),
    "down": ("modelled down", "running"),
    "measure": (f"rtpart measure {_MEASURE}", None),
    "report": ("rtpart report {0.run}", None),
    "report-html": ("rtpart report {0.run} --html out", None),
    "report-export": ("rtpart report {0.run} --export out", None),
    "report-runs": ("rtpart report {0.runs} --html out", None),
    "report-cyclictest": ("rtpart report {0.cyclictest} --unit us", None),
    "anonymise": ("rtpart anonymise {0.run} --out out", None),
    "api-inspect": ("api inspect {0.root}", "booted"),
    "api-plan": ("api plan {0.spec} {0.machine}", None),
    "api-measure": ("api measure out {0.period}", None),
    "api-read_run": ("api read_run {0.run}", None),
}
OTHERS = ("virt-install", "monitor")
STAGES = ("booted", "applied", "running")
# The cases that move a host up from each stage, and down to it.
UP, DOWN = ("apply", "up"), ("undo", "down")
GROWTH = 12


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} s, {self.peak_bytes / 1e6:.0f} MB"


class Harness:
    def __init__(self, directory, seed, rounds):
        self.directory, self.rounds = directory, rounds
        self.inputs = {name: Inputs(size, directory / name, seed) for name, size in SIZES.items()}
        self.stage = dict.fromkeys(SIZES, 0)
        # As after an installation, the bytecode is there once a command has run.
        self.environment = os.environ | {
            "PYTHONPYCACHEPREFIX": str(directory / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def time_command(self, argv):
        """Run `argv` in an empty directory, and return its cost and its output."""
        with TemporaryDirectory(dir=self.directory) as work:
            stopwatch = [sys.executable, "-S", HERE / "stopwatch.py", "cost", *argv]
            done = subprocess.run(stopwatch, cwd=work, env=self.environment, capture_output=True, text=True)
            # A modelled host has no runs, so `audit --html` writes its report and exits 1.
            if done.returncode and "acceptance: incomplete; wrote" not in done.stdout:
                raise click.ClickException(f"{' '.join(map(str, argv))} failed:\n{(done.stdout + done.stderr)[-2000:]}")
            return Cost(*map(float, Path(work, "cost").read_text().split())), done.stdout

    def run_case(self, name, size):
        (program, *arguments), stage = CASES[name][0].split(), CASES[name][1]
        while stage and (now := self.stage[size]) != STAGES.index(stage):
            self.run_case(UP[now] if now < STAGES.index(stage) else DOWN[now - 1], size)
        cost, output = self.time_command(
            [str(argument).format(self.inputs[size]) for argument in (*PROGRAMS[program], *arguments)]
        )
        self.stage[size] += (name in UP) - (name in DOWN)
        return Cost(*map(float, output.split()), cost.peak_bytes) if program == "api" else cost

    def measure_case(self, name, sizes):
        self.run_case(name, "small")
        return {size: compute_median_cost(self.run_case(name, size) for _ in range(self.rounds)) for size in sizes}

    def compare_with_virt_install(self):
        target = "`plan` with two VMs' XML in at most half the time of `virt-install --print-xml`"
        if not shutil.which("virt-install"):
            return target, "not checked: apt-get install --no-install-recommends virtinst", False
        spec, root = get_shipped_path("examples/demo.toml"), self.inputs["small"].root
        sides = (
            [[*PROGRAMS["rtpart"], "plan", spec, "--machine", root, "--out", "out"]],
            build_virt_install_commands(spec, root),
        )
        round_times = [
            [sum(self.time_command(argv)[0].seconds for argv in side) for side in sides]
            for _ in range(1 + 3 * self.rounds)
        ]
        rtpart_s, virt_install_s = map(median, zip(*round_times[1:], strict=True))
        return (
            target,
            f"{rtpart_s:.2f} s against {virt_install_s:.2f} s: {rtpart_s / virt_install_s:.2f}",
            rtpart_s <= virt_install_s / 2,
        )


def compute_median_cost(costs):
    return Cost(*map(median, zip(*costs, strict=True)))


def compute_growth(costs):
    large, medium = costs["large"], costs["medium"]
    return large.cpu_seconds / medium.cpu_seconds, large.peak_bytes / medium.peak_bytes


def check_targets(results):
    if large := results.get("plan", {}).get("large"):
        yield "`plan` in under 1 s for 512 CPUs", f"{large.seconds:.2f} s", large.seconds < 1
    grown = {name: compute_growth(costs) for name, costs in results.items() if {"medium", "large"} <= costs.keys()}
    for index, metric in enumerate(("CPU time", "memory") if grown else ()):
        factors = {name: both[index] for name, both in grown.items()}
        worst = [name for name in factors if factors[name] > GROWTH or factors[name] == max(factors.values())]
        measured = ", ".join(f"{factors[name]:.1f} times (`{name}`)" for name in worst)
        yield f"Ten times the input in at most {GROWTH} times the {metric}", measured, max(factors.values()) <= GROWTH


def select_cases(patterns):
    def find_cases(pattern):
        return [name for name in (*CASES, *OTHERS) if f"-{pattern}-" in f"-{name}-"]

    if unknown := [pattern for pattern in patterns if not find_cases(pattern)]:
        raise click.UsageError(f"no case {', '.join(unknown)}; there are {', '.join((*CASES, *OTHERS))}")
    return [
        name for name in (*CASES, *OTHERS) if not patterns or any(name in find_cases(pattern) for pattern in patterns)
    ]


@click.command(help=__doc__)
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@click.option("--size", "sizes", type=click.Choice(list(SIZES)), multiple=True, default=list(SIZES), help="Input size.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
@click.option("--seed", default=1, show_default=True, help="Seed of the generated specs and runs.")
def main(patterns, sizes, rounds, seed):
    names, results = select_cases(patterns), {}
    with TemporaryDirectory() as directory:
        harness = Harness(Path(directory), seed, rounds)
        if CASES.keys() & names:
            click.echo(f"| Case: elapsed, CPU, peak memory | {' | '.join(sizes)} |\n|{'---|' * (1 + len(sizes))}")
        for name in filter(CASES.get, names):
            results[name] = harness.measure_case(name, sizes)
            where = " (model)" if CASES[name][0].startswith(("modelled", "api audit")) else ""
            click.echo(f"| `{name}`{where} | {' | '.join(map(str, results[name].values()))} |")
        verdicts = [
            *([harness.compare_with_virt_install()] if "virt-install" in names else []),
            *check_targets(results),
        ]
    if verdicts:
        click.echo("\n| Target | Measured | Met |\n|---|---|---|")
    for target, measured, met in verdicts:
        click.echo(f"| {target} | {measured} | {'yes' if met else 'NO'} |")
    click.echo()
    monitor_failed = "monitor" in names and subprocess.run([sys.executable, HERE / "monitor.py"]).returncode
    sys.exit(bool(monitor_failed) or not all(met for *_, met in verdicts))


if __name__ == "__main__":
    main()
