"""Idle limits and frequency floors of the housekeeping CPUs that handle a real-time VM's I/O."""

import re

import pytest
from msgspec.structs import replace

from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from tests.support.machines import make_i226, make_machine
from tests.support.processor import make_tcc_machine, make_tuned_host
from tests.support.specs import (
    get_codes,
    get_expected_values,
    make_best_effort_vm,
    make_realtime_vm,
    make_spec,
    plan_spec,
)

MACHINE = make_tcc_machine(machine=make_machine(6, smt=True, nics=[make_i226()]))
BASE_KHZ = 1_900_000


def make_nics(*vm_names):
    streams = [
        {"vm": name, "period": "1ms", "frame": "128B", "vlan": 100 + index, "priority": 5 - index}
        for index, name in enumerate(vm_names)
    ]
    return {"field": {"device": "enp3s0", "ptp": {}, "streams": streams}}


def get_host_idle_limits(result):
    limits = {int(re.search(r"cpu(\d+)", s.key)[1]): s.wanted for s in result.settings if s.resource == "idle"}
    return {cpu: limit for cpu, limit in limits.items() if cpu in result.host.cpus}


def get_host_minimums(result):
    policies = {cpu: get_expected_values(result).get(f"cpufreq:cpu{cpu}") for cpu in result.host.cpus}
    return {cpu: policy["min_khz"] for cpu, policy in policies.items() if policy}


def test_port_cpu_gets_strictest_idle_limit_of_its_vms():
    vms = {"fast": make_realtime_vm(idle_latency="7us"), "slow": make_realtime_vm(idle_latency="90us")}
    result = plan_spec(MACHINE, vms, nic=make_nics("fast", "slow"))
    assert get_host_idle_limits(result) == {int(get_expected_values(result)["vhost:fast"]["cpus"]): "7"}


def test_passthrough_port_cpu_gets_idle_limit():
    nics = {"field": {"device": "enp3s0", "mode": "passthrough", "vm": "plc"}}
    assert get_host_idle_limits(plan_spec(MACHINE, nic=nics)) == {1: "20"}


def test_passthrough_pci_device_limits_all_housekeeping_cpus():
    vms = {"plc": make_realtime_vm(pci="0000:03:00.0"), "hmi": make_best_effort_vm()}
    assert get_host_idle_limits(plan_spec(MACHINE, vms)) == {0: "20", 1: "20"}


def test_best_effort_stream_leaves_housekeeping_cpus_unlimited():
    result = plan_spec(MACHINE, nic=make_nics("hmi"))
    assert (get_host_idle_limits(result), get_host_minimums(result)) == ({}, {})


@pytest.mark.parametrize(
    ("vm_keys", "expected_minimums"),
    [
        ({}, {1: BASE_KHZ}),
        ({"frequency": "base"}, {0: BASE_KHZ, 1: BASE_KHZ}),
        ({"frequency": "turbo"}, {0: BASE_KHZ, 1: BASE_KHZ}),
        ({"frequency": "floating"}, {0: 400_000, 1: 400_000}),
    ],
)
def test_port_cpu_minimum_is_base_unless_vm_floats(vm_keys, expected_minimums):
    result = plan_spec(
        MACHINE, {"plc": make_realtime_vm(**vm_keys), "hmi": make_best_effort_vm()}, nic=make_nics("plc")
    )
    assert get_host_minimums(result) == expected_minimums
    assert "io-cpu-slow" not in get_codes(result)


def test_explicit_host_frequency_below_base_applies_with_warning():
    vms = {"plc": make_realtime_vm(frequency="base", housekeeping="shared"), "hmi": make_best_effort_vm()}
    result = plan_spec(MACHINE, vms, host={"frequency": "floating"})
    assert (get_host_minimums(result), get_codes(result)) == (
        {0: 400_000, 1: 400_000},
        ["io-cpu-slow", "housekeeping-shared"],
    )


def test_frequency_floor_changes_only_minimum_and_is_undone(tmp_path, monkeypatch):
    floor = next(s for s in plan_spec(MACHINE, nic=make_nics("plc")).settings if s.kind == "cpufreq-floor")
    monkeypatch.setattr("partitioner.resources.power.plan.frequency._plan_port_floors", lambda _: [floor])
    host, _ = make_tuned_host(tmp_path, make_spec(), replace(MACHINE, nics=(), pci=(), iommu_groups={}))
    names = ("scaling_governor", "scaling_min_freq", "scaling_max_freq")
    assert [host.read_policy_file(1, name) for name in names] == ["powersave", str(BASE_KHZ), "4800000"]
    host.clamp_frequency(1, 800_000)
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (True, ["drift"])
    host.clamp_frequency(1, None)
    undo_plan(host)
    assert [host.read_policy_file(1, name) for name in names] == ["powersave", "400000", "4800000"]
