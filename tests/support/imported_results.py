"""Other tools' output formats, generated from known samples. `threads` has one list of samples for each thread."""

import json
from collections import Counter
from statistics import fmean

from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits

THREADS = [[2] * 900 + [3] * 90 + [17] * 9 + [45], [1] * 500 + [4] * 497 + [250, 300, 2663]]


def report_text(directory, text, unit=None, name="saved"):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return summarise_paths([directory / name], Limits(), unit).runs[0]


def make_histogram_text(threads=THREADS, size=100, old=True, all_column=False):
    columns = [*threads, sum(threads, [])] if all_column and len(threads) > 1 else threads  # noqa: RUF017
    counts = list(map(Counter, columns))
    rows = range(size) if old else sorted({value for counter in counts for value in counter if value < size})
    overflows = [sum(value >= size for value in samples) for samples in columns]

    def format_line(name, values, width=5):
        return f"# {name}:" + "".join(f" {int(value):0{width}d}" for value in values)

    lines = [
        "# Histogram",
        *(f"{row:06d} " + "\t".join(f"{counter[row]:06d}" for counter in counts) for row in rows),
        *(
            [
                format_line(
                    "Total",
                    (len(samples) - overflow_count for samples, overflow_count in zip(columns, overflows, strict=True)),
                    9,
                )
            ]
            if old
            else []
        ),
        format_line("Min Latencies", map(min, threads)),
        format_line("Avg Latencies", map(fmean, threads)),
        format_line("Max Latencies", map(max, columns)),
        format_line("Histogram Overflows", overflows),
        "# Histogram Overflow at cycle number:",
        *(f"# Thread {index}:" + " 00007" * overflows[index] for index in range(len(threads))),
    ]
    return "\n".join(lines) + "\n\n"


def make_summary_text(threads=THREADS, nanoseconds=False, tid=1700):
    width = 8 if nanoseconds else 5
    return "".join(
        f"T:{index:2d} ({tid + index:5d}) P:80 I:200 C:{len(samples):7d} "
        f"Min:{min(samples):7d} Act:{samples[-1]:{width}d} "
        f"Avg:{int(fmean(samples)):{width}d} Max:{max(samples):8d}\n"
        for index, samples in enumerate(threads)
    )


def make_verbose_text(threads=THREADS):
    rows = ((index, cycle, value) for index, samples in enumerate(threads) for cycle, value in enumerate(samples))
    return "Thread 0 Interval: 200\n" + "".join("{:8d}:{:8d}:{:8d}\n".format(*row) for row in rows)


def make_cyclictest_json(threads=THREADS, size=100, nanoseconds=False):
    def make_thread(samples):
        buckets = {str(value): count for value, count in sorted(Counter(samples).items()) if value < size}
        statistics = {"min": min(samples), "max": max(samples), "avg": round(fmean(samples), 2)}
        return {"histogram": buckets, "cycles": len(samples), **statistics, "cpu": -1, "node": -1}

    document = {
        "file_version": 1,
        "cmdline:": "cyclictest -i200 -q",
        "rt_test_version:": "2.40",
        "sysinfo": {"release": "6.12.0-rt", "realtime": 1},
        "num_threads": len(threads),
        "resolution_in_ns": int(nanoseconds),
        "thread": {str(index): make_thread(samples) for index, samples in enumerate(threads)},
    }
    return json.dumps(document, indent=2) + "\n"


def make_oslat_text(threads=THREADS, size=32):
    counts = [Counter(min(value, size) for value in samples) for samples in threads]

    def format_line(name, values, end=""):
        return f"{name:>12}:\t" + "".join(f" {value}" for value in values) + end + "\n"

    rows = (
        format_line(f"{row:03d} (us)", (counter[row] for counter in counts), " (including overflows)" * (row == size))
        for row in range(1, size + 1)
    )
    return (
        "oslat V 2.40\nTest completed.\n\n"
        + format_line("Core", range(5, 5 + len(threads)))
        + format_line("Counter Freq", [2400] * len(threads), " (MHz)")
        + "".join(rows)
        + format_line("Minimum", map(min, threads), " (us)")
        + format_line("Average", (f"{fmean(samples):.3f}" for samples in threads), " (us)")
        + format_line("Maximum", map(max, threads), " (us)")
    )


def make_timerlat_text(threads=THREADS, size=256, width=1, unit="microseconds (us)", names=None):
    names = names or [f"Thr-{cpu:03d}" for cpu in range(len(threads))]
    counts = [Counter(min(value // width, size) for value in samples) for samples in threads]

    def format_line(name, values):
        return f"{name:<6}" + "".join(f"{value:>9} " for value in values) + "\n"

    def format_statistic(name, statistic):
        return format_line(name, (int(statistic(samples)) if samples else "-" for samples in threads))

    rows = sorted({row for counter in counts for row in counter} - {size})
    return (
        f"# RTLA timerlat histogram\n# Time unit is {unit}\n# Duration:   0 00:10:00\n"
        + format_line("Index", names)
        + "".join(format_line(row * width, (counter[row] for counter in counts)) for row in rows)
        + format_line("over:", (counter[size] for counter in counts))
        + format_line("count:", map(len, threads))
        + format_statistic("min:", min)
        + format_statistic("avg:", fmean)
        + format_statistic("max:", max)
        + "ALL:        Thr\ncount:        1\nmin:          1\navg:          1\nmax:          1\n"
    )
