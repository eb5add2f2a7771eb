"""Cache and frequency settings on the models of resctrl, the msr driver and cpufreq."""

import errno

import pytest

from partitioner.collector.grants import grant_frequency
from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.undo import undo_plan
from partitioner.machine.facts import Allocation, ResctrlGroup
from partitioner.machine.resctrl import RESCTRL
from partitioner.model.codec import encode_json
from partitioner.model.finding import CheckFailed, Failure, Refused
from partitioner.planning.planner import make_plan
from partitioner.resources.power.kinds import cpufreq
from tests.support.cpu_models import CARD, add_cpu_features
from tests.support.hosts import boot_for_spec
from tests.support.machines import make_machine
from tests.support.processor import (
    GPU_MASK,
    L3_MASK,
    PQR,
    THERM_STATUS,
    UNCORE_LIMIT,
    ProcessorHost,
    make_tcc_machine,
    make_tuned_host,
)
from tests.support.specs import get_codes, get_failure_codes, make_best_effort_vm, make_realtime_vm, make_spec

L3 = {"L3": Allocation(12, 1, 0xC00)}
SERVER = add_cpu_features(make_machine(4), resources=L3, bandwidth=True, flags={"cat_l3", "mba"})
ATOM = make_tcc_machine("x7425E", 0, 1, resources={"L2": Allocation(16)}, flags={"cat_l2"})


def make_plc_spec(plc=None, hmi=None, **top):
    return make_spec(
        {"plc": make_realtime_vm(**{"cache": "50%"} if plc is None else plc), "hmi": make_best_effort_vm(**hmi or {})},
        **top,
    )


def make_booted_host(tmp_path, spec, machine, **options):
    return boot_for_spec(ProcessorHost(tmp_path / "host", machine, **options), spec)


def get_error_codes(result):
    return [finding.code for finding in result.findings if finding.severity == "error"]


def test_apply_writes_half_split_and_preserves_monitoring_id(tmp_path):
    host = make_booted_host(tmp_path, make_plc_spec(), make_tcc_machine())
    host.set_msr(3, PQR, 5)
    before = host.capture_state()
    apply_plan(host, make_plc_spec(), "spec.toml")
    assert [host.get_l3_mask(cpu) for cpu in range(4)] == [0xFC0, 0xFC0, 0x3F, 0x3F]
    assert (host.peek_msr(3, PQR), host.peek_msr(0, GPU_MASK + 3)) == (0x1_0000_0005, 0xFC0)
    undo_plan(host)
    assert host.capture_state() == before


def test_l2_in_resctrl_and_l3_by_msr_use_the_class_that_resctrl_chose(tmp_path):
    host = make_booted_host(tmp_path, make_plc_spec(), ATOM)
    host.classes["taken-in-the-kernel"] = 1
    host.put_file(f"{RESCTRL}/taken-in-the-kernel/cpus_list", "")
    apply_plan(host, make_plc_spec(), "spec.toml")
    assert (host.read_schemata(), host.read_schemata("rtpart-plc")) == ({"L2": {0: 0xFF00}}, {"L2": {0: 0xFF}})
    assert [host.peek_msr(0, L3_MASK + number) for number in range(3)] == [0xFC0, 0xFFF, 0x3F]
    assert f"wrmsr {PQR:#x}" not in host.effects
    assert audit_host(host, deep=True).ok


@pytest.mark.parametrize("mounted", [True, False])
def test_replanning_after_apply_yields_identical_plan(tmp_path, mounted):
    spec = make_plc_spec({"cache": "50%", "frequency": "3.1GHz"}, {"memory_bandwidth": "30%"})
    host = make_booted_host(tmp_path, spec, SERVER, mounted=mounted)
    machine, before = probe_baseline(host), host.capture_state()
    first = apply_plan(host, spec, "spec.toml").generation.plan
    assert host.read_schemata("rtpart-hmi") == {"L3": {0: 0xFC0}, "MB": {0: 30}}
    assert (probe_baseline(host), encode_json(make_plan(spec, probe_baseline(host), first))) == (
        machine,
        encode_json(first),
    )
    host.effects = []
    apply_plan(host, spec, "spec.toml")
    assert host.effects == []
    host.boot_kernel(first.kernel_args)
    reconcile_partition(host)
    assert audit_host(host).ok
    assert encode_json(make_plan(spec, probe_baseline(host), first)) == encode_json(first)
    undo_plan(host)
    assert {key for key, value in host.capture_state().items() if before.get(key) != value} == {
        "/proc/sys/kernel/random/boot_id"
    }


@pytest.mark.parametrize(
    ("geometry", "code"), [(Allocation(12, 1, 0xC01), "cache-ways-shared"), (Allocation(8), "cat-unavailable")]
)
@pytest.mark.slow
def test_apply_changes_nothing_if_inferred_resctrl_is_wrong(tmp_path, geometry, code):
    host = make_booted_host(
        tmp_path,
        make_plc_spec(),
        add_cpu_features(make_machine(4), resources={"L3": geometry}, flags={"cat_l3"}),
        mounted=False,
    )
    before = host.capture_state()
    assert code in get_failure_codes(CheckFailed, apply_plan, host, make_plc_spec(), "spec.toml")
    assert host.capture_state() == before


def test_unmanaged_group_created_later_is_reported_and_not_deleted(tmp_path):
    host, _ = make_tuned_host(tmp_path, make_plc_spec(), SERVER, mounted=False)
    host.make_directory(f"{RESCTRL}/theirs")
    assert (audit_host(host).ok, get_codes(audit_host(host))) == (True, ["cache-overlap"])
    host.put_file(f"{RESCTRL}/theirs/tasks", 1)
    assert get_error_codes(audit_host(host)) == ["cache-overlap"]
    undo_plan(host)
    assert [name for name in host.list_directory(RESCTRL) if "-" in name or name == "theirs"] == ["theirs"]
    assert host.read_schemata()["L3"] == {0: 0xFFF}


def test_cdp_gets_both_masks_and_a_widened_default_is_an_overlap(tmp_path):
    unmanaged_group = ResctrlGroup({"L3CODE": {0: 0x1}, "L3DATA": {0: 0x3}}, in_use=True)
    machine = add_cpu_features(
        make_machine(4), resources=dict.fromkeys(("L3CODE", "L3DATA"), L3["L3"]), groups={"theirs": unmanaged_group}
    )
    host, _ = make_tuned_host(tmp_path, make_plc_spec(), machine)
    assert host.read_schemata("rtpart-plc") == {"L3CODE": {0: 0xFC}, "L3DATA": {0: 0xFC}}
    host.write_attribute(f"{RESCTRL}/schemata", "L3DATA:0=fff")
    assert set(get_error_codes(audit_host(host))) == {"cache-overlap"}
    apply_plan(host, make_plc_spec(), "spec.toml")
    assert (audit_host(host).ok, host.read_schemata("theirs")) == (True, unmanaged_group.schemata)


@pytest.mark.parametrize("machine", [make_tcc_machine(), SERVER, ATOM], ids=["msr", "resctrl", "mixed"])
@pytest.mark.slow
def test_allocation_changes_only_while_vm_is_stopped_and_is_removed_with_key(tmp_path, machine):
    host, first = make_tuned_host(tmp_path, make_plc_spec({}), machine)
    before = host.capture_state()
    apply_plan(host, make_plc_spec(), "spec.toml")
    host.start_vm(first, "plc")
    assert get_failure_codes(Refused, apply_plan, host, make_plc_spec({"cache": "25%"}), "spec.toml") == [
        "rt-vm-running"
    ]
    host.stop_vm("plc")
    apply_plan(host, make_plc_spec({"cache": "75%"}), "spec.toml")
    assert audit_host(host, deep=True).ok
    apply_plan(host, make_plc_spec({}), "spec.toml")
    assert {key for key, value in host.capture_state().items() if before.get(key) != value} == set()


@pytest.mark.parametrize("register", [L3_MASK + 1, PQR])
def test_apply_fails_or_is_not_enforced_if_register_ignores_writes(tmp_path, register):
    host = make_booted_host(tmp_path, make_plc_spec(), make_tcc_machine())
    host.read_only_registers = {register}
    before = host.capture_state()
    assert "cat-write-ignored" in get_failure_codes(CheckFailed, apply_plan, host, make_plc_spec(), "spec.toml")
    assert host.capture_state() == before
    assert "cat-write-ignored" in get_codes(apply_plan(host, make_plc_spec(optional=["cache"]), "spec.toml").changes)
    result = audit_host(host)
    assert (result.ok, {row.state for row in result.settings if row.key.startswith("cache")}) == (
        True,
        {"not-enforced"},
    )
    assert {host.get_l3_mask(cpu) for cpu in range(4)} | {host.peek_msr(0, GPU_MASK)} == {0xFFF}


def test_only_a_deep_audit_interrupts_a_running_plc(rtpart, tmp_path):
    host, current = make_tuned_host(tmp_path, make_plc_spec({"cache": "50%", "frequency": "base"}), make_tcc_machine())
    host.start_vm(current, "plc")
    host.set_msr(3, PQR, 0)
    host.interrupted = []
    reconcile_partition(host)
    assert probe_baseline(host) == host.machine
    rows = {row.key: row for row in audit_host(host).settings}
    assert (rows["cache:plc"].state, rows["cache:plc"].age_s is not None) == ("ok", True)
    assert (rows["unthrottled:plc"].age_s is not None, rows["cache-ways:default"].age_s) == (True, None)
    assert " ago)" in rtpart("audit", system=host).out
    assert set(host.interrupted) == {0, 1}
    assert "cache-overlap" in rtpart("audit", "--deep", "--json", system=host).codes
    assert "cache-overlap" in get_error_codes(audit_host(host))


def test_registers_are_read_again_before_a_vm_starts(tmp_path):
    host, _ = make_tuned_host(tmp_path, make_plc_spec(), make_tcc_machine())
    host.set_msr(3, PQR, 0)
    assert reconcile_partition(host)[1].written == ("cache:plc",)
    assert host.get_l3_mask(3) == 0x3F


def get_hwp_requests(host, cpus):
    return [host.get_hwp_request(cpu) for cpu in cpus]


def make_single_core_vm(cpus, frequency):
    return make_realtime_vm(cpus=cpus, housekeeping="shared", frequency=frequency)


def test_hwp_requests_of_configuration_3(tmp_path):
    vms = {"p": make_single_core_vm("5", "base"), "e": make_single_core_vm("13", "base"), "hmi": make_best_effort_vm()}
    host, _ = make_tuned_host(tmp_path, make_spec(vms), make_tcc_machine("i7-1370PE", 6, 2))
    assert get_hwp_requests(host, [5, 10, 11, 12, 13]) == [(0x19, 0x19, 0), *[(0x0C, 0x0C, 0)] * 4]
    # CPU 0 runs vCPU 0 of both VMs, so its minimum is the base frequency.
    assert get_hwp_requests(host, range(5)) == [(0x19, 0x3D, 0x80), *((0x06, 0x3D, epp) for epp in range(0x81, 0x85))]
    assert get_hwp_requests(host, range(6, 10)) == [(0x04, 0x25, epp) for epp in range(0x85, 0x89)]


def test_hwp_requests_of_configuration_4(tmp_path):
    host, _ = make_tuned_host(
        tmp_path,
        make_spec({"p": make_single_core_vm("5", "turbo"), "hmi": make_best_effort_vm()}),
        make_tcc_machine("i7-1370PE", 6, 2),
    )
    assert host.get_hwp_request(5) == (0x3D, 0x3D, 0)
    assert get_hwp_requests(host, range(5)) == [(0x19, 0x19, 0x80), *((0x06, 0x19, epp) for epp in range(0x81, 0x85))]
    assert get_hwp_requests(host, range(6, 14)) == [(0x04, 0x0C, epp) for epp in range(0x85, 0x8D)]


def test_hwp_requests_ring_and_gpu_of_the_envelope(tmp_path):
    machine = make_tcc_machine("i7-13800HRE", 6, 2, mhz=(400, 2500, 5000), slow_mhz=(400, 1800, 4000), gpu=(100, 1400))
    spec = make_plc_spec({"frequency": "3.6GHz"}, host={"uncore_frequency": "4GHz", "gpu_frequency": "300MHz"})
    host = make_booted_host(tmp_path, spec, machine)
    host.put_file(f"/{CARD}/gt_min_freq_mhz", 600)
    before = host.capture_state()
    apply_plan(host, spec, "spec.toml")
    assert get_hwp_requests(host, [4, 5]) == [(0x2E, 0x2E, 0)] * 2
    assert get_hwp_requests(host, range(4)) == [(0x06, 0x20, epp) for epp in range(0x80, 0x84)]
    assert get_hwp_requests(host, range(6, 14)) == [(0x04, 0x12, epp) for epp in range(0x85, 0x8D)]
    assert host.peek_msr(0, UNCORE_LIMIT) == 0x2828
    assert [host.read_int(f"/{CARD}/gt_{name}_freq_mhz") for name in ("min", "max", "boost")] == [100, 300, 300]
    undo_plan(host)
    assert host.capture_state() == before


def test_xe_is_capped_too(tmp_path):
    spec = make_plc_spec({}, host={"gpu_frequency": "300MHz"})
    host = make_booted_host(tmp_path, spec, make_tcc_machine(gpu=(100, 1400)))
    host.remove_file(f"/{CARD}/gt_RP0_freq_mhz")
    device = host.resolve_path("/sys/devices/pci0000:00/0000:00:02.0")
    device.mkdir(parents=True, exist_ok=True)
    directory = f"/{CARD}/device/tile0/gt0/freq0"
    for name, mhz in {"rpn": 100, "min": 800, "max": 2000, "rp0": 2000}.items():
        host.put_file(f"{directory}/{name}_freq", mhz)
    apply_plan(host, spec, "spec.toml")
    assert (host.read_text(f"{directory}/min_freq"), host.read_text(f"{directory}/max_freq")) == ("100", "300")


@pytest.mark.parametrize(
    ("driver", "others", "parts"),
    [
        ("intel_pstate", "powersave", {}),
        ("intel_cpufreq", "schedutil", {}),
        ("amd-pstate-epp", "powersave", {}),
        ("amd-pstate", "schedutil", {}),
        ("acpi-cpufreq", "schedutil", {"steps": (400, 1200, 1900, 1901), "mhz": (400, 1900, 1901)}),
    ],
)
@pytest.mark.slow
def test_cpufreq_driver_accepts_write_order_of_apply_and_undo(tmp_path, driver, others, parts):
    spec = make_plc_spec({"frequency": "base"})
    host = make_booted_host(tmp_path, spec, add_cpu_features(make_machine(4), driver=driver, **parts))
    host.write_attribute("/sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", "performance")
    before = host.capture_state()
    apply_plan(host, spec, "spec.toml")
    files = ("scaling_governor", "scaling_min_freq", "scaling_max_freq")
    assert [host.read_policy_file(3, name) for name in files] == ["performance", "1900000", "1900000"]
    assert [host.read_policy_file(1, name) for name in files[:2]] == [others, "400000"]
    assert audit_host(host).ok
    undo_plan(host)
    assert host.capture_state() == before


def test_throttling_fails_audit(tmp_path, monkeypatch):
    monkeypatch.setattr(cpufreq, "SETTLE_TIMEOUT_S", 0.01)
    host, _ = make_tuned_host(tmp_path, make_plc_spec({"frequency": "3.1GHz"}), make_tcc_machine())
    host.put_file("/sys/devices/system/cpu/cpu3/thermal_throttle/core_throttle_count", 2)
    assert (
        get_error_codes(audit_host(host))
        == get_error_codes(audit_host(host))
        == get_error_codes(audit_host(host, deep=True))
        == ["frequency-not-held"]
    )
    assert audit_host(host).ok
    host.set_msr(3, THERM_STATUS, 1 << 10)
    assert "power limit" in audit_host(host, deep=True).findings[0].message
    host.set_msr(3, THERM_STATUS, 0)
    host.clamp_frequency(3, 2_000_000)
    assert get_error_codes(audit_host(host, deep=True)) == ["frequency-not-held"]


def test_granted_frequency_changes_only_cores_of_its_vm(tmp_path):
    spec = make_plc_spec({"frequency": "base", "frequency_requests": {"min": "1GHz", "max": "3.1GHz"}})
    host, _ = make_tuned_host(tmp_path, spec, make_tcc_machine())

    def read_limits():
        return [
            (host.read_policy_file(cpu, "scaling_min_freq"), host.read_policy_file(cpu, "scaling_max_freq"))
            for cpu in range(4)
        ]

    planned = read_limits()
    grant_frequency(host, "plc", 3_000_000)
    for name, khz in (("plc", 3_200_000), ("plc", 900_000), ("hmi", 1_000_000)):
        assert get_failure_codes(Refused, grant_frequency, host, name, khz) == ["frequency-out-of-range"]
    assert read_limits() == [*planned[:2], *[("3000000", "3000000")] * 2]
    assert (audit_host(host).ok, reconcile_partition(host)[1].written) == (True, ())
    grant_frequency(host, "plc", 0)
    assert read_limits() == planned
    host.write_attribute("/sys/devices/system/cpu/cpu3/cpufreq/scaling_max_freq", "4000000")
    read_limits()
    assert get_error_codes(audit_host(host)) == ["drift"]


def test_policies_are_journalled_together_and_rolled_back_after_kill(tmp_path):
    spec = make_plc_spec({"frequency": "3.1GHz"})
    host = make_booted_host(tmp_path, spec, SERVER)
    before, host.effects = host.capture_state(), []
    apply_plan(host, spec, "spec.toml")
    steps = [step for step, effect in enumerate(host.effects) if "/cpufreq/" in effect]
    assert len({host.effects[step].split("/")[5] for step in steps}) > 1
    assert steps == list(range(steps[0], steps[-1] + 1))
    undo_plan(host)
    with host.inject_failure(steps[-1]):
        apply_plan(host, spec, "spec.toml")
    undo_plan(host)
    assert host.capture_state() == before


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refused", "killed"])
@pytest.mark.parametrize("back_end", ["msr", "resctrl", "mixed"])
def test_failure_at_any_step_restores_original_state(tmp_path, back_end, fault):
    machine = {"msr": make_tcc_machine(gpu=(100, 1400)), "resctrl": SERVER, "mixed": ATOM}[back_end]
    host_keys = {"uncore_frequency": "2GHz"} | ({"gpu_frequency": "300MHz"} if back_end == "msr" else {})
    spec = make_plc_spec({"cache": "50%", "frequency": "3.1GHz"}, host=host_keys)
    host = make_booted_host(tmp_path, spec, machine, mounted=False)
    before, host.effects = host.capture_state(), []
    apply_plan(host, spec, "spec.toml")
    effects = list(host.effects)
    undo_plan(host)
    assert {"modprobe msr", f"wrmsr {UNCORE_LIMIT:#x}"} < set(effects)
    for step, effect in enumerate(effects):
        if fault == "killed":
            with host.inject_failure(step):
                apply_plan(host, spec, "spec.toml")
            undo_plan(host)
        else:
            with host.inject_failure(step, OSError(errno.EIO, "I/O error")), pytest.raises((Failure, OSError)):
                apply_plan(host, spec, "spec.toml")
        assert host.capture_state() == before, effect
        undo_plan(host)
