import json
import re
import subprocess

import pytest

from partitioner.model.finding import Refused
from tests.support.agents import needs_fifo
from tests.support.imported_results import (
    THREADS,
    make_histogram_text,
    make_summary_text,
    make_verbose_text,
    report_text,
)

FINE = [[1500, 1600, 2900]]
UNCLEAR = make_histogram_text(FINE, size=3000, old=False)


@pytest.mark.parametrize(
    ("above", "unit", "expected"),
    [
        ("$ sudo cyclictest -m -N -h 3000 -q", None, 2900),
        ("root@host:~# ./cyclictest -SmNp99 -h3000", None, 2900),
        ("$ cyclictest -m \\\n> --nsecs -h 3000", None, 2900),
        ("$ cyclictest -h 3000 --histfile=RUN -q", None, 2_900_000),
        ("$ cyclictest -N -h 3000", "ns", 2900),
        ("cyclictest - machine A, overnight", "ns", 2900),
        ("cyclictest -- machine A", "ns", 2900),
        ("$ cyclictest -h 3000 $OPTIONS", "ns", 2900),
        ("$ cat cyclictest.txt", "us", 2_900_000),
        (make_summary_text(FINE, nanoseconds=True), None, 2900),
        (make_summary_text(FINE), None, 2_900_000),
    ],
)
def test_unit_comes_from_file_or_else_from_option(tmp_path, above, unit, expected):
    assert report_text(tmp_path, f"{above}\n{UNCLEAR}", unit).loops[0].wakeup_ns.max == expected


@pytest.mark.parametrize(
    ("above", "unit"),
    [
        ("./cyclictest -SmNp99 -h3000", "us"),
        ("$ cyclictest -h 3000 --histfile=RUN -q", "ns"),
        (make_summary_text(FINE), "ns"),
    ],
)
def test_unit_option_is_refused_when_file_contradicts_it(tmp_path, above, unit):
    with pytest.raises(Refused, match=f"--unit is {unit}") as refusal:
        report_text(tmp_path, f"{above}\n{UNCLEAR}", unit)
    assert "omit --unit" in refusal.value.findings[0].remedy


@pytest.mark.parametrize(
    "text", [UNCLEAR, make_verbose_text(FINE), " ".join(make_summary_text(FINE, nanoseconds=True).split())]
)
def test_ambiguous_unit_is_refused_with_remedy(tmp_path, text):
    with pytest.raises(Refused) as refusal:
        report_text(tmp_path, text)
    assert refusal.value.findings[0].code == "unit-ambiguous"
    assert "--unit ns" in refusal.value.findings[0].remedy


def test_nanoseconds_are_inferred_from_large_minimum(tmp_path):
    assert (
        report_text(tmp_path, make_histogram_text([[18_000, 19_000]], 20_000, old=False)).loops[0].wakeup_ns.max
        == 19_000
    )


def test_overflows_count_as_cycles_and_hide_their_percentiles(tmp_path):
    run = report_text(tmp_path, make_histogram_text())
    loop = run.loops[1]
    assert (loop.cycles, loop.overflows, loop.wakeup_ns.p99, loop.wakeup_ns.p99_9) == (1000, 3, 4000, None)
    assert [finding.code for finding in run.findings] == ["histogram-overflow"]


def test_histogram_with_only_overflows_has_extremes(tmp_path):
    (loop,) = report_text(tmp_path, make_histogram_text([[150, 170]], old=False)).loops
    assert (loop.cycles, loop.wakeup_ns.p50, loop.wakeup_ns.max) == (2, None, 170_000)


def test_live_summary_uses_last_screen(tmp_path):
    early = make_summary_text([samples[:10] for samples in THREADS])
    run = report_text(tmp_path, f"policy: fifo\n\n{early}\x1b[4Apolicy: fifo\n\n^C{make_summary_text()}")
    assert [(loop.cycles, loop.wakeup_ns.max) for loop in run.loops] == [(1000, 45_000), (1000, 2_663_000)]
    assert run.source.period_ns == 200_000


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (make_histogram_text().replace("000003 000090\t000000\n", ""), "add up to 910"),
        (make_histogram_text(old=False).partition("000500\n")[2], "do not span"),
        (make_histogram_text().replace("000090\t", "000090 "[:-1]), "has 1 values"),
        ("# Min" + make_histogram_text([[2, 3]], old=False).partition("# Min")[2], "do not span"),
        (make_histogram_text().partition("# Total")[0], "no `# Min Latencies:`"),
        (make_summary_text().replace("Min:      2", "Min:     -2"), "negative"),
        (make_summary_text()[:-3], "truncated"),
    ],
)
def test_truncated_file_is_refused_with_reason(tmp_path, text, reason):
    with pytest.raises(Refused, match=reason):
        report_text(tmp_path, text)


@pytest.mark.parametrize(("values", "shown_count"), [([2, 3, 9], 2), ([2, 9] + [3] * 6000, 2)])
def test_live_summary_may_lag_behind_histogram(tmp_path, values, shown_count):
    (loop,) = report_text(tmp_path, make_summary_text([values[:shown_count]]) + make_histogram_text([values])).loops
    assert (loop.cycles, loop.wakeup_ns.max) == (len(values), 9000)


@pytest.mark.parametrize(
    "text",
    [
        make_summary_text([[2, 3]]) + make_histogram_text([[2, 9] + [3] * 6000]),
        f"policy: fifo\n{make_summary_text([[2, 3]])}policy: fifo\n{make_summary_text([[4, 5, 6]])}",
    ],
)
def test_inconsistent_summary_is_refused_as_second_run(tmp_path, text):
    with pytest.raises(Refused, match="several runs"):
        report_text(tmp_path, text)


def test_cycles_only_in_summary_count_as_lost_samples(tmp_path):
    (loop,) = report_text(tmp_path, make_verbose_text([[2, 3]]) + make_summary_text([[2, 3, 90]])).loops
    assert (loop.cycles, loop.lost_samples, loop.wakeup_ns.max) == (3, 1, 90_000)


def test_thread_without_cycles_is_no_data(tmp_path):
    run = report_text(tmp_path, "T: 0 ( 1700) P:80 I:200 C:      0 Min:1000000 Act:    0 Avg:    0 Max:       0\n")
    assert (run.loops[0].wakeup_ns.min, run.findings[0].code) == (None, "no-data")


@pytest.mark.slow
@needs_fifo
@pytest.mark.parametrize("options", ["-q", "", "-q -h 90", "-H 9000", "-q -N", "-q -N -H 200000", "-v", "-v -N"])
def test_installed_cyclictest_text_matches_its_json(tmp_path, options):
    command = f"cyclictest --default-system -t 2 -d 0 -i 500 -l 200 --json=out.json {options}".split()
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True).stdout
    stated = json.loads((tmp_path / "out.json").read_bytes())["thread"].values()
    scale = 1 if "-N" in options else 1000
    expected = [(thread["cycles"], thread["min"] * scale, thread["max"] * scale) for thread in stated]
    from_json = report_text(tmp_path, (tmp_path / "out.json").read_bytes())
    assert [(loop.cycles, loop.wakeup_ns.min, loop.wakeup_ns.max) for loop in from_json.loops] == expected
    from_text = report_text(tmp_path, f"$ {' '.join(command)}\n{text}")
    for loop, (cycles, minimum, maximum) in zip(from_text.loops, expected, strict=True):
        if "-q" in options or "-H" in options:
            assert (loop.cycles, loop.wakeup_ns.min, loop.wakeup_ns.max) == (cycles, minimum, maximum)
        else:
            # The last live screen may be drawn before the slower thread has ended.
            assert 0 < loop.cycles <= cycles
            assert minimum <= loop.wakeup_ns.min <= loop.wakeup_ns.max <= maximum


@pytest.mark.slow
@needs_fifo
@pytest.mark.parametrize("options", ["-b 1", "-q -b 1", "-q --spike=1"])
def test_installed_cyclictest_is_read_with_its_break_value_and_spikes(tmp_path, options):
    command = f"cyclictest --default-system -i 500 -l 200 {options}".split()
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False).stdout
    stated_us = max(map(int, re.findall(r"(?:Max|Break value|Spike): *(\d+)", text)))
    run = report_text(tmp_path, f"$ {' '.join(command)}\n{text}")
    assert (run.loops[0].wakeup_ns.max, run.complete) == (stated_us * 1000, "# Break value" not in text)
