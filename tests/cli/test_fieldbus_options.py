import pytest

BUS = "--bare-metal --fieldbus controller --port near"


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--fieldbus device --port near", "--bare-metal"),
        ("--bare-metal --socket xdp", "both --fieldbus and --port"),
        ("--bare-metal --fieldbus device --port a-name-that-is-too-long", "--port"),
        (f"{BUS} --frame 64B", "--frame"),
        (f"{BUS} --priority 5", "--vlan"),
        (f"{BUS} --trigger frame --wake spin", "spin"),
        ("--bare-metal --fieldbus device --port near --trigger frame", "controller"),
    ],
)
def test_invalid_fieldbus_options_are_refused_before_measuring(rtpart, tmp_path, options, expected_text):
    result = rtpart("measure", "--out", tmp_path / "run", *options.split(), "--json")
    assert result.code == 2
    assert expected_text in result.json["findings"][0]["message"]
    assert not (tmp_path / "run").exists()
