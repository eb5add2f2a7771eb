from pathlib import Path

import pytest

from partitioner.experiment import directory
from partitioner.experiment.design import parse_experiment
from partitioner.experiment.preflight import plan_arms
from partitioner.machine.load import load_machine
from partitioner.model.finding import Refused
from partitioner.system.paths import get_shipped_path
from tests.support.specs import get_codes, make_best_effort_vm, make_document, make_realtime_vm

MACHINE = load_machine(get_shipped_path("examples/machines/core-i7-13800hre.json"))
PORT = next(nic.name for nic in MACHINE.nics if not nic.default_route and not nic.uses)
USER_IMAGE = {"disk": "/dev/sdb"}
SHARED_PORT = {"nic": {"field": {"device": PORT}}}


def make_experiment(plc=USER_IMAGE, hmi=None, spec_keys=None, **keys):
    spec = make_document({"plc": make_realtime_vm(**plc), "hmi": make_best_effort_vm(**hmi or {})}, **spec_keys or {})
    return parse_experiment({"version": 1, "name": "test", "duration": "1s", "spec": spec, **keys}, Path("test.toml"))


def assert_refused_unless_allowed(message, **keys):
    with pytest.raises(Refused, match=message) as raised:
        plan_arms(make_experiment(**keys), MACHINE, None)
    assert get_codes(raised.value) == ["field-ports-not-allowed"]
    assert plan_arms(make_experiment(**keys, allow_field_ports=True), MACHINE, None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"spec_keys": SHARED_PORT}, "plc's.*nic.field"),
        ({"spec_keys": {"nic": {"field": {"device": PORT, "mode": "passthrough", "vm": "plc"}}}}, "plc's.*nic.field"),
        ({"spec_keys": SHARED_PORT, "plc": {}, "hmi": USER_IMAGE}, "hmi's.*nic.field"),
        ({"spec_keys": {"network": {"plant": {"vms": ["plc"], "mode": "bridge", "bridge": "br0"}}}}, "network.plant"),
        ({"plc": USER_IMAGE | {"usb": ["0403:6001"]}}, "0403:6001"),
        ({"variant": {"plain": {}, "wired": SHARED_PORT}}, "nic.field"),
    ],
)
def test_user_image_with_field_connection_is_refused(keys, message):
    assert_refused_unless_allowed(message, **keys)


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ('<serial type="dev"><source path="/dev/ttyS1"/></serial>', "/dev/ttyS1"),
        ('<interface type="bridge"><source bridge="br0"/></interface>', "<interface>"),
    ],
)
def test_template_with_field_connection_is_refused(tmp_path, device, message):
    template = tmp_path / "plc.xml"
    template.write_text(
        get_shipped_path("vm-templates/realtime.xml").read_text().replace("</devices>", f"{device}</devices>")
    )
    assert_refused_unless_allowed(message, plc=USER_IMAGE | {"template": str(template)})


@pytest.mark.parametrize(
    "keys",
    [
        {"spec_keys": {"network": {"cell": {"vms": ["plc", "hmi"]}}}},
        {"spec_keys": SHARED_PORT, "plc": {}},
        {"spec_keys": SHARED_PORT, "matrix": {"placement": "bare-metal"}},
        {"hmi": {"disk": "/dev/sdc", "usb": ["0403:6001"]}},
    ],
)
def test_experiment_without_field_connection_is_accepted(keys):
    assert len(plan_arms(make_experiment(**keys), MACHINE, None)) == 1


def test_allow_field_ports_does_not_prevent_resuming():
    before, after = (
        directory.build_manifest(make_experiment(allow_field_ports=value), MACHINE) for value in (False, True)
    )
    assert before == after
