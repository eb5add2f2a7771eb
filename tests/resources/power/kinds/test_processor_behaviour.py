"""Apply and audit on models of faulting registers, driver quirks, throttling counters and starved threads."""

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed
from partitioner.resources.common import cached_reads
from partitioner.system import runqueue
from tests.support.cpu_models import add_cpu_features
from tests.support.hosts import boot_for_spec, make_partitioned_host
from tests.support.machines import PROCESSOR, make_machine
from tests.support.processor import (
    GPU_MASK,
    L3_MASK,
    PQR,
    UNCORE_LIMIT,
    ProcessorHost,
    add_runnable_kworker,
    make_tcc_machine,
    make_tuned_host,
)
from tests.support.specs import get_codes, make_agentless_vms, make_best_effort_vm, make_realtime_vm, make_spec

CPU = "/sys/devices/system/cpu"


def make_tuning_spec(plc_keys, **top_keys):
    return make_spec({"plc": make_realtime_vm(**plc_keys), "hmi": make_best_effort_vm()}, **top_keys)


@pytest.mark.parametrize(
    ("register", "expected_code", "expected_remedy", "not_enforced_key"),
    [
        (L3_MASK + 1, "cat-write-ignored", '"cache"', "cache:plc"),
        (PQR, "cat-write-ignored", '"cache"', "cache:plc"),
        (GPU_MASK + 2, "cat-write-ignored", "confine_gpu = false", "cache-ways:gpu"),
        (UNCORE_LIMIT, "msr-write-ignored", '"frequency"', "uncore"),
    ],
)
def test_absent_register_fails_apply_unless_optional(
    tmp_path, register, expected_code, expected_remedy, not_enforced_key
):
    required_spec = make_tuning_spec({"cache": "50%"}, host={"uncore_frequency": "2GHz"})
    host = boot_for_spec(ProcessorHost(tmp_path, make_tcc_machine()), required_spec)
    host.absent_registers = {register}
    before = host.capture_state()
    with pytest.raises(CheckFailed) as caught:
        apply_plan(host, required_spec, "spec.toml")
    assert (get_codes(caught.value), host.capture_state()) == ([expected_code, "write-failed"], before)
    assert expected_remedy in caught.value.findings[0].remedy
    apply_plan(host, replace(required_spec, optional=frozenset({"cache", "frequency"})), "spec.toml")
    result = audit_host(host, deep=True)
    assert (result.ok, {row.key: row.state for row in result.settings}[not_enforced_key]) == (True, "not-enforced")
    undo_plan(host)
    assert host.capture_state() == before


def test_mask_wider_than_register_is_not_enforced_if_optional(tmp_path):
    host_keys = {"cache_backend": "msr", "cache_ways": 16}
    optional_spec = make_tuning_spec({"cache": "14 ways"}, host=host_keys, optional=["cache"])
    host, _ = make_tuned_host(tmp_path, optional_spec, add_cpu_features(make_machine(4)))
    assert set(get_codes(audit_host(host))) == {"cat-write-ignored"}
    assert {host.get_l3_mask(cpu) for cpu in range(4)} == {0xFFF}


@pytest.mark.parametrize(("governor", "epp"), [("powersave", "0"), ("powersave", "64"), ("performance", "0")])
def test_fixed_frequency_applies_and_is_undone_on_meteor_lake(tmp_path, governor, epp):
    base_spec = make_tuning_spec({"frequency": "base"})
    meteor_lake = add_cpu_features(make_machine(4, processor=replace(PROCESSOR, model=0xAA)))
    host = boot_for_spec(ProcessorHost(tmp_path, meteor_lake), base_spec)
    for cpu in range(4):
        host.write_attribute(f"{CPU}/cpu{cpu}/cpufreq/scaling_governor", governor)
        host.write_attribute(f"{CPU}/cpu{cpu}/cpufreq/energy_performance_preference", epp)
    before = host.capture_state()
    apply_plan(host, base_spec, "spec.toml")
    assert (audit_host(host, deep=True).ok, host.get_hwp_request(3)) == (True, (19, 19, 0))
    undo_plan(host)
    assert host.capture_state() == before


@pytest.mark.parametrize(
    ("frequency", "expected_khz"), [("base", 1_900_000), ("3GHz", 3_000_000), ("turbo", 4_800_000)]
)
def test_amd_pstate_epp_requests_fixed_frequency(tmp_path, frequency, expected_khz):
    host, _ = make_tuned_host(
        tmp_path, make_tuning_spec({"frequency": frequency}), add_cpu_features(make_machine(4), driver="amd-pstate-epp")
    )
    assert host.get_cppc_limits(3) == (expected_khz, expected_khz)
    assert host.read_policy_file(3, "energy_performance_preference") == "performance"


def test_package_throttle_count_warns_and_core_count_fails(tmp_path):
    host, _ = make_tuned_host(tmp_path, make_tuning_spec({"frequency": "base"}), make_tcc_machine())
    host.put_file(f"{CPU}/cpu3/thermal_throttle/package_throttle_count", 7)
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (True, ["package-throttled"])
    host.put_file(f"{CPU}/cpu3/thermal_throttle/core_throttle_count", 1)
    result = audit_host(host, deep=True)
    assert (result.ok, get_codes(result)) == (False, ["frequency-not-held", "package-throttled"])
    assert get_codes(audit_host(host)) == []


def test_audit_does_not_read_uncore_limits_on_real_time_cpu(tmp_path):
    uncore_spec = make_tuning_spec({"cpus": "3", "housekeeping": "shared"}, host={"uncore_frequency": "2GHz"})
    host, _ = make_tuned_host(tmp_path, uncore_spec, add_cpu_features(make_machine(3, sockets=2), uncore=(800, 2500)))
    host.put_file(f"{CPU}/intel_uncore_frequency/package_01_die_00/min_freq_khz", 800_000)
    host.interrupted = []
    result = audit_host(host)
    assert (result.ok, 3 in host.interrupted) == (True, False)
    assert [row.age_s is not None for row in result.settings if row.key.startswith("uncore:")] == [False, True]
    assert get_codes(audit_host(host, deep=True)) == ["drift"]


def test_audit_warns_of_reading_older_than_maximum_age(tmp_path, monkeypatch):
    host, _ = make_tuned_host(tmp_path, make_tuning_spec({"cache": "50%"}), make_tcc_machine())
    assert get_codes(audit_host(host)) == []
    later_time = cached_reads._read_boot_time() + cached_reads.MAX_AGE_S + 60
    monkeypatch.setattr(cached_reads, "_read_boot_time", lambda: later_time)
    (finding,) = audit_host(host).findings
    assert (finding.code, finding.severity, finding.message.split(": ")[0]) == ("reading-stale", "warning", "cache:plc")
    assert get_codes(audit_host(host, deep=True)) == get_codes(audit_host(host)) == []


def test_split_lock_record_does_not_fail_audit(tmp_path):
    processor = replace(PROCESSOR, flags=PROCESSOR.flags | {"split_lock_detect"})
    host, plan = make_partitioned_host(tmp_path, make_agentless_vms(), make_machine(4, processor=processor))
    pids = {name: host.start_vm(plan, name) for name in plan.vms}
    host.log.append(f"4,9,1,-;#AC: CPU 0/KVM/{pids['hmi'] + 1} took a split_lock trap at address: 0x7f000050")
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (True, ["guest-split-lock"])


@pytest.mark.parametrize(("cpu", "expected_codes"), [(3, ["host-starvation"]), (2, ["host-starvation"]), (0, [])])
def test_starved_kworker_on_isolated_cpu_fails_audit(tmp_path, monkeypatch, cpu, expected_codes):
    monkeypatch.setattr(runqueue, "STARVATION_TIMEOUT_S", 0.02)
    host, _ = make_partitioned_host(tmp_path)
    add_runnable_kworker(host, cpu)
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (not expected_codes, expected_codes)


def test_runnable_kworker_that_gets_cpu_time_passes_audit(tmp_path, monkeypatch):
    host, _ = make_partitioned_host(tmp_path)
    add_runnable_kworker(host, 3)
    path = "/proc/70/task/70/status"
    status = f"{host.read_text(path)}\nvoluntary_ctxt_switches:\t1"
    monkeypatch.setattr("partitioner.system.waiting.time.sleep", lambda _: host.put_file(path, status))
    assert audit_host(host).ok
