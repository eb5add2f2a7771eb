import json

import msgspec

from partitioner.lab import junit, results
from partitioner.model.codec import encode_json
from partitioner.system.documents import check_document
from tests.support.data import PROJECT
from tests.support.golden import assert_golden

# From a real run of three scenarios. It is a fixture of format version 1, so it is never regenerated.
STORED = PROJECT / "tests/golden/lab/result-1.json"


def test_schema_matches_the_result_types():
    assert_golden(PROJECT / "schemas/lab-result.json", encode_json(results.make_schema()))


def test_stored_result_decodes_completely_and_renders_the_same_junit(tmp_path):
    stored = json.loads(STORED.read_bytes())
    read = msgspec.convert(stored, results.Results)
    assert json.loads(encode_json(read)) == stored
    assert check_document(stored, "lab-result", STORED, "invalid") == []
    assert_golden(STORED.with_name("junit.xml"), junit.render_junit(read, tmp_path))
