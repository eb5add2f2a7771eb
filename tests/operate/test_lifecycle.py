import pytest

from partitioner.enforce.audit import audit_host
from partitioner.system.paths import GUEST_KERNEL
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.support.hosts import make_partitioned_host, simulate_guests
from tests.support.kernel import POOL
from tests.support.specs import make_agentless_vms


@pytest.fixture
def host(tmp_path, monkeypatch):
    host, plan = make_partitioned_host(tmp_path, make_agentless_vms())
    host.plan = plan
    return simulate_guests(host, monkeypatch)


def test_plc_starts_first_and_stops_last(host, rtpart):
    assert rtpart("up", system=host).code == 0
    assert audit_host(host).ok
    assert "latency not measured" in rtpart("status", system=host).out
    assert rtpart("up", system=host).code == 0
    assert {vm["state"] for vm in rtpart("down", "--json", system=host).json["vms"].values()} == {"off"}
    assert host.events == ["start plc", "start hmi", "stop hmi", "stop plc"]
    assert audit_host(host).ok


def test_up_after_a_reboot_enforces_the_stored_plan_first(host, rtpart):
    host.boot_kernel(host.plan.kernel_args)
    assert rtpart("up", "plc", system=host).code == 0
    assert (host.read_text(POOL), host.events) == ("256", ["start plc"])


def test_no_vm_starts_without_its_huge_pages(host, rtpart):
    host.boot_kernel(host.plan.kernel_args)
    host.free_pages = 3
    result = rtpart("up", "--json", system=host)
    assert (result.code, result.codes[0], host.events, host.read_text(POOL)) == (1, "hugepages-short", [], "0")


def test_down_leaves_all_vms_running_when_hmi_ignores_shutdown(host, rtpart):
    rtpart("up", system=host)
    host.unresponsive_vms.add("hmi")
    result = rtpart("down", "--timeout", "1ms", "--json", system=host)
    assert (result.code, result.codes) == (1, ["vm-stop-timeout"])
    assert [connect_hypervisor(host).get_state(name) for name in ("plc", "hmi")] == ["running", "running"]
    assert rtpart("down", "hmi", "--force", system=host).code == 0
    assert [connect_hypervisor(host).get_state(name) for name in ("plc", "hmi")] == ["running", "off"]


def test_unknown_vm_is_refused_with_closest_name(host, rtpart):
    result = rtpart("up", "plx", "--json", system=host)
    assert (result.code, result.json["findings"][0]["remedy"], host.events) == (2, "did you mean `plc`?", [])


def test_up_never_downloads_the_built_in_guest(tmp_path, rtpart):
    host, _ = make_partitioned_host(tmp_path)
    host.remove_file(GUEST_KERNEL)
    result = rtpart("up", "--json", system=host)
    assert "rtpart guest-image" in result.json["findings"][0]["remedy"]
    assert connect_hypervisor(host).get_state("plc") == "off"


@pytest.mark.parametrize("command", ["up", "down", "status"])
def test_lifecycle_commands_are_refused_without_plan(rtpart, command):
    result = rtpart(command, "--json")
    assert (result.code, result.codes) == (2, ["not-applied"])
