"""`apply` and `audit` against TuneD's realtime-virtual-host and its `verify`, in turns in one boot of the lab.

    .venv/bin/python benchmarks/tuned.py

TuneD is installed in a lab image, and nowhere else. Exits 1 where the target is missed.
"""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click
from msgspec.structs import replace

from partitioner import api
from partitioner.lab.image import root as image_root
from partitioner.lab.vm import session
from partitioner.model.cpus import format_cpus
from partitioner.system.paths import get_shipped_path
from tests.support.machines import PROCESSOR, make_machine

SPEC = get_shipped_path("examples/demo.toml")
# Each tool's steps in order, and the command that restores the host. rtpart refuses to apply while TuneD runs.
RTPART_STEPS = ("rtpart apply spec.toml", "rtpart audit"), "rtpart undo"
TUNED_STEPS = (
    # `verify` does all its work, and then fails for the kernel arguments that only TuneD asks for.
    ("systemctl start tuned", "tuned-adm profile realtime-virtual-host", "tuned-adm verify | grep ^Verification"),
    "tuned-adm off; systemctl stop tuned",
)


@contextmanager
def boot_lab(results):
    # Its plan cannot come from the host itself, which boots with TuneD running.
    vendors = ("GenuineIntel", "AuthenticAMD")
    plans = [api.plan(SPEC, make_machine(4, processor=replace(PROCESSOR, vendor=vendor))) for vendor in vendors]
    arguments = list(dict.fromkeys(argument for plan in plans for argument in plan.kernel_args))
    software = image_root.Software(packages=("tuned",))
    with session.boot_host(
        SPEC, results, software=software, planned=False, kernel_args=arguments, progress=print_progress
    ) as host:
        variables = f"isolated_cores={format_cpus(plans[0].isolated)}\nisolate_managed_irq=Y\n"
        host.put("/etc/tuned/realtime-virtual-host-variables.conf", variables.encode())
        host.check_command(TUNED_STEPS[1])
        yield host


def time_steps(host, steps, restore_command):
    seconds = []
    for step in steps:
        start_time = time.monotonic()
        host.check_command(step)
        seconds.append(time.monotonic() - start_time)
        print_progress(f"{seconds[-1]:6.2f} s  {step}")
    host.check_command(restore_command)
    return dict(zip(steps, seconds, strict=True))


def compare_tools(host, rounds):
    """The first round of each side fills the caches of the host and of the emulator, and is shown apart."""
    taken = []
    for number in range(1 + rounds):
        sides = (RTPART_STEPS, TUNED_STEPS) if number % 2 else (TUNED_STEPS, RTPART_STEPS)
        taken.append(time_steps(host, *sides[0]) | time_steps(host, *sides[1]))
    first, *later = taken
    click.echo(f"| Step | First round | Median of the next {rounds} | Their range |\n|---|---|---|---|")
    for step in (*RTPART_STEPS[0], *TUNED_STEPS[0]):
        samples = [seconds[step] for seconds in later]
        range_text = f"{min(samples):.1f} to {max(samples):.1f} s"
        click.echo(f"| `{step.partition(' |')[0]}` | {first[step]:.1f} s | {median(samples):.1f} s | {range_text} |")
    rtpart_s, tuned_s, started = (
        median(sum(seconds[step] for step in steps) for seconds in later)
        for steps in (RTPART_STEPS[0], TUNED_STEPS[0][1:], TUNED_STEPS[0])
    )
    click.echo(
        f"\n{rtpart_s / tuned_s:.2f} of TuneD's time (target 0.5), or {rtpart_s / started:.2f} with its daemon's start"
    )
    return rtpart_s <= tuned_s / 2


def print_progress(line):
    click.echo(line, err=True)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="After the first.")
def main(rounds):
    with TemporaryDirectory() as results, boot_lab(Path(results)) as host:
        sys.exit(not compare_tools(host, rounds))


if __name__ == "__main__":
    main()
