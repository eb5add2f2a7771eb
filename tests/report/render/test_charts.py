import os
import resource

import numpy as np
import pytest
from msgspec.structs import replace

from partitioner.model.finding import Refused
from partitioner.model.units import MS
from partitioner.report.comparison import compare_runs
from partitioner.report.render.charts import build_charts
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs, write_experiment


def load_charts(*paths):
    return {chart.name: chart for chart in build_charts(compare_written_runs(*paths))}


def test_tail_chart_shows_exceedance_and_ends_at_maximum(tmp_path):
    charts = load_charts(write_run(tmp_path, make_cycles([100] * 900 + [200] * 99 + [654_321])))
    (tail,), (bins,) = (charts[name].panels[0].lines for name in ("wakeup-tail", "wakeup-histogram"))
    assert (tail.x.tolist(), tail.y.tolist()) == ([100, 200, 654_321], [1, 0.1, 0.001])
    assert bins.y[np.searchsorted(bins.x, [100, 200, 654_321], "right") - 1].tolist() == [0.9, 0.099, 0.001]
    assert charts["wakeup-tail"].panels[0].deadline_ns == MS


def test_long_series_is_downsampled_without_losing_spike_or_miss(tmp_path):
    records = make_cycles([100] * 3000)
    records["release_ns"] += np.arange(3000) * 999 * MS
    records[["wakeup_ns", "flags"]][1234] = (2 * MS, 1)
    wakeup, _, missed = load_charts(write_run(tmp_path, records, duration_ns=4 * 10**12))["over-time"].panels
    maximum, mean = wakeup.lines
    assert (len(maximum.x), maximum.y.max(), maximum.x[maximum.y.argmax()], mean.y.min()) == (500, 2 * MS, 1233, 100)
    assert (missed.lines[0].x.tolist(), missed.lines[0].y.tolist()) == ([1233], [1])


def test_repeats_have_separate_curves_in_arm_colour(tmp_path):
    charts = load_charts(write_experiment(tmp_path, representative=False))
    assert [line.colour for line in charts["wakeup-tail"].panels[0].lines] == [0, 0, 0, 1, 1, 1]
    interval, dots = charts["wakeup-compared"].panels[0].lines[:2]
    assert (interval.x[1], dots.x.tolist()) == (110, [100, 110, 121])
    assert all(chart.title.endswith("(not representative)") for chart in charts.values())


def test_microsecond_data_leaves_no_empty_bins_and_overflows_are_unknown(tmp_path):
    (tmp_path / "saved").write_text(imported_results.make_histogram_text([[*range(100), 700]]))
    charts = load_charts(tmp_path / "saved")
    assert set(charts) == {"wakeup-histogram", "wakeup-tail"}
    (bins,) = charts["wakeup-histogram"].panels[0].lines
    assert bins.y[bins.x[:-1] < 100_000].all()
    assert bins.y.sum() == pytest.approx(100 / 101)
    overflow_line = charts["wakeup-tail"].panels[0].lines[1]
    assert (overflow_line.style, overflow_line.x[-1], overflow_line.y[-1]) == ("unknown", 700_000, 1 / 101)


def test_damaged_series_of_killed_run_is_refused(tmp_path):
    directory = write_run(tmp_path, make_cycles([100]), state="running")
    manifest = directory / "run.json"
    manifest.write_text(manifest.read_text().replace('"files"', '"unwritten"'))
    (directory / "series-0.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(Refused, match="series-0"):
        load_charts(directory)


def test_charts_are_built_for_more_runs_than_file_descriptors(tmp_path):
    report = compare_written_runs(write_run(tmp_path / "run", make_cycles([100, 200])))
    many = compare_runs(replace(report, runs=report.runs * 40))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        charts = {chart.name: chart for chart in build_charts(many)}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(charts["over-time"].panels[0].lines) == 2 * 40
