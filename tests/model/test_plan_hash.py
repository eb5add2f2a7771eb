import hashlib
import json
from pathlib import Path

from msgspec.structs import replace

from partitioner.model.codec import compute_digest, decode_json, encode_json
from partitioner.model.finding import make_note
from partitioner.model.plan import Plan
from partitioner.model.plan_hash import hash_plan, is_same_plan
from partitioner.planning.planner import make_plan
from tests.support.machines import make_machine
from tests.support.specs import make_spec

V1_RUN = Path(__file__).parents[1] / "formats/v1/run"


def replace_first_setting(original, **changes):
    return replace(original, settings=(replace(original.settings[0], **changes), *original.settings[1:]))


def replace_plan_prose(original):
    return replace(replace_first_setting(original, why="Reworded."), findings=(make_note("new", "message", "remedy"),))


def test_hash_ignores_prose_and_serialisation():
    original = make_plan(make_spec(), make_machine(4))
    assert (
        hash_plan(replace_plan_prose(original))
        == hash_plan(decode_json(encode_json(original), Plan))
        == hash_plan(original)
    )


def test_hash_covers_everything_that_is_enforced():
    original = make_plan(make_spec(), make_machine(4))
    changes = ({"enforced": False}, {"required": False}, {"wanted": "other"}, {"key": "other"})
    variants = [original, replace(original, failed_audit="alarm"), make_plan(make_spec(), make_machine(6))]
    variants += [replace_first_setting(original, **change) for change in changes]
    assert len({hash_plan(variant) for variant in variants}) == len(variants)


def test_hash_ignores_new_field_with_default_value():
    class ExtendedPlan(Plan, frozen=True, kw_only=True):
        extension: tuple[int, ...] = ()

    original = make_plan(make_spec(), make_machine(4))
    assert hash_plan(decode_json(encode_json(original), ExtendedPlan)) == hash_plan(original)


def test_legacy_hash_matches_only_the_plan_of_its_run():
    content = (V1_RUN / "plan.json").read_bytes()
    stored_hash, original = json.loads((V1_RUN / "box.json").read_bytes())["plan_hash"], decode_json(content, Plan)
    assert is_same_plan(stored_hash, replace_plan_prose(original), content)
    assert is_same_plan(compute_digest(original), original)
    assert not is_same_plan(stored_hash, replace_first_setting(original, enforced=False), content)
    assert not is_same_plan("0" * 16, original, content)
    assert not is_same_plan(hashlib.sha256(b"{").hexdigest()[:16], original, b"{")
