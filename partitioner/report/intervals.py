"""95 % confidence intervals across repeats. Cycles are not independent of each other, so each run counts once.

Latencies are positive and skewed, so the intervals are Student's t on logarithms, around a geometric mean.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, variance

from msgspec import Struct
lazy import numpy as np

CONFIDENCE = 0.95
MAX_INTERVAL_FACTOR = 100
"""An interval whose ends differ by more than this factor constrains nothing, and is omitted."""


class Interval(Struct, frozen=True):
    """An estimate and its bounds. The bounds are None if there is only one repeat, or the interval is too wide."""

    value: float
    low: float | None = None
    high: float | None = None


def estimate_mean(values: Sequence[float]) -> Interval:
    """Return the geometric mean of `values` with its interval, or the arithmetic mean alone if a value is zero."""
    if len(values) == 1 or not all(values):
        return Interval(fmean(values))
    logs = list(map(math.log, values))
    return _make_interval(fmean(logs), variance(logs) / len(logs), len(logs) - 1)


def estimate_ratio(values: Sequence[float], baseline: Sequence[float]) -> Interval | None:
    """Return the ratio of `values` to `baseline` with Welch's interval, or None if a value is zero."""
    if not all(values) or not all(baseline):
        return None
    samples = list(map(math.log, values)), list(map(math.log, baseline))
    centre = fmean(samples[0]) - fmean(samples[1])
    if min(map(len, samples)) < 2:
        return Interval(_compute_exponential(centre))
    squared_errors = [variance(sample) / len(sample) for sample in samples]
    denominator = sum(
        squared_error**2 / (len(sample) - 1) for squared_error, sample in zip(squared_errors, samples, strict=True)
    )
    return _make_interval(centre, sum(squared_errors), sum(squared_errors) ** 2 / denominator if denominator else 1)


@cache
def compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the two-sided critical value of Student's t for `degrees_of_freedom`, n.

    With t = sqrt(n) tan(a), the density of a is proportional to cos(a) ** (n - 1).
    """
    angles = np.linspace(0, math.pi / 2, 4001)
    area = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(float(np.interp(CONFIDENCE * area[-1], area, angles[1:])))


def _make_interval(centre: float, squared_error: float, degrees_of_freedom: float) -> Interval:
    half_width = compute_t_critical_value(degrees_of_freedom) * math.sqrt(squared_error)
    if 2 * half_width > math.log(MAX_INTERVAL_FACTOR):
        return Interval(_compute_exponential(centre))
    return Interval(
        _compute_exponential(centre),
        _compute_exponential(centre - half_width),
        _compute_exponential(centre + half_width),
    )


def _compute_exponential(logarithm: float) -> float:
    """Return exp(`logarithm`), rounded to 9 significant digits."""
    return float(f"{math.exp(logarithm):.9g}")
