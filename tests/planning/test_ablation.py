import pytest
from lxml import etree
from msgspec.structs import replace

from partitioner.model.finding import Refused
from partitioner.planning.ablation import FEATURES
from partitioner.planning.planner import make_plan
from partitioner.resources.common.domains import get_domain_xml
from tests.support.machines import make_machine
from tests.support.specs import make_realtime_vm, make_spec

MACHINE = make_machine(4)


def plan_without(*features):
    return make_plan(replace(make_spec(), without=frozenset(features)), MACHINE)


def get_disabled_keys(result):
    return {setting.key for setting in result.settings if not setting.enforced}


def test_unpartitioned_vm_pins_only_its_loop_vcpu():
    partitioned, unpartitioned = plan_without(), plan_without(*FEATURES)
    plc, hmi = (etree.fromstring(get_domain_xml(unpartitioned)[name]) for name in ("plc", "hmi"))
    (core,) = partitioned.vms["plc"].realtime_cpus
    assert plc.xpath("cputune/*/@cpuset") == ["0-3", str(core), "0-3"]
    assert set(hmi.xpath("cputune/*/@cpuset")) == {"0-3"}
    assert plc.xpath("cputune/vcpusched | memoryBacking | numatune") == []
    assert not any(argument.startswith(("isolcpus", "nohz_full")) for argument in unpartitioned.kernel_args)
    assert unpartitioned.vms["plc"].uuid == partitioned.vms["plc"].uuid


@pytest.mark.parametrize(
    ("feature", "key"),
    [("irq", "irqs"), ("exclusive_cores", "tasks"), ("scheduling", "/proc/sys/kernel/sched_rt_runtime_us")],
)
def test_single_feature_is_disabled_without_changing_kernel_arguments(feature, key):
    others = plan_without(*(set(FEATURES) - {feature}))
    assert key in get_disabled_keys(plan_without(feature)) - get_disabled_keys(others)
    assert plan_without(feature).kernel_args == plan_without().kernel_args


def test_pmu_option_configures_domain_and_agent_and_requires_counters():
    spec = make_spec({"plc": make_realtime_vm(pmu=True)})
    result = make_plan(spec, replace(MACHINE, processor=replace(MACHINE.processor, flags=frozenset({"arch_perfmon"}))))
    assert etree.fromstring(get_domain_xml(result)["plc"]).xpath("features/pmu/@state") == ["on"]
    assert "rtpart.pmu=1" in result.vms["plc"].kernel_args
    with pytest.raises(Refused, match="no hardware counters"):
        make_plan(spec, replace(MACHINE, processor=replace(MACHINE.processor, flags=frozenset())))
