import pytest

from partitioner.system.notation import MAX_DEPTH, TooDeep, parse_text

NESTED = {
    "JSON lists": lambda depth: ("[" * depth + "]" * depth, True),
    "JSON tables": lambda depth: ('{"a":' * depth + "1" + "}" * depth, True),
    "TOML lists": lambda depth: ("a=" + "[" * (depth - 1) + "]" * (depth - 1), False),
    "dotted key": lambda depth: (".".join("a" * depth) + "=1", False),
    "quoted header": lambda depth: ("[" + " .\xa0".join(['"a"'] * (depth - 1)) + "]", False),
    "inline key": lambda depth: ("a={b=1," + ".".join(["'a'"] * (depth - 1)) + "=1}", False),
}


@pytest.mark.parametrize("nested", NESTED.values(), ids=NESTED)
def test_nesting_beyond_limit_is_refused(nested):
    assert parse_text(*nested(MAX_DEPTH))
    for depth in (MAX_DEPTH + 1, 30_000):
        with pytest.raises(TooDeep, match="limit of 32 levels"):
            parse_text(*nested(depth))


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_no_break_space_is_normalized_outside_strings(quote):
    text = f"# it's\na\xa0=\xa0{quote}x\xa0#y{quote}\xa0# \"\n\u202fb = {quote}\xa0{quote}"
    assert parse_text(text, False) == {"a": "x\xa0#y", "b": "\xa0"}


def test_json_accepts_surrogate_pairs_and_refuses_lone_surrogates():
    assert parse_text('{"a\\"":\xa0"\\ud83d\\ude00\xa0"}', True) == {'a"': "\U0001f600\xa0"}
    with pytest.raises(ValueError, match="surrogates"):
        parse_text('{"\\ud83d": 1}', True)
