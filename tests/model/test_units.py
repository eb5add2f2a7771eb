import pytest

from partitioner.model.units import (
    format_size,
    format_time,
    parse_frequency,
    parse_percent,
    parse_rate,
    parse_size,
    parse_time,
    parse_ways,
)


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (parse_size, ["1GiB", "1G", "1 gb", "1024 MiB", "1Gi", " 1.0GiB "], 1 << 30),
        (parse_time, ["250us", "250 µs", "250μs", "0.25ms", ".25 MS", "250000ns"], 250_000),
        (parse_frequency, ["3.1GHz", "3100 MHz", "3.1 ghz"], 3_100_000),
        (parse_size, ["1\xa0GiB", "1\u202fG", "\t1 GByte", "1073741824 bytes"], 1 << 30),
        (parse_time, ["250\u2009µS", "250 \u039cS", "250\u33b2", "250 µsec", "250 Microseconds", "0.250ms"], 250_000),
        (parse_time, ["7d", "7 days", "168 Hours", "10080 mins", "604800 secs"], 604_800 * 10**9),
        (parse_frequency, ["3.100GHz", "3.1\u3393", "3100000kHz"], 3_100_000),
        (parse_rate, ["100Mb/s", "100 MBit/s", "100mbps", "0.1 Gbit"], 10**8),
        (parse_percent, ["12.5%", " 12.50\xa0% ", "12.5\uff05", "12.50009%"], 125_000),
        (parse_ways, ["6 ways", "6WAYS", "6\xa0way", "6.0 ways"], 6),
    ],
)
def test_spellings_of_one_quantity_are_equal(parse, texts, value):
    assert {parse(text) for text in texts} == {value}


@pytest.mark.parametrize(
    "text", ["", "GiB", "12", "-1GiB", "1e3MiB", "1,5GiB", "1GiB 2MiB", "5 parsecs", "9" * 99 + "B"]
)
def test_parse_size_refuses_invalid_text(text):
    with pytest.raises(ValueError, match=r"unit|comma"):
        parse_size(text)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_size, "1,024 MiB", "comma .* is ambiguous"),
        (parse_size, "1.024 MiB", "point .* is ambiguous: write 1024MiB"),
        (parse_time, "1.000us", "point .* is ambiguous: write 1000us or 1us"),
        (parse_time, "15.620 ms", "point .* is ambiguous: write 15620ms or 15.62ms"),
        (parse_rate, "2.500 Mb/s", "point .* is ambiguous: write 2500Mb/s or 2.5Mb/s"),
        (parse_frequency, "2.400MHz", "point .* is ambiguous"),
        (parse_size, "1.500MiB", "point .* is ambiguous"),
        (parse_size, "1.000B", "point .* is ambiguous: write 1000B"),
        (parse_time, "1.500ns", "point .* is ambiguous"),
        (parse_time, "10²us", "unknown unit"),
        (parse_time, "250\u200bus", r"u200bus' has an unknown unit"),
        (parse_time, "1h30m", "not one number"),
        (parse_time, "999999999d", "too large"),
        (parse_rate, "100 MB/S", "may mean bytes"),
        (parse_percent, "12,5%", "comma"),
        (parse_percent, "101%", "up to 100"),
        (parse_ways, "1.5 ways", "whole number"),
        pytest.param(parse_time, "1" + " " * 10**6 + "us?!.", r"^'1 {59}\.\.\.' is not", id="long"),
    ],
)
def test_ambiguous_quantity_is_refused_with_reason(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_quantities_print_in_the_unit_that_fits():
    assert [format_size(0), format_size(1536 << 20), format_time(250_000)] == ["0 B", "1.5 GiB", "250 us"]


def test_three_decimals_without_trailing_zero_are_a_fraction():
    assert (parse_time("15.625us"), parse_size("1.125MiB")) == (15_625, 1_179_648)
