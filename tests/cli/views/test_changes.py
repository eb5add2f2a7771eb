"""The summary of `apply` and `undo`."""

import re
from collections import Counter

import pytest

from partitioner.enforce.journal import read_current_plan
from partitioner.spec.load import load_spec
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.specs import write_spec


def parse_changes(output, verb):
    """Return the total after `verb`, and the (resource, value) rows below it."""
    total, rows = re.search(rf"^{verb} (\d+) settings?\n((?:  .*\n)+)", output, re.MULTILINE).groups()
    return int(total), [tuple(row.split(maxsplit=1)) for row in rows.splitlines()]


@pytest.fixture
def run_apply_and_undo(rtpart, tmp_path):
    """Run both commands with the same options on a new host. Return the resource of each key, and both results."""

    def run_commands(*options):
        directory = tmp_path / "".join(("host", *options))
        directory.mkdir()
        spec_path = write_spec(directory)
        host = boot_for_spec(ModelHost(directory / "root"), load_spec(spec_path))
        applied = rtpart("apply", spec_path, *options, system=host)
        resources = {setting.key: setting.resource for setting in read_current_plan(host).settings}
        return {"boot:entry": "startup"} | resources, applied, rtpart("undo", *options, system=host)

    return run_commands


def test_apply_and_undo_count_changed_settings_by_resource(run_apply_and_undo):
    resources, *json_results = run_apply_and_undo("--json")
    _, *results = run_apply_and_undo()
    for verb, field, json_result, result in zip(
        ("set", "restored"), ("written", "restored"), json_results, results, strict=True
    ):
        keys = json_result.json[field]
        total, rows = parse_changes(result.out, verb)
        assert total == len(keys) > len(rows) > 1
        assert {resource: int(count) for resource, count in rows} == Counter(resources[key] for key in keys)
    assert results[0].out.endswith("generation 1 is applied\n")


def test_apply_and_undo_list_keys_with_verbose(run_apply_and_undo):
    resources, applied, undone = run_apply_and_undo("--json")
    _, *results = run_apply_and_undo("--verbose")
    expected = {"set": applied.json["written"], "restored": undone.json["restored"]}
    for (verb, keys), result in zip(expected.items(), results, strict=True):
        assert sorted(parse_changes(result.out, verb)[1]) == sorted((resources[key], key) for key in keys)


def test_undo_reports_nothing_to_restore_on_unpartitioned_host(rtpart, tmp_path):
    host = boot_for_spec(ModelHost(tmp_path / "root"), load_spec(write_spec(tmp_path)))
    rtpart("undo", system=host)
    assert rtpart("undo", system=host).out == "nothing to restore\n"
