"""What other software on the host can do to a running partition. The host is on CPU 0, hmi on 1, plc on 2 and 3."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from partitioner.enforce.apply import apply, reconcile
from partitioner.enforce.audit import audit
from partitioner.enforce.undo import undo
from partitioner.model.finding import CheckFailed
from partitioner.system.paths import GUEST
from partitioner.system.threads import read_thread
from tests.support.hosts import booted_for, partitioned
from tests.support.kernel import KTHREAD, LIBVIRTD_PID, PER_CPU, WATCHDOG_CPUS, ModelHost
from tests.support.specs import closed_guests, codes, failure

HMI, PLC = 1000, 2000
CGROUPS, TRACING, UNITS = "/sys/fs/cgroup", "/sys/kernel/tracing", "/etc/systemd/system"
PLC_SCOPE = r"machine.slice/machine-qemu\x2d1\x2dplc.scope"
MASKED = Path("/dev/null")
TRACER = "foreign-task-on-rt-core"


@pytest.fixture
def host(tmp_path):
    host, plan = partitioned(tmp_path, closed_guests())
    for name in plan.vms:
        host.start_vm(plan, name)
    for index, leaf in enumerate(("emulator", "vcpu0", "vcpu1")):
        host.put(f"/proc/{PLC}/task/{PLC + index}/cgroup", f"0::/{PLC_SCOPE}/libvirt/{leaf}")
        host.put(f"{CGROUPS}/{PLC_SCOPE}/libvirt/{leaf}/cpu.max", "max 100000")
    return host


def put_files(host, files):
    for path, text in files.items():
        if text is MASKED:
            host.path(path).symlink_to(MASKED)
        else:
            host.put(path, text)


def make_cpuset(cgroup, effective, configured=None, resource="cpus"):
    path = f"{CGROUPS}/{cgroup}/cpuset.{resource}"
    return {f"{path}.effective": effective, path: effective if configured is None else configured}


def get_only_error(host):
    result = audit(host)
    assert not result.ok
    (finding,) = result.findings
    return finding


@pytest.mark.parametrize(
    ("files", "code", "remedy"),
    [
        ({f"{CGROUPS}/{PLC_SCOPE}/libvirt/vcpu1/cpu.max": "1000 100000"}, "drift", "--live --set vcpu_quota=-1"),
        ({f"{CGROUPS}/{PLC_SCOPE}/libvirt/emulator/cpu.max": "1000 100000"}, "drift", "emulator_quota=-1"),
        ({f"{CGROUPS}/{PLC_SCOPE}/cpu.max": "1000 100000"}, "drift", r"'machine-qemu\x2d1\x2dplc.scope' CPUQuota="),
        ({f"{CGROUPS}/machine.slice/cpu.max": "390000 100000"}, "drift", "machine.slice CPUQuota="),
        ({f"{CGROUPS}/machine.slice/cgroup.freeze": 1}, "drift", "machine.slice/cgroup.freeze"),
        ({f"{CGROUPS}/hmi/cgroup.freeze": 1}, "drift", "hmi/cgroup.freeze"),
        (make_cpuset("machine.slice", "0-2") | make_cpuset(PLC_SCOPE, "0-2", ""), "drift", "AllowedCPUs=0-3"),
        (make_cpuset("machine.slice", "0-2", ""), "drift", "cpuset partition"),
        (make_cpuset("machine.slice", "1", resource="mems"), "drift", "AllowedMemoryNodes=0-1"),
        ({f"{TRACING}/current_tracer": "hwlat", f"{TRACING}/tracing_cpumask": "1"}, TRACER, "echo nop"),
        ({f"{TRACING}/current_tracer": "osnoise", f"{TRACING}/osnoise/cpus": "3"}, TRACER, "echo nop"),
        ({f"{TRACING}/current_tracer": "function", f"{TRACING}/tracing_cpumask": "f"}, TRACER, "echo nop"),
        ({f"{TRACING}/instances/a b/current_tracer": "timerlat"}, TRACER, "a b/current_tracer'"),
        ({f"{UNITS}/libvirtd.service": MASKED}, "autostart-missing", "systemctl unmask libvirtd.service"),
        ({"/usr/lib/systemd/system/libvirtd.service": "[Unit]"}, "autostart-missing", "systemctl enable libvirtd"),
        ({f"{UNITS}/virtlogd.socket": MASKED}, "autostart-missing", "systemctl unmask virtlogd.socket"),
        (
            {"/usr/lib/systemd/system/virtqemud.service": "[Unit]", f"{UNITS}/virtqemud.socket": MASKED},
            "autostart-missing",
            "systemctl unmask virtqemud.socket",
        ),
    ],
)
def test_observed_disturbance_fails_audit_and_is_not_changed_by_reconcile(host, files, code, remedy):
    put_files(host, files)
    finding = get_only_error(host)
    assert (finding.code, remedy in finding.remedy) == (code, True), finding
    assert reconcile(host)[1].written == ()


def test_harmless_limits_and_tracers_pass(host):
    put_files(host, make_cpuset("machine.slice", "0-3"))
    host.put(f"{CGROUPS}/hmi/cpu.max", "1000 100000")
    put_files(host, {f"{TRACING}/current_tracer": "osnoise", f"{TRACING}/osnoise/cpus": "0-1"})
    host.put(f"{TRACING}/instances/events/current_tracer", "nop")
    host.add_thread(70, "osnoise/1", {1}, flags=KTHREAD | PER_CPU)
    put_files(host, {f"{UNITS}/libvirtd.service": MASKED, "/usr/lib/systemd/system/virtqemud.service": "[Unit]"})
    host.put(f"{UNITS}/sockets.target.wants/virtqemud.socket", "")
    result = audit(host)
    assert (result.ok, result.findings) == (True, ())


def test_cgroup_v1_quota_fails_audit(host):
    host.put(f"/proc/{PLC}/task/{PLC + 2}/cgroup", "3:cpu,cpuacct:/machine.slice\n1:name=systemd:/machine.slice")
    host.put(f"{CGROUPS}/cpu,cpuacct/machine.slice/cpu.cfs_quota_us", 1000)
    assert "CPU quota" in get_only_error(host).message


def test_invisible_cgroup_is_unknown(host):
    shutil.rmtree(host.path(f"{CGROUPS}/machine.slice"))
    assert get_only_error(host).code == "state-unknown"


def test_cpuset_of_machine_slice_fails_audit_before_vm_starts(host):
    host.stop_vm("plc")
    put_files(host, make_cpuset("machine.slice", "0-1"))
    assert "machine.slice restricts cpuset.cpus of plc" in get_only_error(host).message


@pytest.mark.parametrize(("name", "flags"), [("osnoise/3", PER_CPU), ("timerlat/3", PER_CPU), ("hwlatd", 0)])
def test_tracer_thread_fails_audit_without_tracefs(host, name, flags):
    host.add_thread(70, name, {3}, flags=KTHREAD | flags)
    assert name in get_only_error(host).message


@pytest.mark.parametrize("name", ["rcu_preempt", "jbd2/sda1-8", "kcompactd0", "irq/131-enp3s0"])
def test_unbound_kernel_thread_on_realtime_cpu_fails_audit_and_is_moved(host, name):
    host.add_thread(70, name, {3}, flags=KTHREAD)
    assert get_only_error(host).code == "foreign-task-on-rt-core"
    assert (reconcile(host)[1].written, read_thread(host, 70, 70).cpus) == (("tasks",), {0})


def test_lockup_detector_on_realtime_cpu_fails_audit_and_is_moved(host):
    host.put(WATCHDOG_CPUS, "0-3")
    assert get_only_error(host).code == "drift"
    assert (reconcile(host)[1].written, host.read(WATCHDOG_CPUS)) == ((WATCHDOG_CPUS,), "0-1")


def test_kernel_without_lockup_detector_can_be_partitioned(tmp_path):
    host = booted_for(ModelHost(tmp_path), closed_guests())
    host.remove(WATCHDOG_CPUS)
    apply(host, closed_guests(), "spec.toml")
    assert audit(host).ok


def test_missing_built_in_guest_fails_audit(tmp_path):
    host, _ = partitioned(tmp_path)
    shutil.rmtree(host.path(GUEST))
    assert get_only_error(host).code == "guest-image-missing"


def test_missing_python_environment_fails_audit(host, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/bin/python3")
    findings = [finding for finding in audit(host).findings if finding.code == "autostart-missing"]
    assert [finding.message.split()[0] for finding in findings] == ["/absent/bin/python3"]


def test_python_environment_on_tmpfs_fails_audit(host):
    host.put("/proc/mounts", f"/dev/sda1 / ext4 rw 0 0\ntmpfs {sys.prefix} tmpfs rw 0 0")
    assert f"the tmpfs {sys.prefix}" in get_only_error(host).message


def test_oom_scores_protect_realtime_qemu_and_services_but_no_other_qemu(host):
    host.start_libvirtd()
    host.put(f"{CGROUPS}/system.slice/rtpart-collector-plc.service/cgroup.procs", 600)
    paths = [f"/proc/{pid}/oom_score_adj" for pid in (PLC, HMI, LIBVIRTD_PID, 600)]
    put_files(host, dict(zip(paths, (-900, -900, -5, 0), strict=True)))
    assert codes(audit(host)) == ["drift"] * 4
    reconcile(host)
    assert [host.read_int(path) for path in paths] == [-1000, 0, -900, -900]
    for name in ("plc", "hmi"):
        host.stop_vm(name)
    undo(host)
    assert host.read_int(paths[2]) == -5


def test_up_names_unit_whose_cpuset_is_realtime_cpu(host, rtpart):
    host.add_thread(70, "sleep", {3}, cgroup="/system.slice/logger.service")
    put_files(host, make_cpuset("system.slice/logger.service", "3"))
    host.add_thread(71, "sleep", {3}, cgroup="/system.slice/wide.service")
    put_files(host, make_cpuset("system.slice/wide.service", "1,3"))
    result = rtpart("up", "plc", "--json", system=host)
    assert (result.code, "logger.service" in result.json["findings"][0]["message"]) == (1, True)
    assert {finding["remedy"] for finding in result.json["findings"]} == {
        "systemctl set-property logger.service AllowedCPUs=0 && rtpart apply spec.toml"
    }
    assert read_thread(host, 71, 71).cpus == {1}


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_irq_on_realtime_cpu_is_unknown_when_probe_write_fails(host, number):
    def refuse_write(*_):
        raise OSError(number, os.strerror(number))

    host.add_irq(131, "eth", {3})
    host.rules.insert(0, ("/proc/irq/.*", refuse_write))
    assert "IRQ 131 (eth)" in get_only_error(host).message
    assert [row.state for row in audit(host).settings if row.fails] == ["unknown"]


def test_effective_affinity_on_realtime_cpu_fails_audit_and_is_repaired(host):
    host.add_irq(50, "")
    put_files(host, {f"/proc/irq/{number}/effective_affinity_list": 3 for number in (50, 131)})
    finding = get_only_error(host)
    assert (finding.code, finding.message.split(",")[0]) == ("irq-on-rt-core", "IRQ 131 (enp3s0-TxRx-2) runs on CPU 3")
    assert (reconcile(host)[1].written, audit(host).ok) == (("irqs",), True)


def test_vector_exhaustion_is_reported_and_other_irqs_are_moved(host):
    host.put("/proc/irq/1/effective_affinity_list", 3)
    host.without_vector.add(1)
    host.add_irq(131, "eth", {3})
    assert failure(CheckFailed, apply, host, closed_guests(), "spec.toml")[0] == "irq-vectors-exhausted"
    assert codes(reconcile(host)[1]) == ["irq-vectors-exhausted"]
    assert host.read("/proc/irq/131/effective_affinity_list") == "0"


def test_pending_move_is_warning_until_irq_fires_without_moving(host):
    host.add_irq(131, "eth", {3})
    host.put("/sys/kernel/irq/131/per_cpu_count", "4,0,0,9")
    host.rules.insert(0, ("/proc/irq/131/.*", lambda match, text: text == "?" or host.put(match[0], text)))
    reconcile(host)
    result = audit(host)
    assert (result.ok, codes(result)) == (True, ["irq-on-rt-core"])
    host.put("/sys/kernel/irq/131/per_cpu_count", "4,0,0,10")
    reconcile(host)
    assert get_only_error(host).code == "irq-on-rt-core"
