import json

import msgspec
import pytest

from partitioner.machine.facts import Kernel, Machine
from partitioner.model.codec import encode_json
from partitioner.system.documents import check_document
from tests.support.data import PROJECT
from tests.support.golden import assert_golden
from tests.support.machines import build_example_machines


def test_shipped_schema_is_that_of_the_type():
    assert_golden(PROJECT / "schemas" / "machine.json", encode_json(msgspec.json.schema(Machine)))


@pytest.mark.parametrize("name", build_example_machines())
def test_shipped_example_equals_its_model_and_is_labelled(name):
    data = encode_json(build_example_machines()[name])
    assert_golden(PROJECT / "examples" / "machines" / f"{name}.json", data)
    assert json.loads(data)["modelled"]
    assert check_document(json.loads(data), "machine", name, "machine-invalid") == []


def test_kernel_releases_compare_as_numbers():
    assert [Kernel(release).at_least(6, 12) for release in ("6.9.0", "6.12.3-rt", "7.0", None)] == [
        False,
        True,
        True,
        None,
    ]
