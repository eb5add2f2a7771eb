"""The demo's partition on a real kernel and libvirt. Each claim is read from the kernel, not from rtpart's audit.

The tests share one host and run in order. The host is on CPU 0, hmi on CPU 1, and plc on CPUs 2 and 3.
"""

import pytest

from tests.support.lab import get_json_codes, run_rtpart

pytestmark = pytest.mark.lab

TOUCHED = """
grep -H . /proc/irq/default_smp_affinity /proc/irq/*/smp_affinity_list /sys/devices/virtual/workqueue/cpumask \
  /proc/sys/vm/stat_interval /proc/sys/kernel/timer_migration /proc/sys/kernel/sched_rt_runtime_us \
  /sys/module/kvm/parameters/* /sys/kernel/debug/sched/fair_server/cpu*/runtime \
  /sys/devices/system/node/node*/hugepages/*/nr_hugepages /sys/kernel/mm/ksm/run \
  /sys/devices/system/machinecheck/*/check_interval
systemctl is-active irqbalance; virsh -q list --all; taskset -pc $(systemctl show -P MainPID bystander)
"""
THREADS = """
cd /proc/$(cat /run/libvirt/qemu/{}.pid)/task
for thread in *; do
  echo "$(cat $thread/comm)|$(awk '/^Cpus_allowed_list/ {{print $2}}' $thread/status)|$(chrt -p $thread | head -1)"
done
"""


def threads(host, name):
    """(CPUs, policy) of each thread, by its name."""
    found = {}
    for line in host.check(THREADS.format(name)).splitlines():
        thread, cpus, policy = line.split("|")
        found.setdefault(thread, set()).add((cpus, "FIFO" if "SCHED_FIFO" in policy else "other"))
    return found


def serial_irq(host):
    return host.check("awk -F: '/ttyS0/ {print $1}' /proc/interrupts").strip()


@pytest.fixture(scope="module")
def before(demo_host):
    """The host as someone left it, with values that are neither defaults nor ours."""
    demo_host.check(
        "echo 3 >/proc/sys/vm/stat_interval; echo 1 >/sys/kernel/mm/ksm/run;"
        "echo 5 >/proc/sys/vm/nr_hugepages;"
        "echo 1000 >/sys/module/kvm/parameters/halt_poll_ns; echo 3 >/proc/irq/default_smp_affinity;"
        f"echo 1,3 >/proc/irq/{serial_irq(demo_host)}/smp_affinity_list;"
        "systemd-run --unit=bystander -p Type=exec -p CPUAffinity=3 sleep 3600"
    )
    return {"values": demo_host.check(TOUCHED), "plan": demo_host.check("rtpart plan spec.toml --json")}


@pytest.fixture(scope="module")
def host(demo_host, before):
    assert run_rtpart(demo_host, "apply spec.toml")["changed"]
    run_rtpart(demo_host, "up")
    return demo_host


def test_vcpus_are_pinned_and_fifo_and_everything_else_is_on_the_hosts_cpu(host):
    plc, hmi = threads(host, "plc"), threads(host, "hmi")
    assert (plc.pop("CPU 0/KVM"), plc.pop("CPU 1/KVM")) == ({("2", "FIFO")}, {("3", "FIFO")})
    assert hmi.pop("CPU 0/KVM") == {("1", "other")}
    assert set().union(*plc.values(), *hmi.values()) == {("0", "other")}
    assert host.check("cd /sys/devices/system/cpu; cat isolated nohz_full").split() == ["2-3", "2-3"]
    assert host.check("taskset -pc $(systemctl show -P MainPID bystander)").split()[-1] == "0"


def test_both_vms_are_in_huge_pages_and_those_of_others_stay_free(host):
    assert host.check("awk '/^HugePages_(Total|Free)/ {print $2}' /proc/meminfo").split() == ["261", "5"]
    for vm in ("plc", "hmi"):
        assert "262144 kB" in host.check(f"grep HugetlbPages /proc/$(cat /run/libvirt/qemu/{vm}.pid)/status")


def test_every_interrupt_that_can_move_is_on_the_hosts_cpu(host):
    movable = (
        "for f in /proc/irq/*/smp_affinity_list; do v=$(cat $f); (/bin/echo $v >$f) 2>/dev/null && echo $v; done; true"
    )
    affinities = host.check(movable).split()
    assert len(affinities) > 10
    assert set(affinities) == {"0"}


def test_applying_and_planning_again_change_nothing(host, before):
    assert not run_rtpart(host, "apply spec.toml")["changed"]
    assert host.check("rtpart plan spec.toml --json") == before["plan"]


def test_samples_arrive_from_the_guest_with_an_injected_stall_in_them(host):
    (run,) = run_rtpart(host, "measure --vm plc --load cpu --duration 4s --inject-stall 995ms --out run", code=1)[
        "runs"
    ]
    (loop,) = run["loops"]
    assert run["representative"] is False
    assert loop["cycles"] > 0
    assert loop["missed"] >= 99
    assert max(loop["wakeup_ns"]["max"], loop["execution_ns"]["max"]) >= 995_000_000


def test_the_process_that_reads_the_guest_is_unprivileged_and_on_the_hosts_cpu(host):
    status = host.check("cat /proc/$(pgrep -P $(systemctl show -P MainPID rtpart-collector-plc))/status")
    fields = {name: value.split() for name, _, value in (line.partition(":") for line in status.splitlines())}
    assert "0" not in fields["Uid"]
    assert fields["Cpus_allowed_list"] == ["0"]


def test_an_irq_and_a_thread_moved_by_hand_are_found_and_put_back(host):
    irq = serial_irq(host)
    host.check(f"echo 3 >/proc/irq/{irq}/smp_affinity_list; taskset -pc 2 $(systemctl show -P MainPID bystander)")
    audit = run_rtpart(host, "audit", code=1)
    assert get_json_codes(audit) == ["irq-on-rt-core", "foreign-task-on-rt-core"]
    assert f"IRQ {irq} (ttyS0)" in audit["findings"][0]["message"]
    assert run_rtpart(host, "apply spec.toml")["written"] == ["irqs", "tasks"]
    assert host.check(f"cat /proc/irq/{irq}/smp_affinity_list").strip() == "0"


def test_the_audit_passes_after_a_daemon_reload_and_a_libvirt_restart(host):
    host.check("systemctl daemon-reload; systemctl restart libvirtd")
    assert run_rtpart(host, "audit")["ok"]


def test_undo_waits_for_the_plc_and_then_restores_every_value(host, before):
    assert "rt-vm-running" in get_json_codes(run_rtpart(host, "undo", code=2))
    run_rtpart(host, "down")
    run_rtpart(host, "undo")
    assert host.check(TOUCHED) == before["values"]


def test_irqbalance_is_stopped_and_given_back(host):
    host.check("systemctl start irqbalance")
    run_rtpart(host, "apply spec.toml")
    assert host.run("systemctl is-active irqbalance").out.strip() == "inactive"
    run_rtpart(host, "undo")
    assert host.check("systemctl is-active irqbalance").strip() == "active"


def test_a_plan_with_other_arguments_is_staged_and_touches_nothing(host):
    host.put(
        "/root/other.toml", host.get("/root/spec.toml").replace(b'role = "realtime"', b'role = "realtime"\ncpus = "1"')
    )
    host.check("systemctl stop irqbalance")
    values = host.check(TOUCHED)
    assert get_json_codes(run_rtpart(host, "apply other.toml", code=4)) == ["reboot-pending", "bootloader-unsupported"]
    assert get_json_codes(run_rtpart(host, "up", code=4)) == ["reboot-pending"]
    assert host.check(TOUCHED) == values
