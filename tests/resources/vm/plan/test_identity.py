from msgspec.structs import replace

from partitioner.model.domain_devices import list_mac_addresses
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, write_template
from tests.support.specs import get_codes, get_plan_errors, make_best_effort_vm, plan_spec

UUID = "11111111-2222-3333-4444-555555555555"
NAMED = f"<uuid>{UUID}</uuid><sysinfo type='smbios'><system><entry name='uuid'>{UUID}</entry></system></sysinfo>"
PORTS = "<interface type='user'><mac address='52:54:00:AA:00:01'/></interface><interface type='user'/>"
ONE, TWO = (replace(DOMAIN_MACHINE, identity=name) for name in ("one", "two"))


def list_identifiers(result):
    trees = map(parse_domain, get_domain_xml(result).values())
    return [mark for tree in trees for mark in (tree.findtext("uuid"), *list_mac_addresses(tree))]


def test_uuids_and_macs_are_stable_and_differ_between_machines_and_vms():
    network = {name: {"vms": ["plc", "hmi"]} for name in ("a", "b")}
    first = plan_spec(ONE, network=network)
    assert list_identifiers(first) == list_identifiers(plan_spec(ONE, network=network))
    assert len({*list_identifiers(first), *list_identifiers(plan_spec(TWO, previous=first, network=network))}) == 12


def test_template_identity_is_kept_and_missing_macs_are_stable(tmp_path):
    vm = make_best_effort_vm(template=write_template(tmp_path, PORTS, NAMED))
    one, again, two = (plan_spec(machine, {"vm": vm}) for machine in (ONE, ONE, TWO))
    assert (list_identifiers(one) == list_identifiers(again), len(list_identifiers(one)), get_codes(one)) == (
        True,
        3,
        ["template-identity"],
    )
    assert set(list_identifiers(one)) & set(list_identifiers(two)) == {UUID, "52:54:00:aa:00:01"}


def test_identity_key_derives_template_identity_from_machine(tmp_path):
    vm = make_best_effort_vm(template=write_template(tmp_path, PORTS, NAMED), identity="box")
    assert not set(list_identifiers(plan_spec(ONE, {"vm": vm}))) & set(list_identifiers(plan_spec(TWO, {"vm": vm})))
    domain = define_planned_domain(vm, ONE)
    assert domain.findtext("sysinfo/system/entry") == domain.findtext("uuid") != UUID


def test_identity_shared_by_two_vms_is_refused(tmp_path):
    vm = make_best_effort_vm(template=write_template(tmp_path, PORTS, NAMED))
    assert "guest-identity-shared" in get_plan_errors(ONE, {"a": vm, "b": vm})
    assert plan_spec(ONE, {"a": vm, "b": vm | {"identity": "box"}})
