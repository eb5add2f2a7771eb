"""`host.kernel_args`, evaluated against the kernel parameter table."""

import re

import pytest
from msgspec.structs import replace

from partitioner.machine.load import load_machine
from partitioner.model.finding import Refused
from partitioner.planning.planner import make_plan
from partitioner.resources.kernel.plan.parameters import RULES
from tests.support.data import PROJECT
from tests.support.machines import PROCESSOR, make_i226, make_kernel, make_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    make_spec,
    plan_spec,
)

DETECTING = replace(PROCESSOR, flags=PROCESSOR.flags | {"split_lock_detect"})


def get_findings(arguments, target=None, vms=None, **top):
    """Return the severity and code of each finding that names the last of `arguments`."""
    try:
        findings = plan_spec(target or make_machine(4), vms, host={"kernel_args": arguments}, **top).findings
    except Refused as refused:
        findings = refused.findings
    return [(finding.severity, finding.code) for finding in findings if arguments[-1] in finding.message]


@pytest.mark.parametrize(
    "argument",
    "maxcpus=3 maxcpus=0 nr_cpus=2 possible-cpus=0x3 nosmp nohz=off nohz=0 highres=N nolapic_timer acpi=off "  # noqa: SIM905
    "tsc=unstable clocksource=hpet mem=1G ftrace=osnoise systemd.mask=rtpart.service "
    "systemd.cpu_affinity=0-3 single".split(),
)
def test_argument_that_defeats_the_plan_is_refused(argument):
    assert get_findings([argument]) == [("error", "cmdline-conflict")]


@pytest.mark.parametrize(
    "argument",
    "maxcpus=4 nr_cpus=64 nohz=on nosmt mem=8G clocksource=tsc systemd.cpu_affinity=0 intel_iommu=off cpufreq.off=1 "  # noqa: SIM905
    "modprobe.blacklist=kvm_amd,nouveau rdt=!l3cat intel_idle.max_cstate=1 mitigations=auto unknown=1".split(),
)
def test_argument_that_the_plan_does_not_depend_on_has_no_finding(argument):
    assert get_findings([argument]) == []


@pytest.mark.parametrize(
    ("argument", "severity"), [("nosmt", "error"), ("idle=poll", "error"), ("mitigations=auto,nosmt", "warning")]
)
def test_smt_arguments_conflict_with_a_plan_that_assigns_siblings(argument, severity):
    assert get_findings([argument], make_machine(4, smt=True)) == [(severity, "cmdline-conflict")]


@pytest.mark.parametrize(
    ("argument", "severity"),
    [
        ("idle=halt", "warning"),
        ("cpuidle.off=1", "warning"),
        ("intel_idle.max_cstate=0", "warning"),
        ("intel_pstate=disable", "error"),
        ("intel_pstate=no_hwp", "error"),
        ("cpufreq.off=1", "error"),
        ("initcall_blacklist=foo,intel_pstate_init", "error"),
        ("module_blacklist=pcspkr,kvm-intel", "error"),
        ("lockdown=integrity", "error"),
        ("debugfs=off", "error"),
    ],
)
def test_argument_that_disables_a_used_driver_is_reported(argument, severity):
    target = load_machine(PROJECT / "examples/machines/core-i7-13800hre.json")
    findings = get_findings([argument], target, {"plc": make_realtime_vm(frequency="base")})
    assert findings == [(severity, "cmdline-disables-driver")]


@pytest.mark.parametrize("argument", ["intel_iommu=off", "iommu=off", "intremap=off", "modprobe.blacklist=vfio-pci"])
def test_passthrough_requires_the_iommu_and_vfio(argument):
    vms = {"plc": make_realtime_vm(pci=["0000:03:00.0"])}
    assert get_findings([argument], make_machine(4, nics=[make_i226()]), vms) == [("error", "cmdline-disables-driver")]


def test_cache_allocation_requires_its_rdt_feature():
    target = load_machine(PROJECT / "examples/machines/xeon-2s.json")
    findings = get_findings(["rdt=cmt,!l3cat"], target, {"plc": make_realtime_vm(cache="25%")})
    assert findings == [("error", "cmdline-disables-driver")]


@pytest.mark.parametrize(
    "argument",
    "mitigations=off nopti spectre-v2=off mds=off nospectre_v1 kvm.nx_huge_pages=0 kvm-intel.vmentry_l1d_flush=never "  # noqa: SIM905
    "clearcpuid=smap pcie_acs_override=downstream,multifunction".split(),
)
def test_disabled_mitigation_is_a_warning(argument):
    assert get_findings([argument]) == [("warning", "mitigations-off")]


def test_argument_equal_to_a_spec_key_is_reported_once():
    result = plan_spec(make_machine(4), host={"mitigations": "off", "kernel_args": ["mitigations=off"]})
    assert (get_codes(result), result.kernel_args.count("mitigations=off")) == (["mitigations-off"], 1)


@pytest.mark.parametrize("argument", ["split_lock_detect=off", "split_lock_detect=ratelimit:5"])
def test_plan_does_not_audit_split_locks_that_the_kernel_cannot_detect(argument):
    result = plan_spec(make_machine(4, processor=DETECTING), host={"kernel_args": [argument]})
    assert (get_codes(result), "split-locks" in get_expected_values(result)) == (["split-lock-off"], False)


def test_repeatable_arguments_keep_their_order_and_get_unique_keys():
    arguments = ["console=ttyS2", "tsc=reliable", "console=tty3", "hugepagesz=1G", "hugepages=1", "hugepagesz=2M"]
    arguments += ["hugepages=1", "rd.luks.uuid=a", "rd.luks.uuid=b"]
    result = plan_spec(make_machine(4), host={"kernel_args": arguments})
    assert list(result.kernel_args[-len(arguments) :]) == arguments
    assert (result.kernel_args.count("tsc=reliable"), len(get_expected_values(result))) == (1, len(result.settings))


def test_argument_equivalent_to_a_planned_one_is_not_a_conflict():
    result = plan_spec(make_machine(4), host={"kernel_args": ["nohz-full=2,3", "quiet", "quiet"]})
    assert [argument for argument in result.kernel_args if re.match("nohz|quiet", argument)] == [
        "nohz-full=2,3",
        "quiet",
    ]


def test_two_values_of_a_parameter_that_keeps_one_are_refused():
    assert list(get_plan_errors(make_machine(4), host={"kernel_args": ["loglevel=3", "loglevel=7"]})) == [
        "spec-invalid"
    ]


def test_disabling_isolation_keeps_the_users_arguments():
    arguments = ["kvm.report_ignored_msrs=0", "tsc_early_khz=1800000", "tsc=noirqtime", "skew_tick=1"]
    result = make_plan(
        replace(make_spec(host={"kernel_args": arguments}), without=frozenset({"isolation"})), make_machine(4)
    )
    assert list(result.kernel_args) == arguments


def test_timer_arguments_are_accepted_without_a_realtime_vm():
    assert get_findings(["highres=off"], vms={"hmi": make_best_effort_vm()}) == []


def test_periodic_tsc_and_machine_check_timers_are_disabled():
    result = plan_spec(make_machine(4))
    assert {"tsc=reliable", "mce=ignore_ce"} <= set(result.vms["plc"].kernel_args)
    assert "tsc=reliable" in result.kernel_args
    stopping_tsc = replace(PROCESSOR, flags=PROCESSOR.flags - {"nonstop_tsc"})
    assert "tsc=reliable" not in plan_spec(make_machine(4, processor=stopping_tsc)).kernel_args


@pytest.mark.parametrize(
    ("release", "arguments", "expected"),
    [
        ("6.12.0-rt", [], ["rt-group-sched"]),
        ("6.12.0-rt", ["rt_group_sched=0"], ["rt-group-sched"]),
        ("6.17.0-rt", ["rt_group_sched=0"], []),
    ],
)
def test_rt_group_scheduling_is_reported_unless_disabled(release, arguments, expected):
    target = make_machine(4, kernel=make_kernel(release, RT_GROUP_SCHED=True))
    assert get_codes(plan_spec(target, host={"kernel_args": arguments})) == expected


def test_rules_use_normalised_names_and_valid_patterns():
    assert [rule.parameter for rule in RULES if "-" in rule.parameter] == []
    assert all(re.compile(rule.value_pattern) for rule in RULES)
