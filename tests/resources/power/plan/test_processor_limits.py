"""Plans for processors and guest configurations with a known limitation."""

import tomllib

import pytest
from msgspec.structs import replace

from partitioner.machine.facts import Allocation
from partitioner.machine.probe import probe_machine
from partitioner.planning.initial_spec import generate_initial_spec
from partitioner.system.host import System
from tests.support.cpu_models import add_cpu_features
from tests.support.machines import PROCESSOR, USABLE_KVM, build_example_machines, make_kernel, make_machine, write_tree
from tests.support.processor import make_tcc_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
    write_spec,
)

TIGER_LAKE = add_cpu_features(make_machine(4, processor=replace(PROCESSOR, model=0x8C)))


def make_processor(*flags):
    return replace(PROCESSOR, flags=PROCESSOR.flags | set(flags))


def get_frequency_limits(result):
    return {(s.wanted["min_khz"], s.wanted["max_khz"]) for s in result.settings if s.kind == "cpufreq"}


@pytest.mark.parametrize(
    ("path", "text", "expected_architecture"),
    [
        ("proc/sys/kernel/arch", "i686", "i686"),
        ("proc/cpuinfo", "processor\t: 0\nCPU implementer\t: 0x48\nCPU architecture: 8\n", "aarch64"),
        ("proc/cpuinfo", "processor\t: 0\nhart\t\t: 1\nisa\t\t: rv64imafdc\n", "riscv"),
        ("proc/cpuinfo", "processor\t: 0\ncpu\t\t: POWER9\n", "powerpc"),
        ("proc/cpuinfo", "vendor_id       : IBM/S390\n", "s390"),
        ("sys/devices/system/cpu/modalias", "cpu:type:aarch64:feature:,0000", "aarch64"),
        ("proc/sys/kernel/osrelease", "6.12.0-rt-arm64", "arm64"),
    ],
)
def test_plan_refuses_architecture_other_than_x86_64(tmp_path, path, text, expected_architecture):
    (write_tree(make_machine(4), tmp_path) / path).write_text(text)
    assert expected_architecture in get_plan_errors(probe_machine(System(tmp_path)))["architecture-unsupported"].message


def test_probe_accepts_x86_64_modalias(tmp_path):
    (write_tree(make_machine(4), tmp_path) / "sys/devices/system/cpu/modalias").write_text(
        "cpu:type:x86,ven0000fam0006"
    )
    assert probe_machine(System(tmp_path)).processor.architecture is None


@pytest.mark.parametrize(
    ("modules", "enable_pmu", "is_refused"), [(1, None, True), (0, False, True), (0, None, False), (1, True, False)]
)
def test_pmu_follows_enable_pmu_or_else_hybrid(tmp_path, modules, enable_pmu, is_refused):
    kvm = replace(USABLE_KVM, pmu=enable_pmu)
    model = make_machine(4, modules=modules, processor=make_processor("arch_perfmon"), kvm=kvm)
    probed, vms = probe_machine(System(write_tree(model, tmp_path))), {"plc": make_realtime_vm(pmu=True)}
    if is_refused:
        assert list(get_plan_errors(probed, vms)) == ["pmu-unavailable"]
    else:
        assert "rtpart.pmu=1" in plan_spec(probed, vms).vms["plc"].kernel_args


@pytest.mark.parametrize(
    ("vm_keys", "expected_codes"),
    [
        ({"os": "windows"}, ["split-lock-fatal-uefi"]),
        ({"firmware": "uefi"}, ["split-lock-fatal-uefi"]),
        ({"firmware": "uefi", "vcpus": 1}, []),
        ({}, []),
    ],
)
def test_fatal_split_lock_warns_for_uefi_guest_with_several_vcpus(vm_keys, expected_codes):
    vms = {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(disk="/dev/sdc", **vm_keys | {"memory": "4GiB"})}
    result = plan_spec(
        make_machine(6, processor=make_processor("split_lock_detect")), vms, host={"split_lock": "fatal"}
    )
    assert [code for code in get_codes(result) if code.startswith("split-lock")] == expected_codes


@pytest.mark.parametrize(
    ("vm_keys", "expected_codes"),
    [
        ({"guest_idle": "poll"}, ["guest-idle-poll"]),
        ({"guest_idle": "cpu-pm", "loop": {"period": "2ms"}}, []),
        ({"loop": {"period": "2ms"}}, ["halt-polling-short"]),
        ({"loop": {"period": "2ms"}, "idle_latency": "0us"}, []),
        ({"loop": {"period": "1ms"}}, []),
    ],
)
def test_plan_reports_idle_mode_that_adds_latency(vm_keys, expected_codes):
    assert get_codes(plan_spec(make_machine(4), {"plc": make_realtime_vm(**vm_keys)})) == expected_codes


def test_plan_advises_nx_huge_pages_off_and_never_sets_it():
    cascade_lake = make_machine(4, processor=replace(PROCESSOR, model=0x55))
    result = plan_spec(cascade_lake)
    assert (get_codes(result), "nx_huge_pages" in " ".join(result.kernel_args)) == (["nx-huge-pages"], False)
    assert "nx-huge-pages" not in get_codes(plan_spec(cascade_lake, host={"kernel_args": ["kvm.nx_huge_pages=off"]}))


@pytest.mark.parametrize(
    ("release", "vm_keys", "expected_cpus"),
    [
        ("6.12.0", {}, [2]),
        ("6.12.0", {"guest_idle": "cpu-pm"}, [2, 3]),
        ("6.12.0", {"housekeeping": "shared"}, []),
        ("6.1.0", {"guest_idle": "cpu-pm"}, [3]),
    ],
)
def test_kernel_threads_outrank_every_fifo_vcpu_that_can_stay_busy(release, vm_keys, expected_cpus):
    result = plan_spec(make_machine(4, kernel=make_kernel(release)), {"plc": make_realtime_vm(**vm_keys)})
    assert [s.wanted["cpu"] for s in result.settings if s.kind == "cpu-threads"] == expected_cpus


def test_package_clock_fixes_all_cores_at_real_time_frequency():
    result = plan_spec(TIGER_LAKE, {"plc": make_realtime_vm(frequency="base"), "hmi": make_best_effort_vm()})
    assert (get_frequency_limits(result), get_codes(result)) == ({(1_900_000, 1_900_000)}, [])


def test_package_clock_keeps_other_cores_capped_at_base_beside_boosted_vm():
    result = plan_spec(TIGER_LAKE, {"plc": make_realtime_vm(frequency="3GHz"), "hmi": make_best_effort_vm()})
    assert get_frequency_limits(result) == {(3_000_000, 3_000_000), (400_000, 1_900_000)}


@pytest.mark.parametrize(("host", "hmi_keys"), [({"frequency": "floating"}, {}), ({}, {"frequency": "turbo"})])
def test_package_clock_warns_if_another_core_may_run_faster(host, hmi_keys):
    vms = {"plc": make_realtime_vm(frequency="base"), "hmi": make_best_effort_vm(**hmi_keys)}
    assert get_codes(plan_spec(TIGER_LAKE, vms, host=host)) == ["frequency-not-fixed"]
    assert get_codes(plan_spec(make_tcc_machine(), vms, host=host)) == []


@pytest.mark.parametrize(
    ("name", "expected_frequency"), [("core-i7-13800hre", "2.5GHz"), ("xeon-2s", "2.5GHz"), ("atom-x7425e", None)]
)
def test_init_fixes_uncore_frequency_if_driver_exists(name, expected_frequency):
    assert (
        tomllib.loads(generate_initial_spec(build_example_machines()[name]))["host"].get("uncore_frequency")
        == expected_frequency
    )


@pytest.mark.parametrize(("uncore_mhz", "expected_frequency"), [((400, 3400), "2.1GHz"), ((400, 2000), "2GHz")])
def test_init_does_not_lower_uncore_to_low_base_frequency(uncore_mhz, expected_frequency):
    low_power = make_tcc_machine(mhz=(400, 1100, 4800), uncore=uncore_mhz)
    assert tomllib.loads(generate_initial_spec(low_power))["host"]["uncore_frequency"] == expected_frequency


@pytest.mark.parametrize("name", build_example_machines())
def test_example_machine_accepts_ptm(name):
    nics = {"field": {"device": "enp3s0", "ptp": {"ptm": True}}}
    assert get_expected_values(plan_spec(build_example_machines()[name], nic=nics))["ptm:field"] == "enp3s0"


def test_plan_prints_class_offset_of_mask_register_if_resctrl_assigns_class(rtpart, tmp_path):
    atom = make_tcc_machine("x7425E", 0, 1, resources={"L2": Allocation(16)}, flags={"cat_l2"})
    path = write_spec(tmp_path, {"plc": make_realtime_vm(cache="50%")})
    output = rtpart("plan", path, "--machine", write_tree(atom, tmp_path / "machine")).out
    assert "cache:plc = registers [msr 0xc90+(class of CPU 2), cpus 0, value 0x3f]\n" in output
