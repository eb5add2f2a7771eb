import pytest
from msgspec.structs import replace

from tests.support.machines import PROCESSOR, make_kernel, make_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)

THROTTLE = "/proc/sys/kernel/sched_rt_runtime_us"
KSM = "/sys/kernel/mm/ksm/run"
DETECTING = replace(PROCESSOR, flags=PROCESSOR.flags | {"split_lock_detect"})


def get_fair_server_runtimes(result):
    return {key.split("/")[-2]: value for key, value in get_expected_values(result).items() if "fair_server" in key}


def test_fair_server_is_disabled_only_on_loop_cpus():
    result = plan_spec(make_machine(4))
    assert get_fair_server_runtimes(result) == {"cpu3": "0"}


def test_housekeeping_vcpu_is_not_fifo_when_throttling_is_disabled_globally():
    result = plan_spec(make_machine(4, kernel=make_kernel("6.1.0")))
    assert (get_expected_values(result)[THROTTLE], get_fair_server_runtimes(result)) == ("-1", {})
    assert [vcpu.fifo_priority for vcpu in result.vms["plc"].vcpus] == [None, 1]


def test_polling_guest_does_not_starve_host():
    polling = {"plc": make_realtime_vm(guest_idle="cpu-pm")}
    assert get_fair_server_runtimes(plan_spec(make_machine(4), polling)) == {"cpu3": "20000"}
    assert get_codes(plan_spec(make_machine(4, kernel=make_kernel("6.1.0")), polling)) == ["host-starvation"]


def test_per_cpu_kthreads_get_higher_priority_only_beside_polling_vcpu():
    assert get_expected_values(plan_spec(make_machine(4), {"plc": make_realtime_vm(guest_idle="poll")}))[
        "cpu-threads:3"
    ] == {"cpu": 3, "fifo": 2}
    assert "cpu-threads:3" not in get_expected_values(plan_spec(make_machine(4)))


def test_periodic_kernel_work_is_disabled_when_supported():
    settings = get_expected_values(
        plan_spec(make_machine(4, processor=replace(PROCESSOR, flags=PROCESSOR.flags | {"mca"})))
    )
    polling = "/sys/devices/system/machinecheck/machinecheck0/check_interval"
    assert [settings[key] for key in ("/proc/sys/kernel/timer_migration", KSM, polling)] == ["0", "0", "0"]
    assert not {KSM, polling} & get_expected_values(plan_spec(make_machine(4, kernel=make_kernel(KSM=False)))).keys()


def test_lockdown_leaves_fair_server_not_enforced_with_warning():
    result = plan_spec(make_machine(4, kernel=make_kernel(lockdown="integrity")))
    assert get_codes(result) == ["fair-server-locked"]
    assert [setting.enforced for setting in result.settings if "fair_server" in setting.key] == [False]


@pytest.mark.parametrize(("period", "window"), [("100us", "200000"), ("500us", "500000"), ("10ms", "200000")])
def test_halt_polling_covers_a_short_period(period, window):
    result = plan_spec(make_machine(4), {"plc": make_realtime_vm(loop={"period": period})})
    assert get_expected_values(result)["/sys/module/kvm/parameters/halt_poll_ns"] == window


def test_pause_exits_stay_where_a_vcpu_shares_its_cpu():
    assert "kvm_intel.ple_gap=0" in plan_spec(make_machine(4)).kernel_args
    assert (
        "kvm_intel.ple_gap=0"
        not in plan_spec(
            make_machine(4), {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(cores="shared")}
        ).kernel_args
    )


def test_nothing_unsafe_is_on_by_default():
    result = plan_spec(make_machine(4, processor=DETECTING))
    everything = " ".join(
        (*result.kernel_args, *result.vms["plc"].kernel_args, get_expected_values(result)["domain:plc"])
    )
    assert not [
        argument
        for argument in ("mitigations", "idle=poll", "cpu-pm", "split_lock_detect", "nosmt")
        if argument in everything
    ]
    assert get_expected_values(result)["/proc/sys/kernel/split_lock_mitigate"] == "1"


def test_disabled_protections_produce_warnings():
    result = plan_spec(make_machine(4, processor=DETECTING), host={"mitigations": "off", "split_lock": "off"})
    assert {"mitigations=off", "split_lock_detect=off"} <= set(result.kernel_args)
    assert set(get_codes(result)) == {"mitigations-off", "split-lock-off"}


def test_guest_arguments_isolate_loop_vcpus():
    arguments = plan_spec(make_machine(8), {"plc": make_realtime_vm(cores=2)}).vms["plc"].kernel_args
    assert arguments[:3] == ("isolcpus=managed_irq,domain,1-2", "nohz_full=1-2", "irqaffinity=0")
    assert "sysctl.kernel.timer_migration=0" in arguments


def test_plan_isolates_no_cpu_without_realtime_vm():
    assert plan_spec(make_machine(4), {"hmi": make_best_effort_vm()}).kernel_args == ()


@pytest.mark.parametrize(
    ("machine", "host", "code"),
    [
        (make_machine(4, kernel=make_kernel(NO_HZ_FULL=False)), {}, "kernel-feature-missing"),
        (make_machine(4, managers=frozenset({"tuned"})), {}, "competing-manager"),
        (make_machine(4), {"split_lock": "fatal"}, "split-lock-unavailable"),
        (make_machine(4), {"kernel_args": ["nohz-full=1"]}, "spec-invalid"),
        (make_machine(4), {"kernel_args": [f"a{n}={'x' * 99}" for n in range(20)]}, "cmdline-too-long"),
    ],
)
def test_unsupported_kernel_configuration_is_refused(machine, host, code):
    assert list(get_plan_errors(machine, host=host)) == [code]
