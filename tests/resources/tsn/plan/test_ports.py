import pytest
from msgspec.structs import replace

from partitioner.machine.facts import Nic
from partitioner.model.codec import encode_json
from partitioner.resources.common.addresses import derive_mac_address
from tests.support.machines import make_i226, make_kernel, make_machine
from tests.support.ports import (
    PASSTHROUGH,
    get_port_errors,
    make_port_arguments,
    make_port_machine,
    make_stream,
    plan_port,
)
from tests.support.specs import get_codes, get_plan_errors, plan_spec

DEFAULT_ROUTE = {"uses": ("carries the host's default route",), "default_route": True}


def test_port_is_found_by_interface_or_pci_address():
    assert len({encode_json(plan_port(device=device)) for device in ("enp3s0", "0000:03:00.0", "03:00.0")}) == 1
    assert get_port_errors(device="eth9")["nic-unknown"].remedy == "name one of: enp3s0"


@pytest.mark.parametrize("keys", [{}, PASSTHROUGH | {"streams": []}])
@pytest.mark.parametrize("node", [0, 1])
def test_vm_with_stream_or_port_is_placed_on_its_node(keys, node):
    assert plan_port(make_machine(6, sockets=2, nics=[make_i226(node=node)]), **keys).vms["plc"].nodes == {node}


@pytest.mark.parametrize(("keys", "limitation"), [({}, "launch times"), (PASSTHROUGH, "PTM")])
def test_plan_reports_limitations_of_mode(keys, limitation):
    assert limitation in next(finding.message for finding in plan_port(**keys).findings if finding.code == "nic-mode")


@pytest.mark.parametrize("keys", [{}, PASSTHROUGH])
@pytest.mark.parametrize("facts", [DEFAULT_ROUTE, {"uses": ("is under br0",), "master": "br0"}])
def test_management_port_is_refused(keys, facts):
    assert "nic-is-management" in get_port_errors(make_port_machine(replace(make_i226(), **facts)), **keys)


def test_port_used_by_host_can_be_shared_but_not_passed_through():
    used = make_port_machine(replace(make_i226(), uses=("is under enp3s0.7",)))
    assert plan_port(used).nics
    assert "enp3s0.7" in get_port_errors(used, **PASSTHROUGH)["nic-is-management"].message
    assert plan_port(make_port_machine(replace(make_i226(), **DEFAULT_ROUTE)), allow_management=True).nics


@pytest.mark.parametrize("keys", [{"streams": [make_stream(vm="hmi")]}, {"attach": ["hmi"]}])
def test_passthrough_together_with_host_queues_is_refused(keys):
    assert "nic-ownership-conflict" in get_port_errors(**PASSTHROUGH, **keys)


def test_two_tables_for_one_port_are_refused():
    twice = make_port_arguments(**PASSTHROUGH)
    twice["nic"]["other"] = {"device": "03:00.0"}
    assert "nic-ownership-conflict" in get_plan_errors(make_port_machine(), **twice)


def test_igb_is_scheduled_in_software_with_warning():
    igb = make_port_machine(replace(make_i226(), driver="igb", pci_id="8086:10c9"))
    plan = plan_port(igb)
    assert (plan.nics["field"].offload, "schedule-in-software" in get_codes(plan)) == (False, True)
    assert "offload-unavailable" in get_port_errors(igb, offload=True)
    assert "schedule-in-software" not in get_codes(plan_port())


def test_non_tsn_nic_model_is_a_warning():
    assert "nic-not-tsn" in get_codes(plan_port(make_port_machine(replace(make_i226(), pci_id="8086:125c"))))


def test_stream_is_refused_on_single_queue_port():
    assert (
        "the port has 1"
        in get_port_errors(make_port_machine(Nic("enp3s0", "r8169", tx_queues=1)))["schedule-infeasible"].message
    )


@pytest.mark.parametrize("nic", [Nic("enp3s0", "igc"), replace(make_i226(), driver="ice")])
def test_passthrough_is_refused_if_guest_cannot_use_port(nic):
    assert "nic-unsupported" in get_port_errors(make_port_machine(nic), **PASSTHROUGH)


def test_preemption_is_refused_on_old_kernel_unless_optional():
    assert "preemption-unavailable" in get_port_errors(preemption=True)
    plan = plan_spec(make_port_machine(), optional=["preemption"], **make_port_arguments(preemption=True))
    assert [setting.key for setting in plan.settings if not setting.enforced] == ["nic:enp3s0:preemption"]
    assert plan_port(make_port_machine(kernel=make_kernel("6.18.0-rt-amd64")), preemption=True).nics["field"].preemption


def test_kernel_without_taprio_is_refused():
    kernel = replace(make_kernel(), features=make_kernel().features | {"NET_SCH_TAPRIO": False})
    assert "NET_SCH_TAPRIO" in get_port_errors(make_port_machine(kernel=kernel))["kernel-feature-missing"].message


def test_derived_mac_is_stable_and_differs_between_machines_vms_and_networks():
    one, other = make_port_machine(identity="one"), make_port_machine(identity="other")
    macs = [
        derive_mac_address(*arguments)
        for arguments in ((one, "a", "n"), (other, "a", "n"), (one, "b", "n"), (one, "a", "m"))
    ]
    assert len(set(macs)) == 4
    assert macs[0] == "52:60:5d:ed:fe:52"
