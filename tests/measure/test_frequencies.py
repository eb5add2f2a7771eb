from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from partitioner.agent.messages import Samples
from partitioner.machine.facts import Kernel
from partitioner.machine.load import load_machine
from partitioner.measure.frequencies import LOOP_CPUS, OTHER_CPUS, Cpufreq
from partitioner.measure.pmu import COUNTED
from partitioner.measure.writer import Writer
from partitioner.report.render.charts import build_charts
from partitioner.report.render.csv import CSV_TABLES
from partitioner.report.render.tables import build_loop_table
from partitioner.runs.arrays import SAMPLE
from partitioner.system.host import System
from tests.support.agents import HELLO, make_counters, make_cycles, make_manifest, write_run
from tests.support.reports import compare_written_runs

CPUS = "/sys/devices/system/cpu"


def write_frequencies(system, **kilohertz):
    for cpu, khz in kilohertz.items():
        system.save_file(f"{CPUS}/{cpu}/cpufreq/scaling_cur_freq", b"%d\n" % khz)


def make_cpufreq(system, release="6.12.0"):
    return Cpufreq(system, replace(load_machine(Path("atom-x7425e")), kernel=Kernel(release)), frozenset({3}))


@pytest.mark.parametrize(
    ("release", "tickless", "expected"),
    [
        ("6.12.0", "(null)", [(OTHER_CPUS, 800), (LOOP_CPUS, 1500)]),
        ("6.12.0", "2-3", [(OTHER_CPUS, 800)]),
        ("5.15.0", "", []),
    ],
)
def test_cpufreq_reads_only_ticking_cpus_on_recent_kernels(tmp_path, release, tickless, expected):
    system = System(tmp_path)
    write_frequencies(system, cpu0=800, cpu3=1500)
    system.save_file(f"{CPUS}/nohz_full", tickless.encode())
    assert sorted(make_cpufreq(system, release).read_frequencies()) == expected


def test_report_contains_both_frequency_sources_per_second(tmp_path):
    system = System(tmp_path / "root")
    write_frequencies(system, cpu0=800_000, cpu1=900_000)
    run = make_manifest(agent=replace(HELLO, threads=(replace(HELLO.threads[0], pmu=True),)), state="complete")
    writer, plain = Writer(tmp_path / "run", run, False, cpufreq=make_cpufreq(system)), make_cycles([1] * 2000)
    plain["flags"] = COUNTED
    for batch, clocks in enumerate((10_000, 15_000, 12_000, 12_000)):
        counts = np.tile(np.array([clocks, 2 * clocks, 7], "<u8"), (500, 1))
        counts[0, 0] = 1
        rows = plain[batch * 500 :][:500].view(np.uint8).reshape(500, SAMPLE.itemsize)
        records = np.hstack([rows, counts.view(np.uint8)])
        writer.add_samples(Samples(0, records.shape[1], records.tobytes()))
        writer.update_counters((make_counters(plain[: batch * 500 + 500]),))
        write_frequencies(system, cpu1=3_400_000)
    writer.finish_run(run)

    report = compare_written_runs(tmp_path / "run")
    assert [row[3:] for row in CSV_TABLES["frequency"](report)][1:] == [
        (0, "other CPUs", 800_000, 900_000),
        (0, "loop 0", 2_000_000, 3_000_000),
        (1, "other CPUs", 800_000, 3_400_000),
        (1, "loop 0", 2_400_000, 2_400_000),
    ]
    (chart,) = (chart for chart in build_charts(report) if chart.name == "frequency")
    highest = {panel.y.label: panel.lines[0].y.tolist() for panel in chart.panels}
    assert highest == {"loops, counted": [3_000_000, 2_400_000], "other CPUs": [900_000, 3_400_000]}
    assert "frequency.npy" in report.runs[0].conditions.files
    misses, ipc = build_loop_table(report.runs[0].loops[0], True).rows[3:]
    assert (misses[0], misses[-1], ipc[:3]) == ("cache misses", "7", ("IPC", "-", "2.00"))


def test_run_has_no_frequency_file_without_source(tmp_path):
    assert not (write_run(tmp_path, make_cycles([1])) / "frequency.npy").exists()
