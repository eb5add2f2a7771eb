"""What marking a cycle costs beyond its two clock reads, while a run takes every sample. Needs root."""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from partitioner import api
from partitioner.system.paths import LIBRARY, get_shipped_path

TARGET_NS = 100


def main() -> int:
    cpu = max(os.sched_getaffinity(0))
    with TemporaryDirectory() as directory:
        os.environ["RTPART_LOOPS"] = directory
        program, source = Path(directory, "probe"), Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-iquote", get_shipped_path("guest"), source, get_shipped_path(LIBRARY), "-o", program],
            check=True,
        )
        with subprocess.Popen([program, str(cpu)], stdout=subprocess.PIPE, text=True) as task:
            task.stdout.readline()
            try:
                run = api.measure(Path(directory, "run"), bare_metal=True, cpu=cpu, wake="own", duration="2s", raw=True)
            finally:
                task.terminate()
            bursts = [[float(token) for token in line.split()] for line in task.stdout]
        first, last = run.samples()["release_ns"][[0, -1]]
        bursts = [(marked, reads) for at, marked, reads in bursts if first <= at <= last]
        (loop,) = run.report.loops
    marked, reads = (statistics.median(column) for column in zip(*bursts, strict=True))
    print(f"{api.inspect().processor.brand}: {loop.cycles:,} cycles, {loop.lost_samples:,} samples lost")
    print(f"both marks {marked:.0f} ns, two clock reads {reads:.0f} ns: {marked - reads:.0f} ns beyond them")
    print(f"target: under {TARGET_NS} ns, {'met' if marked - reads < TARGET_NS else 'MISSED'}")
    return marked - reads >= TARGET_NS


if __name__ == "__main__":
    sys.exit(main())
