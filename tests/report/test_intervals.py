import numpy as np
import pytest

from partitioner.report.intervals import Interval, compute_t_critical_value, estimate_mean, estimate_ratio


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (1000, 1.962)]
)
def test_critical_values_match_published_tables(degrees_of_freedom, expected):
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(expected, abs=0.001)


def test_interval_is_centred_on_geometric_mean():
    statistics = estimate_mean([50, 100, 200])
    factor = 2 ** (4.3027 / 3**0.5)
    assert (statistics.value, statistics.low, statistics.high) == pytest.approx(
        (100, 100 / factor, 100 * factor), rel=0.001
    )


def test_interval_wider_than_a_factor_of_100_is_omitted():
    assert (estimate_mean([10, 1000]), estimate_ratio([10, 1000], [50, 50])) == (Interval(100), Interval(2))


def test_interval_is_omitted_for_single_run_or_zero():
    assert (estimate_mean([7]), estimate_mean([0, 2])) == (Interval(7), Interval(1))
    assert (estimate_ratio([6], [2, 2]), estimate_ratio([6, 6], [0, 2])) == (Interval(3), None)


def test_intervals_cover_true_value_95_percent_with_unequal_variances():
    random = np.random.default_rng(1)
    means = [estimate_mean(random.lognormal(np.log(50), 0.4, 4)) for _ in range(500)]
    ratios = [estimate_ratio(random.lognormal(np.log(3), 0.6, 5), random.lognormal(0, 0.1, 3)) for _ in range(500)]
    assert np.mean([interval.low <= 50 <= interval.high for interval in means]) == pytest.approx(0.95, abs=0.025)
    assert np.mean([interval.low <= 3 <= interval.high for interval in ratios]) == pytest.approx(0.95, abs=0.025)
