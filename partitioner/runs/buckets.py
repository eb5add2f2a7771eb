"""Log-linear buckets of nanoseconds: exact below 256, and at most 1/128 of their value wide above."""

import numpy as np
from numpy.typing import NDArray

from partitioner.runs.histogram import Histogram

Values = NDArray[np.int64]

_PER_OCTAVE = 128
BUCKETS = 46 * _PER_OCTAVE


def count_buckets(values: Values) -> Values:
    """Return the number of `values` in each bucket. Each value must be between 0 and LARGEST."""
    shift = np.maximum(np.frexp(values.astype(np.float64))[1] - 8, 0).astype(np.int64)
    return np.bincount(shift * _PER_OCTAVE + (values >> shift), minlength=BUCKETS)


def make_histogram(counts: Values) -> Histogram:
    used = np.flatnonzero(counts)
    shift = np.maximum(used // _PER_OCTAVE - 1, 0)
    upper = ((used - shift * _PER_OCTAVE + 1) << shift) - 1
    return Histogram(tuple(upper.tolist()), tuple(counts[used].tolist()))
