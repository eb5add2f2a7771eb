import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.system.vms import vm_state
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.support.hosts import make_partitioned_host
from tests.support.kernel import KTHREAD, PER_CPU, POOL
from tests.support.machines import make_kernel, make_machine
from tests.support.specs import get_codes, make_best_effort_vm, make_realtime_vm, make_spec

CLOSED = make_spec({"plc": make_realtime_vm(agent=False), "hmi": make_best_effort_vm(agent=False)})
HMI, PLC = 1000, 2000


@pytest.fixture
def host(tmp_path):
    """Host on CPU 0, hmi on 1, plc on 2 and 3, both running."""
    host, plan = make_partitioned_host(tmp_path, CLOSED)
    for name in plan.vms:
        host.start_vm(plan, name)
    assert audit_host(host).ok
    return host


def redefine_domain(host, old, new):
    xml = connect_hypervisor(host).get_definition("plc")
    assert old in xml
    connect_hypervisor(host).define_domain(xml.replace(old, new))


DRIFTS = {
    "irq on a loop CPU": (lambda host: host.add_irq(131, "eth", {3}), "irq-on-rt-core"),
    "irq on the HMI's CPU": (lambda host: host.add_irq(131, "eth", {1}), "drift"),
    "new irq": (lambda host: host.add_irq(150, "eth", {0, 1, 2, 3}), "irq-on-rt-core"),
    "default mask": (lambda host: host.put_file("/proc/irq/default_smp_affinity", "f"), "drift"),
    "workqueue mask": (lambda host: host.put_file("/sys/devices/virtual/workqueue/cpumask", "3"), "drift"),
    "irqbalance": (lambda host: host.start_unit("irqbalance"), "irqbalance-conflict"),
    "huge pages": (lambda host: host.put_file(POOL, 12), "hugepages-short"),
    "pinned task": (lambda host: host.add_thread(77, "a) (b", {3}), "foreign-task-on-rt-core"),
    "stranded task": (lambda host: host.add_thread(77, "sh", {0, 1, 2, 3}, last_cpu=2), "foreign-task-on-rt-core"),
    "emulator": (lambda host: host.set_affinity(PLC, {3}), "emulator-on-rt-core"),
    "vhost": (lambda host: host.add_thread(78, f"vhost-{PLC}", {3}, flags=KTHREAD), "emulator-on-rt-core"),
    "spawned by a vCPU": (
        lambda host: host.add_thread(PLC + 9, "kvm-nx-lpage-re", {2}, PLC, fifo=1, cgroup="/plc/vcpu0"),
        "emulator-on-rt-core",
    ),
    "floating vCPU": (lambda host: host.set_affinity(HMI + 1, {1, 2, 3}), "floating-on-isolated"),
    "moved vCPU": (lambda host: host.set_affinity(PLC + 2, {2}), "drift"),
    "vCPU not FIFO": (lambda host: host.set_fifo(PLC + 2, None), "drift"),
    "FIFO HMI": (lambda host: host.set_fifo(HMI + 1, 50), "drift"),
    "edited definition": (lambda host: redefine_domain(host, "<vcpupin vcpu='1' cpuset='3'/>", ""), "drift"),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_named_and_apply_repairs_it(host, name):
    disturb, code = DRIFTS[name]
    disturb(host)
    drifted = host.capture_state()
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (False, [code])
    assert [row.state for row in result.settings if row.state != "ok"] == ["drift"]
    assert host.capture_state() == drifted
    apply_plan(host, CLOSED, "spec.toml")
    assert audit_host(host).ok


def test_moved_irq_finding_names_owner_expected_found_and_remedy(host, rtpart):
    host.add_irq(131, "enp3s0-TxRx-2", {0, 1, 2, 3})
    host.start_unit("irqbalance")
    result = rtpart("audit", system=host)
    assert result.code == 1
    assert (
        "IRQ 131 (enp3s0-TxRx-2) runs on CPU 3, which belongs to plc\n"
        "       expected 0, found 0-3; irqbalance is running\n"
        "       fix: rtpart apply spec.toml\n"
    ) in result.out


@pytest.mark.parametrize("release", ["6.1.0", "6.12.0"])
def test_interrupts_that_the_kernel_manages_do_not_fail(tmp_path, release):
    host, _ = make_partitioned_host(tmp_path, machine=make_machine(4, kernel=make_kernel(release)))
    host.add_irq(40, "nvme0q4", {3}, managed=True)
    host.add_irq(41, "nvme0q1", {0, 2}, managed=True)
    host.add_irq(42, "eth", {2})
    apply_plan(host, make_spec(), "spec.toml")
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (True, ["irq-on-rt-core"])
    assert "nvme0q1" in result.findings[0].message


def test_per_cpu_kernel_threads_and_wide_masks_on_other_cpus_pass_audit(host):
    host.add_thread(30, "ksoftirqd/3", {3}, flags=KTHREAD | PER_CPU)
    host.add_thread(31, "irq/40-nvme0q4", {2, 3}, flags=KTHREAD)
    host.add_thread(32, "sshd", {0, 1, 2, 3}, last_cpu=1)
    assert audit_host(host).ok


def test_argument_that_the_kernel_ignored_is_not_active(host):
    host.put_file("/sys/devices/system/cpu/nohz_full", "(null)")
    assert get_codes(audit_host(host)) == ["cmdline-not-active"]


def test_reboot_without_the_arguments_is_drift_and_not_pending(host, rtpart):
    host.boot_kernel()
    result = rtpart("audit", "--json", system=host)
    assert (result.code, result.codes[0]) == (1, "cmdline-not-active")
    assert "reboot-pending" not in {row["state"] for row in result.json["settings"]}


def test_arguments_count_however_their_lists_are_spelled(host):
    line = host.read_text("/proc/cmdline")
    host.put_file(
        "/proc/cmdline", line.replace("managed_irq,domain,2-3", "domain,managed_irq,3,2").replace("skew_", "skew-")
    )
    assert audit_host(host).ok


def test_value_that_cannot_be_read_is_unknown_and_fails(host):
    host.remove_file("/sys/kernel/debug/sched/fair_server/cpu3/runtime")
    result = audit_host(host)
    assert not result.ok
    assert [row.state for row in result.settings if row.fails] == ["unknown"]


def test_cpu_that_went_offline_fails(host):
    host.put_file("/sys/devices/system/cpu/online", "0-2")
    assert get_codes(audit_host(host)) == ["cpus-changed"]


def test_vm_that_died_fails_and_one_never_started_does_not(host):
    host.stop_vm("plc")
    assert audit_host(host).ok
    vm_state.mark_started(host, "plc")
    assert get_codes(audit_host(host)) == ["vm-not-running"]


def test_guest_ram_outside_huge_pages_fails(host):
    host.put_file(f"/proc/{PLC}/status", "HugetlbPages:\t0 kB")
    assert get_codes(audit_host(host)) == ["hugepages-short"]


def test_silent_agent_is_no_data_and_never_a_pass(tmp_path):
    host, plan = make_partitioned_host(tmp_path)
    host.start_vm(plan, "plc")
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (False, ["no-data"])


def test_split_lock_is_attributed_to_correct_guest(tmp_path):
    machine = make_machine(4)
    machine = replace(
        machine, processor=replace(machine.processor, flags=machine.processor.flags | {"split_lock_detect"})
    )
    host, plan = make_partitioned_host(tmp_path, CLOSED, machine)
    for name in plan.vms:
        host.start_vm(plan, name)
    host.log.append(
        f"4,9,1,-;x86/split lock detection: #AC: CPU 0/KVM/{HMI + 1} took a split_lock trap at address: 0x1"
    )
    (finding,) = audit_host(host).findings
    assert (finding.code, finding.message.split()[0]) == ("guest-split-lock", "hmi")


def test_audit_without_a_plan_fails(rtpart):
    result = rtpart("audit", "--json")
    assert (result.code, result.codes) == (1, ["not-applied"])
