"""Properties that every tool and layout shares."""

import json
import os
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partitioner.model.finding import Refused
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from tests.support import imported_results
from tests.support.data import DATA, needs_data
from tests.support.imported_results import report_text

LAYOUTS = {
    "old": imported_results.make_histogram_text,
    "new": lambda *threads: imported_results.make_histogram_text(*threads, old=False),
    "old -H": lambda *threads: imported_results.make_histogram_text(*threads, all_column=True),
    "new -H": lambda *threads: imported_results.make_histogram_text(*threads, old=False, all_column=True),
    "summary": imported_results.make_summary_text,
    "samples": imported_results.make_verbose_text,
    "json": imported_results.make_cyclictest_json,
    "oslat": imported_results.make_oslat_text,
    "timerlat": imported_results.make_timerlat_text,
}
SAVED = {
    "prompt": lambda text: f"\x1b]0;op@host\x07\x1b[01;32mop@host\x1b[00m:~$ cat out\n{text}op@host:~$ ",
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "indented": lambda text: "".join(f"    {line}  \n" for line in text.splitlines()),
    "tabs as spaces": lambda text: text.expandtabs(),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "under a date": lambda text: f"2026 results\n10:45:23\n\n{text}",
    "no last newline": str.rstrip,
}
TEXTS = {name: layout() for name, layout in LAYOUTS.items()}


@pytest.fixture(scope="module")
def directory(module_path):
    return module_path


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(1, 250)), min_size=1, max_size=3))
def test_layouts_yield_counts_extremes_and_percentiles_of_samples(directory, thread_parameters):
    threads = [
        [1, *np.random.default_rng(seed).lognormal(2, 1.3, count).astype(int) + 1] for seed, count in thread_parameters
    ]
    threads = [list(map(int, samples)) for samples in threads]
    for name, layout in LAYOUTS.items():
        for loop, values in zip(report_text(directory, layout(threads)).loops, threads, strict=True):
            statistics = loop.wakeup_ns
            assert (loop.cycles, statistics.min, statistics.max) == (len(values), 1000, max(values) * 1000)
            assert statistics.mean == pytest.approx(np.mean(values) * 1000, abs=1000)
            assert (loop.missed, loop.skipped, loop.execution_ns.max, statistics.p99_9) == (None, None, None, None)
            for statistic, fraction, needed in ((statistics.p50, 50, 2), (statistics.p99, 99, 100)):
                exact = np.percentile(values, fraction, method="inverted_cdf")
                beyond = {"summary": 0, "samples": 2**60, "oslat": 32, "timerlat": 256}.get(name, 100)
                assert statistic == (exact * 1000 if exact < beyond and len(values) >= needed else None), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copied_output_parses_like_clean_output(directory, layout):
    clean = report_text(directory, TEXTS[layout])
    for variant, save in SAVED.items():
        assert report_text(directory, save(TEXTS[layout])) == clean, variant


@pytest.mark.parametrize("name", ["run.json", "latency.xlsx", "-", os.fsdecode(b"caf\xe9\x1b")])
def test_file_name_does_not_affect_import(tmp_path, name):
    run = report_text(tmp_path, TEXTS["json"], name=name)
    assert run.loops[1].wakeup_ns.max == 2_663_000
    assert run.path.isprintable()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_runs_in_one_file_are_refused(directory, layout):
    with pytest.raises(Refused, match=r"several runs|where cycle"):
        report_text(directory, TEXTS[layout] + LAYOUTS[layout]([[5, 6], [7, 8]]))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "samples"])
@settings(max_examples=15)
@given(st.floats(0, 1))
def test_truncated_file_is_refused_or_has_correct_statistics(directory, layout, fraction):
    text = TEXTS[layout]
    complete_loops = report_text(directory, text).loops
    with suppress(Refused):
        for loop, full in zip(
            report_text(directory, text[: -1 - int(fraction * 300)]).loops, complete_loops, strict=False
        ):
            assert (loop.cycles, loop.wakeup_ns.p50) == (full.cycles, full.wakeup_ns.p50)
            assert loop.wakeup_ns.max in (None, full.wakeup_ns.max)


@settings(max_examples=150)
@given(
    st.sampled_from([text for name, text in TEXTS.items() if name != "samples"]),
    st.floats(0, 1),
    st.integers(0, 12),
    st.sampled_from(["", "-", "9" * 30, "9" * 400, "1e999", "nan", "\n", "\x00", "٣", " 0", '"', "{", ".", "\t7"]),
)
def test_damaged_file_is_refused_or_has_ordered_statistics(directory, text, fraction, cut, inserted):
    offset = int(fraction * len(text))
    with suppress(Refused):
        for loop in report_text(directory, text[:offset] + inserted + text[offset + cut :]).loops:
            known = [
                value for value in (loop.wakeup_ns.min, loop.wakeup_ns.p50, loop.wakeup_ns.max) if value is not None
            ]
            assert known == sorted(known)


@pytest.mark.parametrize("content", [b"", b"hello\n", b'{"runs": []}', b"\xff\xfe#\x00", b"1 2\n3 4\n"])
def test_unsupported_file_is_refused(tmp_path, content):
    with pytest.raises(Refused) as refusal:
        report_text(tmp_path, content)
    assert refusal.value.findings[0].code == "import-invalid"


@needs_data
def test_real_cyclictest_files_yield_stated_values():
    truth = json.loads((DATA / "results/truth.json").read_bytes())["files"]
    assert set(truth) == {path.name for path in (DATA / "results/cyclictest").iterdir()}
    for name, stated in truth.items():
        (run,) = summarise_paths([DATA / "results/cyclictest" / name], Limits()).runs
        assert run.source.layout == stated["format"]
        assert {finding.code for finding in run.findings} <= {"histogram-overflow"}
        for loop, thread in zip(run.loops, stated["threads"], strict=True):
            statistics = loop.wakeup_ns
            assert [statistics.min, statistics.mean, statistics.max] == [
                round(thread[key] * 1000) for key in ("min", "avg", "max")
            ]
            assert loop.cycles == (thread["samples"] or thread["computed_bucket_sum"]) + (thread["overflows"] or 0)
            assert loop.wakeup_histogram.total == (thread.get("computed_bucket_sum") or 0)
            assert thread["overflows"] in (None, loop.overflows)


def test_file_with_too_many_lines_is_refused_with_limit(tmp_path):
    with pytest.raises(Refused, match="limit of 10,000,000 lines"):
        report_text(tmp_path, b"\n" * 10_000_001)


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("other", [[[5, 6], [7, 9129]], [[5, 6], [7, 8]], [[2, 3]], [[2] * 1001, [1] * 1001]])
def test_second_run_is_refused_in_any_mix_of_layouts_and_tools(directory, first, other):
    for layout in LAYOUTS.values():
        for text in (TEXTS[first] + layout(other), layout(other) + TEXTS[first]):
            with pytest.raises(Refused, match=r"several runs|where cycle"):
                report_text(directory, text)


@pytest.mark.parametrize(
    "rest",
    [
        "Timer Latency\n  0 #1000 | 1 1 1 900 | 5 5 5 950\n",
        "1 1000\nover: 1\n",
        "001 (us): 5\nMaximum: 900 (us)\n",
        "$ cat run.json " + TEXTS["json"],
    ],
)
def test_unparsable_second_result_is_refused(directory, rest):
    for name in ("summary", "json", "timerlat", "oslat"):
        with pytest.raises(Refused):
            report_text(directory, TEXTS[name] + rest)


@pytest.mark.parametrize(("fullest", "other"), list(combinations(["json", "new -H", "samples", "summary"], 2)))
def test_run_in_two_layouts_is_read_from_more_detailed_one(directory, fullest, other):
    alone = report_text(directory, TEXTS[fullest]).loops
    assert report_text(directory, TEXTS[fullest] + TEXTS[other]).loops == alone
    assert report_text(directory, TEXTS[other] + TEXTS[fullest]).loops == alone
