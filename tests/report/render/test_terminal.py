import re
from collections import Counter

import pytest
from rich.console import Console

from partitioner.report.render.terminal import render_report
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs, write_experiment


def render_text(report, width):
    console = Console(width=width, markup=False, highlight=False, color_system=None)
    with console.capture() as capture:
        for part in render_report(report):
            console.print(part)
    return capture.get()


def count_quantities(text):
    return Counter(re.findall(r"\d[\d.,]*\s+[num]?s\b|\d{1,3}(?:,\d{3})+|×[\d.]+", " ".join(text.split())))


@pytest.mark.parametrize("width", [40, 50, 80])
def test_numbers_do_not_wrap_in_a_narrow_terminal(tmp_path, width):
    write_experiment(tmp_path / "runs", representative=False)
    write_run(tmp_path / "runs/long", make_cycles([10_850] * 20_000 + [123_456], execution=12_340))
    (tmp_path / "saved").write_text(imported_results.make_histogram_text())
    report = compare_written_runs(tmp_path / "runs", tmp_path / "saved")
    narrow = render_text(report, width)
    assert max(map(len, narrow.splitlines())) <= width
    assert ("…" in narrow, count_quantities(render_text(report, 400)) - count_quantities(narrow)) == (False, Counter())
