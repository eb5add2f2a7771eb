import pytest
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus
from partitioner.enforce.audit import audit_host
from partitioner.resources.vm.kinds import domain
from tests.support.agents import HELLO, LOOP, THREAD
from tests.support.hosts import make_partitioned_host
from tests.support.machines import make_machine
from tests.support.specs import get_codes, get_expected_values, make_realtime_vm, plan_spec


@pytest.fixture(scope="module")
def host(module_path):
    host, plan = make_partitioned_host(module_path)
    host.start_vm(plan, "plc")
    return host


@pytest.fixture
def audited(host, monkeypatch):
    def audit_with_hello(**changes):
        monkeypatch.setattr(domain, "read_agent_status", lambda *_: AgentStatus(True, hello=replace(HELLO, **changes)))
        return audit_host(host)

    return audit_with_hello


def test_tuned_guest_passes_audit_and_reports_tuning(audited):
    result = audited()
    (row,) = (setting for setting in result.settings if setting.key == "tuning:plc")
    assert (result.ok, get_codes(result), row.found) == (True, [], row.wanted)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"preempt_rt": False}, "kernel-not-rt"),
        ({"isolated": ""}, "guest-cmdline-not-active"),
        ({"nohz_full": "0-99999999999999"}, "guest-cmdline-not-active"),
        ({"irq_mask": "3"}, "guest-cmdline-not-active"),
        ({"loop": replace(LOOP, period_ns=250_000)}, "guest-cmdline-not-active"),
        ({"threads": (replace(THREAD, cpu=2**62),)}, "guest-cmdline-not-active"),
        ({"rt_runtime_us": "950000"}, "guest-rt-throttled"),
        ({"threads": (replace(THREAD, fair_runtime_ns="50000000"),)}, "guest-rt-throttled"),
        ({"idle_driver": "haltpoll"}, "guest-halt-polling"),
        ({"clocksource": "acpi_pm"}, "guest-clocksource"),
    ],
)
def test_guest_tuning_mismatch_fails_audit(audited, changes, code):
    result = audited(**changes)
    assert (result.ok, get_codes(result)) == (False, [code])


@pytest.mark.parametrize(("kernel", "found"), [("6.12.0-rt", ["guest-throttling-unknown"]), ("6.1.0-rt", [])])
def test_unreadable_fair_server_warns_if_kernel_has_one(audited, kernel, found):
    result = audited(kernel=kernel, threads=(replace(THREAD, fair_runtime_ns=""),))
    assert (result.ok, get_codes(result)) == (True, found)


def test_user_task_loop_is_not_compared_with_agent_loop():
    vms = {"plc": make_realtime_vm(loop={"wake": "own"})}
    assert list(get_expected_values(plan_spec(make_machine(4), vms))["tuning:plc"]) == [
        "isolated CPUs",
        "tickless CPUs",
        "IRQ mask",
    ]
