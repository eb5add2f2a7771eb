import pytest

from partitioner.report.published import INTEL


@pytest.mark.parametrize(
    ("brand", "expected"),
    [
        ("13th Gen Intel(R) Core(TM) i7-13800HRE", [11_000]),
        ("Intel(R) Xeon(R) D-2896TER CPU @ 2.00GHz", [6000]),
        ("Intel Atom(R) x6427FE Processor @ 1.90GHz", [14_000]),
        ("Intel(R) Core(TM) i9-14900K", []),
        (None, []),
    ],
)
def test_published_result_matches_only_complete_model_name(brand, expected):
    assert [result.cyclictest.max for result in INTEL.results if result.matches_brand(brand)] == expected
