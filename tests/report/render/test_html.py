import json
import os
import shutil
import subprocess
from collections import Counter

import pytest
from lxml import html
from msgspec.structs import replace

from partitioner.measure.frequencies import FrequencySampler
from partitioner.report.render.html import render_html
from partitioner.runs.format import Cause
from tests.support import imported_results
from tests.support.agents import make_cycles, write_run
from tests.support.reports import compare_written_runs, write_experiment, write_repeat

HOSTILE = "_<img src=x onerror=alert(1)> $\\frac$ & 日本"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

# The page allows no script, so a second page inspects it through an iframe.
INSPECTOR = """<iframe src="report.html" style="width: %dpx; height: 800px; border: 0"></iframe><script>
onload = () => {
  const page = frames[0].document, box = node => node.getBoundingClientRect();
  const inside = (a, b) => a.left > b.left - 2 && a.right < b.right + 2 && a.top > b.top - 2 && a.bottom < b.bottom + 2;
  const run = page.querySelector("details.run"), closed = box(run).height;
  run.querySelector("summary").click();
  document.body.textContent = JSON.stringify({
    sideways: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    fetched: frames[0].performance.getEntriesByType("resource").length,
    opens: box(run).height > 3 * closed,
    charts: [...page.querySelectorAll("figure svg")].map(svg => ({
      width: box(svg).width,
      height: box(svg).height,
      curves: [...svg.querySelectorAll("path, use")].filter(
        node => /0, 114, 178/.test(getComputedStyle(node).stroke + getComputedStyle(node).fill) && box(node).width
      ).length,
      cut: [...svg.querySelectorAll("text")].filter(text => !inside(box(text), box(svg))).map(text => text.textContent),
    })),
  });
};
</script>"""


@pytest.fixture(scope="module")
def text(module_path):
    return render_html(compare_written_runs(write_experiment(module_path, representative=False)))


def test_experiment_page_has_all_charts_intervals_and_differences(text):
    page = html.fromstring(text)
    assert page.findtext(".//h1") == "Latency report: press"
    kinds = ("compared", "histogram", "tail")
    expected = {"over-time", *(f"{measure}-{kind}" for measure in ("wakeup", "execution") for kind in kinds)}
    assert set(page.xpath("//figure[.//svg]/@id")) == expected
    rows = [[cell.text_content() for cell in row] for row in page.iter("tr")]
    assert ["placement", "bare-metal", "partitioned"] in rows
    arm, ratio = [row for row in rows if row[0] == "partitioned"][:2]
    assert (arm[4], arm[-2], arm[-1], ratio[2]) == (
        "220 ns[174 ns, 279 ns]",
        "2.2 us[1.74 us, 2.79 us]",
        "2.42 us",
        "×2[1.61, 2.48]",
    )


def test_page_labels_unrepresentative_runs_and_intel_results(text):
    page = html.fromstring(text)
    assert "not representative" in page.find(".//header").text_content()
    assert all("not representative" in label for label in page.xpath("//svg/@aria-label"))
    context = page.get_element_by_id("context")
    assert "not measured by rtpart" in context.getnext().text_content()
    assert "Atom x7425E3 us / 12 us73 us / 96 us44 us / 61 us" in get_text(context.getnext().getnext())


def test_page_is_self_contained_with_unique_ids(text):
    page = html.fromstring(text)
    links = {value for element in page.iter("*") for name, value in element.items() if name.endswith(("href", "src"))}
    ids = Counter(page.xpath("//@id"))
    assert links - {f"#{name}" for name in ids} == {"data:,"}
    assert (max(ids.values()), page.xpath("//script")) == (1, [])


def test_name_with_markup_stays_text_in_page_and_charts(tmp_path):
    (tmp_path / HOSTILE).write_text(imported_results.make_histogram_text([[2, 3]]))
    page = html.fromstring(render_html(compare_written_runs(tmp_path / HOSTILE)))
    assert (page.findtext(".//h1"), page.xpath("//img")) == (f"Latency report: {HOSTILE}", [])
    assert page.xpath("//svg//text/text()").count(HOSTILE) == 2


def test_long_arm_names_are_not_truncated(tmp_path):
    for period in ("125us", "250us"):
        write_repeat(
            tmp_path, f"partitioned-vm, cache=on, idle=off, period={period}, working_set=3MiB, load=memory", 1, 9
        )
    for svg in html.fromstring(render_html(compare_written_runs(tmp_path))).iter("svg"):
        assert all(f"period={period}" in svg.text_content() for period in ("125us", "250us"))


def test_page_reports_no_data_for_run_without_cycles(tmp_path):
    page = html.fromstring(render_html(compare_written_runs(write_run(tmp_path, make_cycles([])))))
    assert (page.xpath("//header//li/code/text()"), page.xpath("//svg")) == (["no-data"], [])


def get_text(element):
    return element.text_content().replace("\n", "")


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="no Chromium on PATH")
@pytest.mark.parametrize("width", [1280, 400])
def test_browser_draws_all_charts_unclipped_and_fetches_nothing(text, tmp_path, width):
    (tmp_path / "report.html").write_text(text)
    (tmp_path / "inspect.html").write_text(INSPECTOR % width)
    options = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-sync",
        "--disable-component-update",
        "--allow-file-access-from-files",
        "--dump-dom",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    command = [BROWSER, *options, f"--user-data-dir={tmp_path}/profile", (tmp_path / "inspect.html").as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True)
    observed = json.loads(html.fromstring(process.stdout).find("body").text)
    assert (observed["sideways"], observed["fetched"], observed["opens"], len(observed["charts"])) == (0, 0, True, 7)
    for chart in observed["charts"]:
        assert chart["width"] > 300 and chart["height"] > 100 and chart["curves"] >= 3
        assert chart["cut"] == []


def test_run_page_shows_worst_cycle_causes_and_frequency(tmp_path):
    report = compare_written_runs(directory := write_run(tmp_path, make_cycles([100, 900])))
    speeds = FrequencySampler(directory, 10**9, None)
    speeds.add_frequency(0, 2_400_000)
    speeds.flush_rows()
    speeds.array.sync()
    speeds.array.close()
    (run,), (loop,) = report.runs, report.runs[0].loops
    cause = Cause(kind="preemption", detail="<hog> ran for 800 ns", method="trace")
    loop = replace(loop, worst=(replace(loop.worst[0], cause=cause),))
    page = html.fromstring(render_html(replace(report, runs=(replace(run, loops=(loop,)),))))
    assert "at 0.001 s900 ns5 us0preemption: <hog> ran for 800 ns (from an intrusive trace)" in get_text(page)
    assert "2 GHz" in page.get_element_by_id("frequency").text_content()
