"""Charts as SVG and PDF. The output is deterministic."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis as PlotAxis
from matplotlib.backend_bases import get_registered_canvas_class
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from msgspec.structs import replace

from partitioner import __version__
from partitioner.model.units import SECOND, format_frequency, format_time
from partitioner.report.render.charts import Axis, Chart, Line, Panel, Scale

Format = Literal["svg", "pdf"]

# Okabe and Ito's colours, which colour-blind readers can distinguish. Further arms differ in their dashes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_TEXT_COLOUR, _DIM_COLOUR, _GRID_COLOUR = "#1c2430", "#5b6675", "#e3e7ed"
_FONT = "DejaVu Sans"
_POINTS_PER_INCH = 72
_NARROW_INCHES, _WIDE_INCHES = 5.4, 11.0
_LEGEND_CHARACTERS, _AXIS_CHARACTERS = 60, 40
_STYLE: Mapping[Any, Any] = frozendict(
    {
        "font.size": 9,
        "font.family": "sans-serif",
        "font.sans-serif": [_FONT],
        "text.parse_math": False,
        "text.color": _TEXT_COLOUR,
        "axes.edgecolor": _DIM_COLOUR,
        "axes.labelcolor": _DIM_COLOUR,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": _GRID_COLOUR,
        "xtick.color": _DIM_COLOUR,
        "ytick.color": _DIM_COLOUR,
        "svg.fonttype": "none",
        # Publishers refuse Type 3 fonts, which are the default.
        "pdf.fonttype": 42,
    }
)
_LINE_STYLES: Mapping[str, dict[str, Any]] = frozendict(
    {
        "steps": {"drawstyle": "steps-pre", "marker": "o", "markersize": 3.5, "markevery": [-1]},
        "stairs": {"drawstyle": "steps-post"},
        "line": {"linewidth": 1},
        "faint": {"linewidth": 1, "alpha": 0.4},
        "unknown": {"linestyle": ":", "marker": "o", "markersize": 3.5, "markevery": [-1]},
        "crosses": {"linestyle": "", "marker": "x", "markersize": 4.5},
        "dots": {"linestyle": "", "marker": "o", "markersize": 5.5, "markeredgecolor": "white", "markeredgewidth": 0.6},
        "interval": {"linestyle": "-", "linewidth": 1.6, "marker": "|", "markersize": 11, "alpha": 0.55},
    }
)
_TICK_FORMATTERS: Mapping[Scale, Callable[[float], str]] = frozendict(
    {
        "latency": format_time,
        "elapsed": lambda seconds: format_time(seconds * SECOND) if seconds else "0",
        "share": lambda share: f"{share * 100:g} %" if share >= 0.01 else f"1 in {_abbreviate_count(round(1 / share))}",
        "count": lambda count: _abbreviate_count(round(count)),
        "frequency": format_frequency,
    }
)
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400)


def draw_charts(charts: Sequence[Chart], file_format: Format) -> bytes:
    """Return one image of `charts` in `file_format`. A wide chart fills a row, and two narrow charts share one."""
    rows: list[list[Chart]] = []
    for chart in map(_escape_names, charts) if file_format == "pdf" else charts:
        if rows and len(rows[-1]) == 1 and not rows[-1][0].wide and not chart.wide:
            rows[-1].append(chart)
        else:
            rows.append([chart])
    heights = [max(map(_compute_height, row)) for row in rows]
    width = _NARROW_INCHES if len(charts) == 1 and not charts[0].wide else _WIDE_INCHES
    with _use_style(charts[0].name):
        figure = Figure((width, sum(heights)), dpi=_POINTS_PER_INCH, layout=(layout := ConstrainedLayoutEngine()))
        get_registered_canvas_class(file_format)(figure)
        grid = figure.add_gridspec(len(rows), 2, height_ratios=heights)
        for row_index, row in enumerate(rows):
            for column_index, chart in enumerate(row):
                _draw_chart(
                    figure.add_subfigure(grid[row_index, column_index] if len(row) == 2 else grid[row_index, :]), chart
                )
        # If savefig ran the layout, it would draw every curve twice.
        layout.execute(figure)
        figure.set_layout_engine(None)
        buffer = io.BytesIO()
        metadata = {"Creator": f"rtpart {__version__}", "Date" if file_format == "svg" else "CreationDate": None}
        figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that the embedded font does not contain with its code point, as in `<U+6F22>`."""
    code_points = _load_code_points()
    return "".join(char if ord(char) in code_points else f"<U+{ord(char):04X}>" for char in text)


@cache
def _load_code_points() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


def _escape_names(chart: Chart) -> Chart:
    panels = (
        replace(panel, y=replace(panel.y, names=tuple(map(escape_missing_glyphs, panel.y.names))))
        for panel in chart.panels
    )
    return replace(chart, panels=tuple(panels), legend=tuple(map(escape_missing_glyphs, chart.legend)))


@contextmanager
def _use_style(salt: str) -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        # Ignore the user's matplotlibrc.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**_STYLE, "svg.hashsalt": salt})
        # In SVG the viewer draws the text, with its installed fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _is_stacked(chart: Chart) -> bool:
    return chart.panels[0].x.scale == "elapsed"


def _count_legend_columns(chart: Chart) -> int:
    longest = min(max(map(len, chart.legend), default=1), _LEGEND_CHARACTERS)
    return max(1, int((_WIDE_INCHES if chart.wide else _NARROW_INCHES) / (0.6 + 0.08 * longest)))


def _compute_height(chart: Chart) -> float:
    legend = (0.06 + 0.14 * _count_wrapped_lines(chart.legend, _LEGEND_CHARACTERS)) * math.ceil(
        len(chart.legend) / _count_legend_columns(chart)
    )
    if names := chart.panels[0].y.names:
        return 1.0 + (0.19 + 0.15 * _count_wrapped_lines(names, _AXIS_CHARACTERS)) * len(names)
    return legend + (0.8 + 1.25 * len(chart.panels) if _is_stacked(chart) else 3.3)


def _draw_chart(figure: FigureBase, chart: Chart) -> None:
    is_stacked, count = _is_stacked(chart), len(chart.panels)
    grid = figure.subplots(
        count if is_stacked else 1, 1 if is_stacked else count, squeeze=False, gridspec_kw={"wspace": 0.05}
    )
    for index, (axes, panel) in enumerate(zip(grid.flat, chart.panels, strict=True)):
        _draw_panel(axes, panel, 4 if count > 1 and not is_stacked else 7)
        if is_stacked:
            axes.set_xlim(grid[0, 0].get_xlim())
        if is_stacked and index < count - 1:
            axes.set_xlabel("")
            axes.tick_params(labelbottom=False)
        elif not is_stacked and index:
            axes.tick_params(labelleft=False)
    figure.align_ylabels()
    figure.suptitle(chart.title, x=0.01, ha="left", fontsize=10.5, fontweight="bold")
    used_colours = sorted({line.colour for panel in chart.panels for line in panel.lines}) if chart.legend else []
    if used_colours:
        handles = [Line2D([], [], **_get_colour_style(colour)) for colour in used_colours]
        names = _wrap_names([chart.legend[colour] for colour in used_colours], _LEGEND_CHARACTERS)
        figure.legend(handles, names, loc="outside lower left", ncols=_count_legend_columns(chart), frameon=False)


def _draw_panel(axes: Axes, panel: Panel, ticks: int) -> None:
    xs = np.concatenate([line.x for line in panel.lines] + [np.array([panel.deadline_ns] if panel.deadline_ns else [])])
    ys = np.concatenate([line.y for line in panel.lines])
    left, right = _configure_axis(axes, axes.xaxis, panel.x, xs, ticks)
    bottom, top = _configure_axis(axes, axes.yaxis, panel.y, ys, 4 if panel.x.scale == "elapsed" else 8)
    axes.set(xlim=(left, right), ylim=(bottom, top))
    for line in panel.lines:
        _draw_line(axes, line, bottom, is_crowded=len(panel.lines) > 12)
    if panel.deadline_ns:
        axes.axvline(panel.deadline_ns, color=_DIM_COLOUR, linewidth=0.8, linestyle="--")
        axes.text(
            panel.deadline_ns,
            0.98,
            "deadline\xa0",
            transform=axes.get_xaxis_transform(),
            ha="right",
            va="top",
            color=_DIM_COLOUR,
        )


def _draw_line(axes: Axes, line: Line, bottom: float, is_crowded: bool) -> None:
    x, y = line.x, line.y
    properties: dict[str, Any] = (
        _get_colour_style(line.colour) | {"linewidth": 0.8 if is_crowded else 1.3} | _LINE_STYLES[line.style]
    )
    if line.style == "stairs":
        x, y = np.append(x[0], x), np.concatenate([[0], y, [0]]).clip(bottom / 2)
    elif line.style in ("line", "faint") and len(x) <= 30:
        properties |= {"marker": "o", "markersize": 2.5}
    axes.plot(x, y, scalex=False, scaley=False, **properties)[0].set_in_layout(False)


def _configure_axis(axes: Axes, plot_axis: PlotAxis, axis: Axis, values: Any, max_ticks: int) -> tuple[float, float]:
    """Set the scale, the ticks and the label of `plot_axis` for `values`, and return its limits."""
    plot_axis.set_label_text(axis.label)
    if axis.scale == "arms":
        plot_axis.set_ticks(range(len(axis.names)), _wrap_names(axis.names, _AXIS_CHARACTERS), color=_TEXT_COLOUR)
        plot_axis.set_tick_params(length=0, gridOn=False)
        return len(axis.names) - 0.5, -0.5
    ticks: Sequence[float]
    if axis.scale == "elapsed":
        low, high = 0.0, float(values.max() + values.min())
        step = next((step for step in _TIME_STEPS_S if high / step <= 12), 86400 * math.ceil(high / 86400 / 12))
        ticks = range(0, int(high) + 1, step)
    elif axis.scale == "frequency":
        low, high = 0.0, max(float(values.max()), 1e6) * 1.1
        ticks = range(0, int(high) + 1, 10**6 * math.ceil(high / 10**6 / 5))
    else:
        axes.set(**{"xscale" if plot_axis is axes.xaxis else "yscale": "log"})
        positive = values[values > 0]
        margin = max(float(positive.max() / positive.min()) ** 0.05, 1.25)
        low, high = float(positive.min()) / margin, float(positive.max()) * margin
        ticks = _select_logarithmic_ticks(low, high, max_ticks, integers_only=axis.scale != "share")
        plot_axis.set_ticks([], minor=True)
    plot_axis.set_ticks(ticks, [_TICK_FORMATTERS[axis.scale](tick) for tick in ticks])
    return low, high


def _select_logarithmic_ticks(low: float, high: float, max_ticks: int, integers_only: bool) -> list[float]:
    """Return the finest set of round values between `low` and `high` that has at most `max_ticks` items."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 4, 5, 6, 8), (1, 2, 5), (1, 3), (1,)) if integers_only else ((1,),):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        ticks = [tick for tick in ticks if not integers_only or tick >= 10 or tick.is_integer()]
        if len(ticks) <= max_ticks:
            return ticks
    return ticks[::-1][:: math.ceil(len(ticks) / max_ticks)][::-1]


def _get_colour_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def _abbreviate_count(count: int) -> str:
    size, suffix = next((unit for unit in ((10**9, " G"), (10**6, " M"), (10**3, " k")) if count >= unit[0]), (1, ""))
    return f"{count / size:g}{suffix}"


def _wrap_names(names: Sequence[str], width: int) -> list[str]:
    """Wrap `names` to `width`. They are never truncated, because two arms may differ in any one token."""
    return [textwrap.fill(name, width, break_on_hyphens=False) for name in names]


def _count_wrapped_lines(names: Sequence[str], width: int) -> int:
    return max((name.count("\n") + 1 for name in _wrap_names(names, width)), default=0)
