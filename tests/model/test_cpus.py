import pytest
from hypothesis import given
from hypothesis import strategies as st

from partitioner.model.cpus import format_cpus, format_mask, parse_cpus, parse_mask


@given(st.frozensets(st.integers(0, 600)))
def test_lists_and_masks_round_trip(cpus):
    assert parse_cpus(format_cpus(cpus)) == parse_mask(format_mask(cpus)) == cpus


def test_notations_are_the_kernels():
    assert format_cpus({0, 1, 2, 5, 7, 8}) == "0-2,5,7-8"
    assert format_mask({0, 33}) == "2,00000001"
    assert parse_cpus(" 0 - 2, 5 n", last=9) == {0, 1, 2, 5, 9}


@pytest.mark.parametrize("text", ["2,4-6", "2 4 5 6", "4\xa0\u2013\xa06,\u202f2,", "2,6,4\u22126", "2,4-5,4-6"])
def test_spellings_of_one_list_are_equal(text):
    assert parse_cpus(text) == {2, 4, 5, 6}


def test_parse_cpus_time_is_linear_in_list_length():
    assert parse_cpus("0-8191," * 20_000 + " " * 10**6) == set(range(8192))


@pytest.mark.parametrize("text", ["", "-1", "1_0", "٣", "f" * 2049], ids=range(5))
def test_parse_mask_refuses_invalid_text(text):
    with pytest.raises(ValueError, match="not a hexadecimal mask"):
        parse_mask(text)


@given(st.text("0123456789-, Nx\n٣", max_size=12))
def test_any_text_gives_cpus_or_a_value_error(text):
    try:
        assert all(0 <= cpu < 8192 for cpu in parse_cpus(text, last=7))
    except ValueError as exception:
        assert str(exception)
