"""Reporting the progress of a long operation."""

from collections.abc import Callable

type Progress = Callable[[str], None]
"""Receives one line of text for each stage."""
