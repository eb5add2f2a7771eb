"""Printing rich's tables and text."""

from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment

_PIPE_WIDTH = 120


@dataclass(frozen=True)
class Unpadded:
    """`renderable` without the trailing spaces that rich pads table cells and wrapped lines with."""

    renderable: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in console.render_lines(self.renderable, options, pad=False):
            width = cell_len("".join(segment.text for segment in line).rstrip(" "))
            yield from Segment.adjust_line_length(line, width, pad=False)
            yield Segment.line()


def make_console() -> Console:
    """Return a console with markup disabled, so that users' text is printed literally."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def print_renderables(*renderables: RenderableType) -> None:
    console = make_console()
    for renderable in renderables:
        console.print(Unpadded(renderable))
