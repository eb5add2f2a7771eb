"""A day at 125 us, collected and reported at full speed. Prints its table of docs/performance.md.

    sudo .venv/bin/python benchmarks/day.py

Only the guest is fake. Its frames go through a socket to the real collector, and through another to the real
session and run writer. Exits 1 where a target is missed.
"""

import json
import mmap
import multiprocessing
import os
import re
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Event

import click
import msgspec
import numpy as np
from msgspec.structs import replace

from partitioner.agent import messages, wire
from partitioner.agent.messages import Counters, Extent, Hello, LatencyBins, LoopConfig, RunState, Status, Thread
from partitioner.collector.unit import wait_for_agent
from partitioner.enforce.baseline import probe_baseline
from partitioner.machine.facts import Kernel
from partitioner.measure.agents import connect_vm_agent, pin_thread
from partitioner.measure.causes.observer import HostObserver
from partitioner.measure.frequencies import Cpufreq
from partitioner.measure.session import Session
from partitioner.measure.target import Target
from partitioner.measure.writer import Writer
from partitioner.model.units import SECOND, US, format_time, parse_time
from partitioner.runs.arrays import MISSED, SAMPLE
from partitioner.runs.format import Run
from partitioner.system.host import System

LOOP = LoopConfig(125 * US, 100 * US, 0, 0, "sleep")
HELLO = Hello(1, "fake", True, (Thread(1, True, "fifo", 80, True),), loop=LOOP)
# Like the agent, the fake sends its samples and a status for each tenth of a second. They repeat each minute.
BATCH, BATCHES = 800, 600
# The collector drops what a slow client leaves, so the fake agent stays at most this many cycles ahead of the writer.
AHEAD = 100 * BATCH
MB = 10**6

COLLECT = """
import sys
from partitioner.collector.daemon import run_collector
from partitioner.system.host import System
import partitioner.system.vms.hypervisor  # as the installed collector does
run_collector(System(sys.argv[1]), "plc", lambda: sys.argv[1] + "/channel")
"""


def generate_minute() -> np.ndarray:
    random, records = np.random.default_rng(1), np.zeros((BATCHES, BATCH), SAMPLE)
    records["wakeup_ns"] = random.lognormal(8.5, 0.6, records.shape).clip(0, 90 * US)
    records["execution_ns"] = random.lognormal(9.8, 0.15, records.shape).clip(0, 34 * US)
    records["flags"] = MISSED * (records["wakeup_ns"] + records["execution_ns"] > LOOP.deadline_ns)
    return records


def generate_frames(run_id: int, batches: int) -> Iterator[tuple[int, bytes]]:
    pool, counters = generate_minute(), Counters()
    offsets = np.arange(BATCH) * LOOP.period_ns
    bins = (10**8,) * (len(messages.BIN_BOUNDS_NS) + 1)
    names = ("wakeup_ns", "execution_ns")
    extents = [[(int(row[n].min()), int(row[n].max()), int(row[n].sum())) for n in names] for row in pool]
    misses = pool["flags"].sum(axis=1).tolist()
    for batch in range(batches + 1):
        if batch:
            index = batch % BATCHES
            pool[index]["release_ns"] = offsets + counters.cycles * LOOP.period_ns
            yield wire.SAMPLES, struct.pack("<II", 0, SAMPLE.itemsize) + pool[index].tobytes()
            wakeup, execution = (
                Extent(min(low, known.min or low), max(high, known.max), total + known.sum)
                for (low, high, total), known in zip(
                    extents[index], (counters.wakeup_ns, counters.execution_ns), strict=True
                )
            )
            counters = Counters(batch * BATCH, counters.missed + misses[index], 0, 0, wakeup, execution)
        run = RunState(run_id, "running" if batch < batches else "done", (counters,))
        status = Status(counters.cycles * LOOP.period_ns, (counters,), run, spreads=(LatencyBins(bins, bins),))
        yield wire.STATUS, msgspec.json.encode(status)


def run_fake_agent(listener: socket.socket, batches: int, written: np.ndarray) -> None:
    channel, sequence = listener.accept()[0], iter(range(2**32))

    def send_frame(kind: int, payload: bytes) -> None:
        channel.sendall(wire.encode_frame(kind, payload, next(sequence), HELLO.boot_id))

    received = b""
    while not (start := re.search(rb"rtpart\.id=(\d+) ", received)):
        send_frame(wire.HELLO, msgspec.json.encode(HELLO))
        send_frame(wire.STATUS, msgspec.json.encode(Status(0, (Counters(),))))
        received += channel.recv(4096)
    for index, frame in enumerate(generate_frames(int(start[1]), batches)):
        while index // 2 * BATCH - written[0] > AHEAD:
            time.sleep(0.002)
        send_frame(*frame)
    signal.pause()


@contextmanager
def run_collector(system: System, batches: int, written: np.ndarray, core: frozenset[int]) -> Iterator[list[int]]:
    """Yields the ids of the collector's two processes."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(system.resolve_path("/channel")))
        listener.listen()
        guest = multiprocessing.get_context("fork").Process(target=run_fake_agent, args=(listener, batches, written))
        guest.start()
    with pin_thread(core):
        process = subprocess.Popen([sys.executable, "-c", COLLECT, system.resolve_path("/")], start_new_session=True)
    try:
        wait_for_agent(system, "plc", 30)
        child = subprocess.check_output(["pgrep", "-P", str(process.pid)])
        yield [process.pid, int(child)]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        guest.kill()
        guest.join()


def read_usage(pids: list[int]) -> tuple[float, int]:
    """Return the total CPU seconds and the total peak resident memory of `pids`."""
    ticks = sum(int(n) for pid in pids for n in Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])
    peaks = (re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0] for pid in pids)
    return ticks / os.sysconf("SC_CLK_TCK"), 1024 * sum(map(int, peaks))


def collect_run(directory: Path, duration_ns: int) -> tuple[float, int]:
    """Collect a run, and return the CPU seconds and memory of the collector and `measure`, together on one core."""
    system, written = System(directory), np.frombuffer(mmap.mmap(-1, 8), np.int64)
    core = frozenset({max(os.sched_getaffinity(0))})

    class Pacing(Writer):
        def update_counters(self, counters: tuple[Counters, ...]) -> None:
            super().update_counters(counters)
            written[0] = counters[0].cycles

    run = Run(
        tool="benchmark",
        started="2026-01-01T00:00:00+00:00",
        placement="vm",
        vm="plc",
        host_cpus=(1,),
        representative=False,
        host_kernel=None,
        host_clocksource=None,
        agent=HELLO,
        loop=LOOP,
        duration_ns=duration_ns,
    )
    batches = duration_ns // LOOP.period_ns // BATCH
    # Two CPUs with cpufreq, so that the run includes frequency samples.
    machine = replace(probe_baseline(System()), cpus=frozenset({0, 1}), kernel=Kernel("6.12"))
    for cpu in machine.cpus:
        system.save_file(f"/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq", b"2400000")
    cpufreq = Cpufreq(system, machine, frozenset({1}))
    with ExitStack() as stack:
        pids = stack.enter_context(run_collector(system, batches, written, core))
        stack.enter_context(pin_thread(core))
        agent = stack.enter_context(closing(connect_vm_agent(system, "plc")))
        pids.append(os.getpid())
        session = Session(agent, [], Event())
        session.receive_hello()
        before = read_usage(pids)[0]
        session.start_run(LOOP, duration_ns, 0)
        observer = HostObserver(System(), Target(loop_cpus=core, housekeeping_cpus=core), run, None, stack)
        writer = Pacing(directory / "day", run, False, observer, cpufreq)
        writer.attach_document("machine.json", machine)
        session.record_run(writer, duration_ns, lambda line: click.echo(line.partition(": ")[2], err=True))
        observer.stop()
        writer.finish_run(replace(run, state="complete"))
        after, memory = read_usage(pids)
    return after - before, memory


def run_report(directory: Path) -> tuple[dict, float, float]:
    """Run `report` with an empty matplotlib font cache, and return its loop, elapsed seconds and CPU seconds."""
    command = [sys.executable, "-m", "partitioner", "report", "day", "--html", "day.html", "--json"]
    environment = os.environ | {"MPLCONFIGDIR": str(directory / "matplotlib")}
    start_time, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True).stdout
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return json.loads(output)["runs"][0]["loops"][0], time.monotonic() - start_time, cpu


def check_targets(directory: Path, duration_ns: int) -> Iterator[tuple[str, str, bool]]:
    cpu_s, memory = collect_run(directory, duration_ns)
    loop, elapsed_s, report_s = run_report(directory)
    cycles, stored = duration_ns // LOOP.period_ns, sum(path.stat().st_size for path in (directory / "day").iterdir())
    yield (
        "Every sample arrives",
        f"{loop['cycles'] - loop['lost_samples']:,}",
        (loop["cycles"], loop["lost_samples"]) == (cycles, 0),
    )
    yield "1 million samples a second on one core", f"{cycles / cpu_s / 1e6:.1f} million", cycles / cpu_s >= 1e6
    yield "Collected in under 200 MB of memory", f"{memory / MB:.0f} MB", memory < 200 * MB
    yield "Stored in under 50 MB", f"{stored / MB:.1f} MB", stored < 50 * MB
    yield "Reported in under 3 s, HTML included", f"{elapsed_s:.1f} s ({report_s:.1f} s of CPU)", elapsed_s < 3
    wakeups, reported = generate_minute()["wakeup_ns"], loop["wakeup_ns"]
    exact = np.percentile(wakeups, [50, 99, 99.9, 99.99], method="inverted_cdf")
    worst = np.abs([reported[name] for name in ("p50", "p99", "p99_9", "p99_99")] / exact - 1).max()
    met = worst <= 0.01 and (reported["min"], reported["max"]) == (wakeups.min(), wakeups.max())
    yield "Percentiles within 1 % of numpy's, extremes exact", f"{worst * 100:.2f} %", met


@click.command(help=__doc__)
@click.option("--duration", type=parse_time, default="24h", show_default=True, help="Rounded up to whole minutes.")
def main(duration: int) -> None:
    duration += -duration % (60 * SECOND)
    with tempfile.TemporaryDirectory() as temporary:
        verdicts = list(check_targets(Path(temporary), duration))
    click.echo(f"| Target for {format_time(duration)} at 125 us | Measured | Met |\n|---|---|---|")
    for target, measured, met in verdicts:
        click.echo(f"| {target} | {measured} | {'yes' if met else 'NO'} |")
    sys.exit(not all(met for *_, met in verdicts))


if __name__ == "__main__":
    main()
