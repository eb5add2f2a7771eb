import re

from hypothesis import HealthCheck, given, settings

from partitioner.cli.views.map import print_map
from partitioner.model.plan import HostPlan, Plan, Vcpu, VmPlan
from partitioner.model.units import GIB
from tests.support.machines import draw_machine, make_machine


def make_vm(role, cpus, vcpus, loops=()):
    pinned = tuple(Vcpu(frozenset(vcpu_cpus)) for vcpu_cpus in vcpus)
    return VmPlan(role, "", frozenset(cpus), frozenset(loops), pinned, GIB, frozenset({0}), None, (), True, True, None)


def make_plan(host, **vms):
    return Plan(name="machine", findings=(), host=HostPlan(frozenset(host)), kernel_args=(), vms=vms, settings=())


def test_map_shows_owner_of_each_core_without_colour(capsys):
    plc = make_vm("realtime", {2, 3, 4, 5}, [{2}, {4}], {4})
    print_map(
        make_machine(3, smt=True, modules=1),
        make_plan({0, 1}, plc=plc, hmi=make_vm("best-effort", {6, 7, 8}, [{6, 7, 8}])),
    )
    assert capsys.readouterr().out.splitlines() == [
        "node 0: socket 0, 7 cores, 16 GiB",
        "  L3 of CPUs 0-9",
        "    P-cores [0,1 host] [2 plc housekeeping | 3 idle] [4 plc loop | 5 idle]",
        "    E-cores ([6 hmi] [7 hmi] [8 hmi] [9 unused])",
        "[ ] a core and its CPUs   ( ) cores that share an L2",
        "",
        "host    CPUs 0-1",
        "plc     real-time: loop on CPU 4; housekeeping on CPU 2; idle CPUs 3,5; 1 GiB",
        "hmi     best-effort: CPUs 6-8; 1 GiB",
        "unused  CPU 9",
    ]


def test_map_marks_housekeeping_cpu_as_shared(capsys):
    print_map(
        make_machine(2),
        make_plan({0}, plc=make_vm("realtime", {1}, [{0}, {1}], {1}), hmi=make_vm("best-effort", (), [{0}])),
    )
    output = capsys.readouterr().out
    assert "[0 host] [1 plc loop]" in output
    assert "housekeeping on CPU 0 (shared with the host)" in output
    assert "best-effort: CPU 0 (shared with the host)" in output


def test_map_names_missing_l3_nodes_and_offline_cpus(capsys):
    print_map(make_machine(0, modules=1, l3_per_node=0, numa=False, offline={3}))
    assert capsys.readouterr().out.splitlines() == [
        "machine: socket 0, 3 cores, 16 GiB",
        "  no L3",
        "    cores   ([0] [1] [2])",
        "[ ] a core and its CPUs   ( ) cores that share an L2   offline: CPU 3",
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(draw_machine())
def test_map_draws_every_core_once_within_width(capsys, machine):
    print_map(machine)
    output = capsys.readouterr().out
    drawn = [frozenset(map(int, cell.split(","))) for cell in re.findall(r"\[([\d,]+)\]", output)]
    assert sorted(drawn, key=min) == [core.cpus for core in machine.cores]
    assert max(len(line) for line in output.splitlines() if line.startswith("    ")) <= 100
