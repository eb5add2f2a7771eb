from pathlib import Path

import pytest

from partitioner.measure.request import Request
from partitioner.measure.target import choose_cpu, choose_vm, read_claimed_cpus, refuse_running_vms
from partitioner.model.finding import Failure
from partitioner.system.host import System
from tests.support.agents import make_test_plan, make_vm_plan
from tests.support.machines import make_machine

PLC, HMI = make_vm_plan("realtime", {6}), make_vm_plan("best-effort", {2, 3})
MACHINE = make_machine(4, smt=True)


def select_vm(plan, running=("plc", "hmi"), **options):
    return choose_vm(Request(out=Path(), **options), plan, frozenset(running), MACHINE.cpus)


def select_cpu(claims=None, isolated=(), machine=MACHINE, **options):
    return choose_cpu(
        Request(out=Path(), **options), machine, claims or {}, machine.cpus - set(isolated), frozenset(isolated)
    )


def test_choose_vm_selects_realtime_vm_and_loads_running_agents():
    plan = make_test_plan(plc=PLC, hmi=HMI, off=HMI, windows=make_vm_plan("best-effort", {4}, agent=False))
    target = select_vm(plan, ("plc", "hmi", "windows"), load="cpu")
    assert (target.vm, target.load_vms, target.housekeeping_cpus) == ("plc", ("hmi",), {0})


@pytest.mark.parametrize(
    ("select_target", "code", "exit_code", "expected_text"),
    [
        (lambda: select_vm(None), "not-applied", 2, "no plan"),
        (lambda: select_vm(make_test_plan(plc=PLC, other=PLC)), "vm-unknown", 2, "plc, other"),
        (lambda: select_vm(make_test_plan(hmi=HMI)), "vm-unknown", 2, "no real-time VM"),
        (lambda: select_vm(make_test_plan(plc=PLC, hmi=HMI), vm="hmi"), "vm-unknown", 2, "hmi"),
        (lambda: select_vm(make_test_plan(plc=PLC), ()), "no-data", 1, "not running"),
        (
            lambda: select_vm(make_test_plan(plc=make_vm_plan("realtime", {6}, agent=False))),
            "no-data",
            1,
            "not measured",
        ),
        (
            lambda: select_vm(make_test_plan(plc=PLC, hmi=HMI), ("plc",), load="cpu"),
            "load-impossible",
            2,
            "best-effort",
        ),
        (lambda: select_cpu(cpu=8), "cpulist-invalid", 2, "CPU 8"),
        (lambda: select_cpu({"plc": frozenset({6})}, cpu=7), "cpu-in-use", 2, "plc"),
        (lambda: select_cpu({"plc": MACHINE.cpus}), "cpu-in-use", 2, "plc"),
        (lambda: select_cpu(machine=make_machine(1), load="cpu"), "load-impossible", 2, "CPU"),
    ],
)
def test_selection_refuses_unmeasurable_target(select_target, code, exit_code, expected_text):
    with pytest.raises(Failure, match=expected_text) as failure:
        select_target()
    assert (failure.value.findings[0].code, failure.value.exit_code) == (code, exit_code)


def test_choose_cpu_prefers_isolated_cpu():
    assert select_cpu(isolated={2, 3}).loop_cpus == {3}


def test_choose_cpu_avoids_running_vms_and_separates_load():
    target = select_cpu({"plc": frozenset({6})}, load="cpu")
    assert (target.loop_cpus, target.load_cpus) == ({5}, {0, 1, 2, 3})


def test_unmanaged_vm_claims_its_pinned_cpus(tmp_path):
    system = System(tmp_path)
    xml = b"<domstatus><domain><vcpu>2</vcpu><cputune><vcpupin vcpu='0' cpuset='2-3'/></cputune></domain></domstatus>"
    system.save_file("/run/libvirt/qemu/other.xml", xml)
    assert read_claimed_cpus(system, make_test_plan(plc=PLC, hmi=HMI), frozenset({"plc", "other"})) == {
        "plc": {6},
        "other": {2, 3},
    }


def test_stop_remedy_quotes_unmanaged_vm_name():
    with pytest.raises(Failure) as refusal:
        refuse_running_vms(make_test_plan(plc=PLC), {"plc", "old; reboot"}, "it is in the way")
    assert [(finding.code, finding.remedy.partition(": ")[2]) for finding in refusal.value.findings] == [
        ("vm-running", "virsh shutdown 'old; reboot'"),
        ("rt-vm-running", "rtpart down plc"),
    ]
