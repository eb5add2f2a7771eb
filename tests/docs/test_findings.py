"""docs/findings.md and schemas/finding-codes.json list exactly the values of `FindingCode`."""

import re
from typing import get_args

from partitioner.model.codec import encode_json
from partitioner.model.finding_codes import FindingCode
from tests.support.data import PROJECT
from tests.support.golden import assert_golden

CODES = sorted(get_args(FindingCode.__value__))
ROW = re.compile(r"^\| (`[^|]+`) \| \S.* \|$", re.MULTILINE)


def test_findings_page_describes_every_code_exactly_once():
    first_cells = ROW.findall((PROJECT / "docs/findings.md").read_text())
    assert sorted(code for cell in first_cells for code in re.findall(r"`([^`]+)`", cell)) == CODES


def test_scenario_schema_accepts_exactly_the_finding_codes():
    schema = {"description": "The code of a finding.", "enum": CODES}
    assert_golden(PROJECT / "schemas/finding-codes.json", encode_json(schema))


def test_source_uses_every_code():
    paths = (path for path in (PROJECT / "partitioner").rglob("*.py") if path.name != "finding_codes.py")
    literals = {literal for path in paths for literal in re.findall(r'"([a-z0-9-]+)"', path.read_text())}
    assert [code for code in CODES if code not in literals] == []
