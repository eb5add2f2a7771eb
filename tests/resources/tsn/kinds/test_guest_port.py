import subprocess

import pytest
from msgspec import json
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus, GuestQdisc, GuestQdiscs
from partitioner.enforce.check import check_guest_ports
from partitioner.enforce.registry import get_kind
from partitioner.resources.common.kind import Scope
from partitioner.resources.tsn.kinds import guest_port
from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, format_tc_arguments
from partitioner.system.paths import AGENT, get_shipped_path
from tests.support.kernel import ModelHost
from tests.support.namespaces import needs_namespaces
from tests.support.ports import (
    PASSTHROUGH,
    make_port_arguments,
    make_port_machine,
    make_shaped_stream,
    make_stream,
    plan_port,
)
from tests.support.specs import get_codes, plan_spec

PLAN = plan_port(streams=[make_stream(launch_time=True)], **PASSTHROUGH)
INSTALLED = tuple(
    GuestQdisc("field", qdisc.kind, qdisc.handle, qdisc.parent, **qdisc.options)
    for qdisc in build_qdisc_tree(PLAN.nics["field"])
)
TAPRIO, ETF = INSTALLED


@pytest.fixture
def make_scope(monkeypatch, tmp_path):
    def build_scope(qdiscs=INSTALLED, plan=PLAN, pid=1, has_interrupts=True, is_silent=False):
        host = ModelHost(tmp_path, make_port_machine())
        if has_interrupts:
            host.ports.add_irqs(plan.nics["field"].pci_address, ["vfio-msix[0]"])
        monkeypatch.setattr(guest_port, "read_qemu_pid", lambda *_: pid)
        monkeypatch.setattr(guest_port, "read_agent_status", lambda *_: AgentStatus(True, is_silent, qdiscs=qdiscs))
        return Scope(host, plan, "")

    return build_scope


def check_port(scope):
    return get_kind("guest-port").check_state(
        scope, next(setting for setting in scope.plan.settings if setting.kind == "guest-port")
    )


def test_planned_qdiscs_pass_beside_those_of_other_interfaces(make_scope):
    result = check_port(make_scope((GuestQdisc("eth0", "htb", 1 << 16, 2**32 - 1), ETF, TAPRIO)))
    assert (result.state, result.found) == ("ok", "taprio offloaded, etf offloaded")


@pytest.mark.parametrize(
    "qdiscs",
    [
        (),
        (TAPRIO,),
        (replace(TAPRIO, gates=[[15, 250_000]]), ETF),
        (replace(TAPRIO, base_ns=TAPRIO.base_ns + 1000), ETF),
        (replace(TAPRIO, flags=None, clockid=11), ETF),
        (replace(TAPRIO, max_sdu=[[0, 100]]), ETF),
        (TAPRIO, replace(ETF, delta=1)),
        (replace(TAPRIO, device="eth0"), replace(ETF, device="eth0")),
    ],
)
def test_missing_or_changed_qdiscs_fail_the_audit_and_up(make_scope, qdiscs):
    scope = make_scope(qdiscs)
    assert check_port(scope).state == "drift"
    assert {finding.code for finding in check_guest_ports(scope, ["plc"])} == {"drift"}
    assert not list(check_guest_ports(scope, ["hmi"]))


@pytest.mark.parametrize("status", [{"qdiscs": None}, {"is_silent": True}])
def test_state_is_unknown_when_the_agent_reports_no_qdiscs(make_scope, status):
    assert check_port(make_scope(**status)).state == "unknown"


def test_stopped_guest_passes(make_scope):
    assert check_port(make_scope((), pid=None, has_interrupts=False)).state == "ok"


@pytest.mark.parametrize(("streams", "expected_state"), [([make_stream(launch_time=True)], "drift"), ([], "ok")])
def test_running_guest_without_interrupts_is_an_error_only_with_planned_qdiscs(make_scope, streams, expected_state):
    result = check_port(make_scope(plan=plan_port(streams=streams, **PASSTHROUGH), has_interrupts=False))
    assert (result.state, get_codes(result)) == (expected_state, ["guest-port-down"])


def test_gates_of_a_guest_without_an_agent_are_not_enforced(make_scope):
    arguments = make_port_arguments(**PASSTHROUGH)
    arguments["vms"]["plc"] |= {"agent": False}
    result = check_port(make_scope(plan=plan_spec(make_port_machine(), **arguments)))
    assert (result.state, get_codes(result)) == ("not-enforced", ["guest-port-unchecked"])


def test_software_schedule_that_stays_pending_is_stale(make_scope, monkeypatch):
    monkeypatch.setattr(guest_port, "_FIRST_CYCLE_TIMEOUT_S", 0)
    plan = plan_port(offload=False, **PASSTHROUGH)
    (root,) = build_qdisc_tree(plan.nics["field"])
    pending = GuestQdisc("field", root.kind, root.handle, root.parent, pending=True, **root.options)
    assert get_codes(check_port(make_scope((pending,), plan))) == ["schedule-stale"]


@pytest.mark.slow
@needs_namespaces
def test_agent_reads_the_planned_qdiscs_from_a_real_kernel(make_scope):
    streams = [make_stream(period="1ms", launch_time=True), make_shaped_stream(vm="plc")]
    plan = plan_port(plc={"cores": 2}, offload=False, streams=streams, **PASSTHROUGH)
    root, *children = build_qdisc_tree(plan.nics["field"])
    commands = [
        "ip link add name field numtxqueues 4 type veth peer name far && ip link set field up && ip link set far up",
        *(f"tc qdisc replace dev field {format_tc_arguments(qdisc)}" for qdisc in (root, *children, root)),
        f"sleep 0.1; {get_shipped_path(AGENT)} qdiscs",
    ]
    result = subprocess.run(["unshare", "--net", "sh", "-ec", "\n".join(commands)], capture_output=True, timeout=30)
    if b"qdisc kind is unknown" in result.stderr:
        pytest.skip("this kernel does not support taprio, etf or cbs")
    assert result.returncode == 0, result.stderr
    reported = json.decode(result.stdout, type=dict[str, GuestQdiscs])["qdiscs"]
    assert check_port(make_scope(reported, plan)).findings == ()
