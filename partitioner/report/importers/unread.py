"""Lines that resemble results, and that no parser has accepted."""

import re
from collections.abc import Iterator

from partitioner.model.units import MS, SECOND, US, format_time
from partitioner.report.importers.result import Result
from partitioner.report.importers.text import DECIMAL

_ROW = r"\d+(?:[ \t]+\d+)+$"
# For each tool: the lines that its parser accepts or that contain no result, and the first and last line of its table.
_KNOWN_LINES = frozendict(
    {
        "cyclictest": (
            r"\d+: *\d+: *-?\d+(?: +\d+)?$|.*T: *\d+ +(?:\(|Spike:)|spikes = |Max CPUs|.*cpu_dma_latency"
            r"|# (?:(?:Min|Avg|Max) Latencies|Histogram Overflows|Thread (?:\d+|Ids)|Break value|Total|SMIs):"
        ),
        "oslat": r"[\d.]+ \(us\):|\w+ Freq:|(?:Minimum|Average|Maximum|Max-Min):.*\(us\)$|.*Trace threshold",
        "timerlat": (
            r"(?:over|count|min|avg|max):(?:[ \t]+(?:[\d.]+|-))+$|.*(?:IRQ|Thread|User) latency"
            r"|.*cpu_dma_latency"
        ),
    }
)
_TABLES = frozendict(
    {
        "cyclictest": (r"# Histogram$", r"^# (?:Total|Min Latencies):"),
        "oslat": (r"^Core:", r"^Core:"),
        "timerlat": (r"^Index[ \t]", r"^over:"),
    }
)
_COMMAND_LINE = r".*(?:cyclictest|oslat|timerlat hist)[ \t]+--?[A-Za-z]"
# A row of numbers, intact or damaged; a sample; a row of oslat's; or a word for a latency before a number.
_RESULT_LIKE = (
    r"\S*\d(?:[ \t]+\d+)+$|.*\d{6}[ \t]+\d{6}\b|.*\d: +\d+: +\d|.*\d \(us\):"
    r"|(?i:(?>.*?(?:\bmax|\bworst|latenc|\bspike|\bjitter))).*\d"
)
_STATED_MAXIMUM = re.compile(
    rf"\b(?:max(?:imum)?|worst)(?:[ _-]?lat\w*)?\"?[ \t]*[:=]?[ \t]*((?:{DECIMAL}[ \t]*)+)(ns|[uµμ]s|ms|s\b)?",
    re.IGNORECASE,
)
_SCALES = frozendict({"ns": 1, "us": US, "µs": US, "μs": US, "ms": MS, "s": SECOND})


def find_unread_lines(result: Result, text: str) -> Iterator[tuple[int, str]]:
    """Yield each such line's number and text. Raise ValueError if one states a maximum above those in `result`."""
    tool = result.source.tool
    start, end = (re.search(pattern, text, re.MULTILINE) for pattern in _TABLES[tool])
    table = range(start.end() if start else 0, end.start()) if end else range(0)
    maximum_ns = max((stage.max or 0 for column in result.columns for stage in (column, *column.stages)), default=0)
    default_scale = 1 if result.source.resolution_ns < US and tool != "oslat" else US
    pattern = re.compile(rf"^(?!{_KNOWN_LINES[tool]}|{_COMMAND_LINE})(?=({_ROW})|{_RESULT_LIKE}).*", re.MULTILINE)
    number, position = 1, 0
    for line in pattern.finditer(text):
        if line[1] and line.start() in table:
            continue
        number, position = number + text.count("\n", position, line.start()), line.start()
        for values, unit in _STATED_MAXIMUM.findall(line[0]):
            stated_ns = max(map(float, re.findall(DECIMAL, values))) * _SCALES.get(unit.lower(), default_scale)
            if stated_ns >= maximum_ns + US:
                raise ValueError(
                    f"line {number} ({line[0][:80]!r}) states a maximum of {format_time(stated_ns)}, "
                    f"above that of the {tool} results"
                )
        yield number, line[0]
