import tomllib

import pytest

from partitioner.machine.load import load_machine
from partitioner.planning.initial_spec import generate_initial_spec
from partitioner.planning.planner import make_plan
from partitioner.spec.load import load_spec
from partitioner.system.paths import get_shipped_path
from tests.support.machines import build_example_machines, load_capture_facts, make_machine, unpack_capture
from tests.support.processor import make_tcc_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)

H_SERIES = build_example_machines()["core-i7-13800hre"]


def make_vms(frequency, hmi=None, **keys):
    return {"plc": make_realtime_vm(frequency=frequency, **keys), "hmi": make_best_effort_vm(**hmi or {})}


def get_limits_mhz(result, cpu):
    policy = get_expected_values(result)[f"cpufreq:cpu{cpu}"]
    return policy["min_khz"] // 1000, policy["max_khz"] // 1000


@pytest.mark.parametrize(
    ("name", "loop", "fast", "slow", "verdict"),
    [
        ("1-all-fixed", (2500, 2500), (2500, 2500), (1800, 1800), []),
        ("2-out-of-the-box", (400, 5000), (400, 5000), (400, 4000), []),
        ("3-best-effort-peak", (2500, 2500), (400, 5000), (400, 4000), []),
        ("4-real-time-boost", (5000, 5000), (400, 2500), (400, 1800), ["frequency-outside-envelope"]),
        ("boosted-envelope", (3600, 3600), (400, 2500), (400, 1800), ["frequency-inside-envelope"]),
    ],
)
def test_examples_match_published_configurations(name, loop, fast, slow, verdict):
    result = make_plan(load_spec(get_shipped_path(f"examples/frequency/{name}.toml")), H_SERIES)
    assert [get_limits_mhz(result, cpu) for cpu in (10, 11, 2, 12)] == [loop, loop, fast, slow]
    assert [code for code in get_codes(result) if code.startswith("frequency")] == verdict


@pytest.mark.parametrize(
    ("machine", "vms", "reason"),
    [
        (make_tcc_machine("i7-1370PE"), make_vms("3.1GHz"), "H series"),
        (H_SERIES, make_vms("3.1GHz", cores=2), "these are 3"),
        (H_SERIES, make_vms("3.7GHz"), "ends at 3.6 GHz"),
        (H_SERIES, make_vms("2GHz", core_type="efficiency"), "performance cores"),
        (H_SERIES, make_vms("3.1GHz", {"frequency": "floating"}), "at or below base"),
        (H_SERIES, make_vms("base", frequency_requests={"max": "4GHz"}), "ends at 3.6 GHz"),
    ],
)
def test_plan_names_reason_for_boost_outside_envelope(machine, vms, reason):
    (finding,) = (candidate for candidate in plan_spec(machine, vms).findings if "envelope" in candidate.code)
    assert (finding.code, reason in finding.message) == ("frequency-outside-envelope", True)


@pytest.mark.parametrize(
    "vms",
    [
        make_vms("5.1GHz"),
        make_vms("300MHz"),
        make_vms({"min": "turbo", "max": "base"}),
        make_vms("base", {"frequency": "4.5GHz"}),
        make_vms("base", frequency_requests={"min": "3GHz"}),
    ],
)
def test_frequency_out_of_range_is_refused_even_if_optional(vms):
    assert list(get_plan_errors(H_SERIES, vms, optional=["frequency"])) == ["frequency-out-of-range"]


@pytest.mark.parametrize("frequency", ["3.1GHz", "turbo"])
def test_boost_is_refused_without_turbo(frequency):
    finding = get_plan_errors(make_tcc_machine(turbo=False), make_vms(frequency))["frequency-out-of-range"]
    assert "turbo" in finding.message + finding.remedy


def test_different_frequencies_in_one_module_conflict():
    def make_vm_pair(second):
        return {
            name: make_realtime_vm(cpus=cpu, housekeeping="shared", frequency=frequency)
            for name, cpu, frequency in (("a", "18", "base"), ("b", "19", second))
        }

    assert "16-19" in get_plan_errors(H_SERIES, make_vm_pair("1GHz"))["frequency-domain-conflict"].message
    assert get_limits_mhz(plan_spec(H_SERIES, make_vm_pair("1.8GHz")), 16) == (1800, 1800)


def test_frequency_requests_require_exclusive_frequency_domain():
    asking = {"core_type": "efficiency", "frequency_requests": {"max": "base"}}
    assert list(get_plan_errors(H_SERIES, make_vms("base", **asking))) == ["frequency-domain-conflict"]
    policy = get_expected_values(plan_spec(H_SERIES, make_vms("base", cores=3, **asking)))["cpufreq:cpu19"]
    assert policy["granted_khz"] == [400_000, 1_800_000]


def test_housekeeping_core_of_other_type_gets_default_range():
    result = plan_spec(make_tcc_machine(cores=2, modules=1), make_vms("4GHz"))
    assert [get_limits_mhz(result, cpu) for cpu in sorted(result.vms["plc"].cpus)] == [(4000, 4000), (400, 1200)]


def test_frequency_between_steps_is_rounded_down_with_note():
    result = plan_spec(make_tcc_machine(), make_vms("1.55GHz"))
    assert (get_limits_mhz(result, 3), get_codes(result)) == ((1500, 1500), ["frequency-rounded"])


def test_frequency_is_refused_or_not_enforced_without_driver():
    assert list(get_plan_errors(make_machine(4), make_vms("base"))) == ["frequency-unavailable"]
    result = plan_spec(make_machine(4), make_vms("base"), optional=["frequency"])
    assert [setting.key for setting in result.settings if not setting.enforced] == ["frequency:plc"]


def test_spec_without_frequency_has_no_frequency_settings():
    assert not [setting for setting in plan_spec(H_SERIES).settings if setting.resource == "frequency"]


BASES = {
    "epyc-7451-2s-8n": 2300,
    "hybrid-4p8e-sysonly": 1600,
    "pm-alderlake-i7-1260p": 2100,
    "pm-atom-c3850": 2100,
    "pm-atom-p5362": 2200,
    "pm-meteorlake-164u": 1100,
    "pm-raptorlake-i5-1340p": 1900,
    "pm-tigerlake-i7-1185g7": 1800,
    "raptorlake-i7-1370p": 1900,
    "sandybridge-e5-2680-2s-pci-net": 2700,
    "tigerlake-i7-1165g7": 1200,
    "westmere-i5-560m": 2666,
}


@pytest.mark.parametrize("name", load_capture_facts())
def test_real_capture_is_fixed_at_base_or_reports_missing_driver(name):
    vms = make_vms("base", {"cores": "shared"}, housekeeping="shared", cache="50%")
    result = plan_spec(load_machine(unpack_capture(name)), vms, optional=["cache", "frequency"])
    if name in BASES:
        assert get_limits_mhz(result, min(result.vms["plc"].realtime_cpus)) == (BASES[name],) * 2
    else:
        assert "frequency-unavailable" in get_codes(result)


@pytest.mark.parametrize("name", build_example_machines())
def test_press_line_is_enforced_on_every_example_machine(name):
    result = make_plan(load_spec(get_shipped_path("examples/press-line.toml")), build_example_machines()[name])
    assert all(setting.enforced for setting in result.settings)
    assert {get_limits_mhz(result, cpu) for cpu in result.vms["plc"].cpus} == {(3100, 3100)}
    assert result.vms["plc"].l3_mask == ("0x7f" if name == "xeon-2s" else "0x3f")


def test_plan_notes_real_time_vm_without_frequency():
    assert "frequency-floating" in get_codes(plan_spec(H_SERIES, {"plc": make_realtime_vm()}))
    assert "frequency-floating" not in get_codes(plan_spec(H_SERIES, make_vms("floating")))
    assert "frequency-floating" not in get_codes(plan_spec(make_machine(), {"plc": make_realtime_vm()}))


def test_initial_spec_fixes_frequency_if_supported():
    frequencies = [
        tomllib.loads(generate_initial_spec(machine))["vm"]["plc"].get("frequency")
        for machine in (H_SERIES, make_machine())
    ]
    assert frequencies == ["base", None]
