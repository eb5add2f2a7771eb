import re

import pytest
from msgspec.structs import replace

from tests.support.machines import make_kernel, make_machine
from tests.support.processor import make_tcc_machine
from tests.support.specs import get_expected_values, get_plan_errors, make_best_effort_vm, make_realtime_vm, plan_spec


def get_idle_limits(machine, **keys):
    result = plan_spec(machine, {"plc": make_realtime_vm(**keys), "hmi": make_best_effort_vm()})
    return {int(re.search(r"cpu(\d+)", s.key)[1]): s.wanted for s in result.settings if s.resource == "idle"}


def test_idle_states_are_limited_by_default_only_on_cpus_that_run_real_time_vcpus():
    machine = make_tcc_machine(machine=make_machine(4, smt=True))
    assert get_idle_limits(machine) == {4: "20", 6: "20"}
    assert get_idle_limits(machine, housekeeping="shared") == {0: "20", 1: "20", 6: "20"}


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"loop": {"period": "250us"}}, "5"),
        ({"loop": {"period": "10ms"}}, "200"),
        ({"loop": {"period": "10ms", "deadline": "100us"}}, "10"),
        ({"loop": {"period": "20us"}}, "2"),
        ({"idle_latency": "0us"}, "n/a"),
        ({"idle_latency": "900ns"}, "n/a"),
        ({"idle_latency": "any"}, None),
    ],
)
def test_idle_limit_follows_period_and_polls_only_if_configured(keys, limit):
    assert get_idle_limits(make_tcc_machine(), **keys).get(3) == limit


def test_uncore_uses_sysfs_and_falls_back_to_msr():
    host = {"uncore_frequency": "4GHz"}
    with_driver, without = (
        get_expected_values(plan_spec(make_tcc_machine(uncore=span), host=host)) for span in ((400, 4000), None)
    )
    assert with_driver["uncore:package_00_die_00"] == {"min_khz": 4_000_000, "max_khz": 4_000_000}
    assert without["uncore"] == {"registers": [{"msr": "0x620", "cpus": "0", "value": "0x2828", "bits": "0x7f7f"}]}
    ranged = plan_spec(make_tcc_machine(), host={"uncore_frequency": {"min": "800MHz", "max": "2.1GHz"}})
    assert get_expected_values(ranged)["uncore"]["registers"][0]["value"] == "0x815"


@pytest.mark.parametrize(
    ("machine", "host", "code"),
    [
        (make_tcc_machine(uncore=(400, 4000)), {"uncore_frequency": "4.1GHz"}, "frequency-out-of-range"),
        (
            replace(make_tcc_machine(), kernel=make_kernel(lockdown="integrity")),
            {"uncore_frequency": "2GHz"},
            "msr-locked-down",
        ),
        (make_tcc_machine(gpu=(300, 1400)), {"gpu_frequency": "200MHz"}, "frequency-out-of-range"),
        (make_tcc_machine(), {"gpu_frequency": "300MHz"}, "frequency-unavailable"),
    ],
)
def test_unsupported_uncore_or_gpu_limit_is_refused(machine, host, code):
    assert list(get_plan_errors(machine, host=host)) == [code]
