import pytest

from partitioner.model.address import Address, parse_address

GOOD = {
    "9100": "127.0.0.1:9100",
    ":9100": "127.0.0.1:9100",
    " LocalHost:9100 ": "127.0.0.1:9100",
    "192.0.2.7": "192.0.2.7:9787",
    "0.0.0.0:80": "0.0.0.0:80",
    "[2001:DB8::0:1]:81": "[2001:db8::1]:81",
    "[::]": "[::]:9787",
}


@pytest.mark.parametrize("text", GOOD)
def test_address_defaults_to_loopback(text):
    assert str(parse_address(text)) == GOOD[text]
    assert parse_address(GOOD[text]) == parse_address(text)
    assert str(Address()) == "127.0.0.1:9787"


@pytest.mark.parametrize("text", ["", "0", "65536", "box:80", "::1", "1.2.3:80", "*:80", "80\nUser=x", "9" * 5000])
def test_parse_address_refuses_invalid_host_or_port(text):
    with pytest.raises(ValueError, match=r"address|port"):
        parse_address(text)
