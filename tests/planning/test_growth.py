"""Planning cost, counted in function calls so that the load of the test machine does not matter."""

import cProfile

import pytest

from partitioner.model.units import GIB
from partitioner.planning.planner import make_plan
from tests.support.machines import make_machine
from tests.support.specs import make_realtime_vm, make_spec


def count_planning_calls(vm_count, cores_per_l3):
    core_count = 16 * vm_count
    target = make_machine(
        cores_per_l3 or core_count, l3_per_node=core_count // (cores_per_l3 or core_count), memory=256 * GIB
    )
    vms = make_spec({f"plc{index}": make_realtime_vm(cores=4) for index in range(vm_count)})
    with cProfile.Profile() as profile:
        make_plan(vms, target)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("cores_per_l3", [None, 32])
def test_tenfold_vms_and_cpus_cost_at_most_twelvefold(cores_per_l3):
    count_planning_calls(2, cores_per_l3)  # excludes imports and one-time caches from the comparison
    assert count_planning_calls(60, cores_per_l3) <= 12 * count_planning_calls(6, cores_per_l3)
