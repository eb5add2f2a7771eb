"""A report as one HTML file."""

import re

from lxml import etree
from markupsafe import Markup

from partitioner.model.finding import has_errors
from partitioner.report.comparison import STATISTICS, Comparison, get_worst_statistic
from partitioner.report.render import tables
from partitioner.report.render.charts import Chart, build_charts
from partitioner.report.render.page import render_page
from partitioner.report.render.plots import draw_charts

_SVG = "{http://www.w3.org/2000/svg}"


def render_html(report: Comparison) -> str:
    charts = {chart.name: (chart, _render_inline_svg(chart)) for chart in build_charts(report)}
    maxima_ns = [value for run in report.runs if (value := get_worst_statistic(run, "wakeup_ns", "max")) is not None]
    missed = [arm.missed for arm in report.arms if arm.missed is not None]
    return render_page(
        "report.html",
        report=report,
        tables=tables,
        name=_make_report_name(report),
        charts=charts,
        statistics=list(STATISTICS),
        failed=has_errors(report.findings),
        unrepresentative=[run for run in report.runs if run.representative is False],
        max_wakeup_ns=max(maxima_ns, default=None),
        missed=sum(missed) if missed else None,
    )


def _make_report_name(report: Comparison) -> str:
    trials = [run.conditions.trial if run.conditions else None for run in report.runs]
    if len(experiments := {trial and trial.experiment for trial in trials}) == 1 and (name := experiments.pop()):
        return name
    names = [arm.name for arm in report.arms]
    return ", ".join(names) if len(names) <= 3 else f"{len(report.runs)} runs"


def _render_inline_svg(chart: Chart) -> Markup:
    """Return `chart` as an SVG element. Charts share the page, so only referenced ids, salted by its name, remain."""
    source = draw_charts([chart], "svg")
    svg = etree.fromstring(source, etree.XMLParser(resolve_entities=False, remove_blank_text=True))
    used_ids = {name.decode() for name in re.findall(rb'#(\w+)[")]', source)}
    etree.strip_elements(svg, f"{_SVG}metadata", f"{_SVG}style", etree.Comment)
    for element in svg.iter():
        if element.get("id") not in used_ids:
            element.attrib.pop("id", "")
    for name in ("width", "height"):
        del svg.attrib[name]
    svg.attrib.update({"role": "img", "aria-label": chart.title})
    return Markup(etree.tostring(svg, encoding="unicode"))
