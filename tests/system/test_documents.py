import pytest

from partitioner.system.documents import MAX_FINDINGS, check_document
from tests.support.specs import make_document


@pytest.mark.parametrize(
    ("schema", "key_path", "make_keys"),
    [
        ("scenario", "step", lambda count: {"spec": "x", "step": [{"do": "apply"}] * count}),
        ("experiment", "matrix.reads", lambda count: {"name": "x", "duration": "1s", "matrix": {"reads": [1] * count}}),
    ],
)
def test_list_over_limit_is_refused_with_limit(schema, key_path, make_keys):
    assert check_document({"version": 1} | make_keys(1000), schema, "file", "bad") == []
    (finding,) = check_document({"version": 1} | make_keys(1001), schema, "file", "bad")
    assert (finding.message, finding.remedy) == (
        f"file: {key_path} has 1,001 entries, and the limit is 1,000",
        "keep to 1,000",
    )


def test_finding_count_is_limited():
    assert len(check_document(make_document(optional=list(range(10_000))), "spec", "file", "bad")) == MAX_FINDINGS
