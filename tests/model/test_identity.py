import pytest
from msgspec.structs import replace

from partitioner.model.identity import remove_identity
from partitioner.planning.planner import make_plan
from partitioner.spec.load import load_spec
from partitioner.system.paths import get_shipped_path
from tests.support.machines import build_example_machines


def list_expected_values(example, identity):
    machine = replace(build_example_machines()["core-i7-13800hre"], identity=identity)
    return [
        str(setting.wanted)
        for setting in make_plan(load_spec(get_shipped_path(f"examples/{example}.toml")), machine).settings
    ]


@pytest.mark.parametrize("example", ["press-line", "tsn"])
def test_settings_of_two_machines_differ_only_in_identity(example):
    one, two = list_expected_values(example, "one"), list_expected_values(example, "two")
    assert one != two
    assert list(map(remove_identity, one)) == list(map(remove_identity, two))


@pytest.mark.parametrize("text", ["00:1b:21:aa:bb:cc", "01:80:c2:00:00:0e", "0000:03:00.0", "text 0123456789abcdef"])
def test_remove_identity_preserves_user_and_vendor_values(text):
    assert remove_identity(text) == text
