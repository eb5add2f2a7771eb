import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from partitioner.runs.buckets import BUCKETS, count_buckets, make_histogram
from partitioner.runs.histogram import LARGEST


@given(st.lists(st.integers(0, LARGEST) | st.integers(0, 1000), min_size=1))
@example([0, 255, 256, 257, 511, 512, LARGEST])
def test_bucket_rounds_every_rank_up_by_under_one_percent(values):
    counts = count_buckets(np.array(values, np.int64))
    histogram = make_histogram(counts)
    assert len(counts) == BUCKETS
    assert histogram.total == len(values)
    for rank, value in enumerate(sorted(values), 1):
        assert value <= histogram.get_value_at_rank(rank) <= value + value // 128
