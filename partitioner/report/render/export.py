"""Writing a report's files. All are rendered and checked before the first is saved."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from partitioner.model.finding import Finding, Refused, make_error, make_warning
from partitioner.report.comparison import Comparison
from partitioner.report.importers.result import Unit
from partitioner.report.redaction import redact_report
from partitioner.runs.format import EXPERIMENT
from partitioner.system.outputs import is_unedited, read_recorded_checksum, save_results
lazy from partitioner.report.render.charts import build_charts
lazy from partitioner.report.render.csv import CSV_TABLES, encode_csv, generate_statistics_rows
lazy from partitioner.report.render.cyclictest import render_cyclictest_json
lazy from partitioner.report.render.html import render_html
lazy from partitioner.report.render.plots import Format, draw_charts, escape_missing_glyphs

# A file that an earlier report wrote contains one of these near its start or its end.
_REPORT_MARKERS = (b"Written by rtpart ", b"<dc:title>rtpart ", b"/Creator (rtpart ")
_MARKER_SEARCH_BYTES = 1 << 16
_CHART = re.compile(r"([a-z-]+-(histogram|tail|compared)|over-time|frequency)\.(svg|pdf)")


class Targets(Struct, frozen=True, kw_only=True):
    html: Path | None = None
    svg: Path | None = None
    pdf: Path | None = None
    csv: Path | None = None
    export: Path | None = None
    """A directory that receives one file for each chart and each table."""
    cyclictest_json: Path | None = None


def write_files(
    report: Comparison, targets: Targets, unit: Unit | None = None, with_identity: bool = False
) -> list[Path]:
    """Write `report` to `targets` and return the paths. Only an unedited file of an earlier report is replaced.

    The files contain the machine's identity and the load command only if `with_identity` is true.
    """
    files = list(_render_files(report if with_identity else redact_report(report), targets, unit or "us"))
    inputs = {run.exact_path.resolve() for run in report.runs} if files else set()
    if targets.export:
        _check_no_stale_chart(targets.export, {path.resolve() for path, _ in files})
    save_results(
        files,
        lambda destination: (
            destination not in inputs and (is_unedited(destination) or _is_experiment_page(destination))
        ),
    )
    return [path for path, _ in files]


def check_glyphs(report: Comparison, targets: Targets) -> Iterator[Finding]:
    """Yield a warning if a PDF would name an arm with characters that its font does not have."""
    if targets.pdf or targets.export:
        for arm in report.arms:
            if (escaped := escape_missing_glyphs(arm.name)) != arm.name:
                message = f"the PDF's font does not contain some characters of {arm.name}, so its charts show {escaped}"
                yield make_warning("glyphs-missing", message, "use the SVG or HTML output, or rename the run")


def _is_experiment_page(path: Path) -> bool:
    """An experiment that resumes must replace its page, although a copied or older one has no recorded checksum."""
    is_in_experiment = path.name == "report.html" and path.with_name(EXPERIMENT).is_file()
    return is_in_experiment and not read_recorded_checksum(path) and _has_report_marker(path)


def _check_no_stale_chart(directory: Path, written: set[Path]) -> None:
    """Refuse if `directory` has an earlier report's chart that is not in `written`. The user may still need it."""
    charts = (path for path in sorted(directory.glob("*")) if _CHART.fullmatch(path.name) and path.is_file())
    if stale := [path.name for path in charts if path.resolve() not in written and _has_report_marker(path)]:
        message = f"{directory} contains charts of an earlier report that this one does not replace: {', '.join(stale)}"
        raise Refused(make_error("out-exists", message, "pass another directory to --export, or remove those files"))


def _has_report_marker(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_MARKER_SEARCH_BYTES)
        file.seek(max(path.stat().st_size - _MARKER_SEARCH_BYTES, 0))
        ends = start + file.read()
    return any(marker in ends for marker in _REPORT_MARKERS)


def _render_files(report: Comparison, targets: Targets, unit: Unit) -> Iterator[tuple[Path, bytes]]:
    """Yield each target's path and content. The renderers are lazy imports, because matplotlib takes 0.5 s to load."""
    if targets.cyclictest_json:
        yield targets.cyclictest_json, render_cyclictest_json(report, unit)
    if targets.csv or targets.export:
        if targets.csv:
            yield targets.csv, encode_csv(generate_statistics_rows(report))
        if targets.export:
            yield from (
                (targets.export / f"{name}.csv", encode_csv(generate_rows(report)))
                for name, generate_rows in CSV_TABLES.items()
            )
    if targets.html:
        yield targets.html, render_html(report).encode()
    if targets.svg or targets.pdf or targets.export:
        yield from _render_images(report, targets)


def _render_images(report: Comparison, targets: Targets) -> Iterator[tuple[Path, bytes]]:
    charts = build_charts(report)
    image_paths: dict[Format, Path | None] = {"svg": targets.svg, "pdf": targets.pdf}
    for file_format, path in image_paths.items():
        if path and not charts:
            raise Refused(
                make_error("export-invalid", "there is no histogram or series to draw", "use --csv or --html")
            )
        if path:
            yield path, draw_charts(charts, file_format)
        if targets.export:
            yield from (
                (targets.export / f"{chart.name}.{file_format}", draw_charts([chart], file_format)) for chart in charts
            )
