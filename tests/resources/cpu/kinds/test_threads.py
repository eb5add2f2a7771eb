from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.system.threads import read_thread
from tests.support.hosts import boot_for_spec, make_partitioned_host
from tests.support.kernel import KTHREAD, PER_CPU, ModelHost
from tests.support.specs import get_codes, make_agentless_vms


def test_cpu_threads_of_polling_vcpu_are_raised_audited_and_restored(tmp_path):
    spec = make_agentless_vms({"guest_idle": "poll"})
    host = boot_for_spec(ModelHost(tmp_path), spec)
    threads = {20: ("ktimers/3", 1), 21: ("ksoftirqd/3", 0), 22: ("ktimers/1", 1), 23: ("migration/3", 99)}
    for tid, (name, fifo) in threads.items():
        host.add_thread(tid, name, {int(name[-1])}, fifo=fifo, flags=KTHREAD | PER_CPU)

    def read_priorities():
        return [read_thread(host, tid, tid).fifo for tid in threads]

    apply_plan(host, spec, "spec.toml")
    assert read_priorities() == [2, 2, 1, 99]
    host.set_fifo(20, 5)
    assert get_codes(audit_host(host)) == ["drift"]
    undo_plan(host)
    assert read_priorities() == [1, None, 1, 99]


def test_audit_scans_proc_once_for_all_vms(tmp_path, monkeypatch):
    host, plan = make_partitioned_host(tmp_path, make_agentless_vms())
    for name in plan.vms:
        host.start_vm(plan, name)
    paths, read = [], host.read_text
    monkeypatch.setattr(host, "read_text", lambda path: paths.append(path) or read(path))
    assert audit_host(host).ok
    assert paths.count("/proc/1/comm") == 1
