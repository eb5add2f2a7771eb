"""Tests on a modelled host, with real plans, applies and audits. Only the guests and their cycles are fake."""

import errno
import json
from threading import Event

import pytest
from msgspec.structs import replace

from partitioner.agent.messages import AgentStatus
from partitioner.collector import unit
from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import read_current_plan, read_latest_plan
from partitioner.experiment import runner
from partitioner.experiment.design import parse_experiment
from partitioner.experiment.host_lease import LEASE_FILE
from partitioner.measure.measurement import _summarise_audit
from partitioner.measure.outcome import Measurement
from partitioner.model.finding import CannotRun, CheckFailed, RebootPending, Refused
from partitioner.operate.lifecycle import start_vms, stop_vms
from partitioner.resources.vm.kinds import domain
from partitioner.runs.format import read_run
from partitioner.system.vms.hypervisor import Hypervisor, list_running_domains
from tests.support.agents import HELLO, make_cycles, write_run
from tests.support.hosts import boot_for_spec
from tests.support.kernel import Killed, ModelHost, raise_errno
from tests.support.specs import get_codes, make_best_effort_vm, make_document, make_realtime_vm, make_spec

VMS = {"plc": make_realtime_vm(disk="/dev/sdb"), "hmi": make_best_effort_vm(disk="/dev/sdc", agent=True)}
PLACEMENTS = ["bare-metal", "unpartitioned-vm", "partitioned-vm"]
ONE_BOOT = {"placement": PLACEMENTS, "isolation": "on", "load": "cpu"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """`runs` lists each request and the running VMs. `inject_fault` may raise, or return other run conditions."""
    host = boot_for_spec(ModelHost(tmp_path / "host"), make_spec(VMS))
    host.runs, host.inject_fault, host.out = [], lambda request: {}, tmp_path / "out"
    start = Hypervisor.start_domain

    def start_domain(libvirt, name):
        start(libvirt, name)
        host.start_vm(read_current_plan(host), name)

    def simulate_measurement(system, request, progress, interrupt):
        host.runs.append((request, list_running_domains(host)))
        verdict, cpus = _summarise_audit(audit_host(host)), tuple(read_current_plan(host).vms["plc"].realtime_cpus)
        conditions = {"trial": request.trial, "audit_before": verdict, "audit_after": verdict, "host_cpus": cpus}
        request.out.mkdir(parents=True)
        write_run(request.out, make_cycles([1, 2]), **conditions | host.inject_fault(request))
        return Measurement(request.out, *read_run(request.out))

    monkeypatch.setattr(Hypervisor, "start_domain", start_domain)
    monkeypatch.setattr(Hypervisor, "shut_down_domain", lambda _, name: host.stop_vm(name))
    monkeypatch.setattr(domain, "read_agent_status", lambda *_: AgentStatus(True, hello=HELLO))
    for name in ("start_collector", "stop_collector", "wait_for_agent"):
        monkeypatch.setattr(unit, name, lambda *_: None)
    monkeypatch.setattr(runner, "run_measurement", simulate_measurement)
    monkeypatch.setattr(runner, "write_files", lambda *_: [])
    return host


def run_experiment(host, matrix=ONE_BOOT, interrupt=None, **keys):
    data = {"version": 1, "name": "test", "duration": "1s", "repeats": 1, "seed": 2, "spec": make_document(VMS)}
    experiment = parse_experiment(data | {"matrix": matrix} | keys, host.out.with_name("experiment.toml"))
    return runner.run_experiment(host, experiment, host.out, lambda _: None, interrupt or Event())


def kill_in_second_run(host, monkeypatch):
    def inject_fault(request):
        if len(host.runs) == 2:
            raise Killed
        return {}

    host.inject_fault = inject_fault
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(runner, "_restore_host", lambda _: ([], False))
        run_experiment(host)


def list_measured_arms(host):
    return [request.trial.arm for request, _ in host.runs]


def test_killed_experiment_resumes_with_its_vms_and_restores_host(host, monkeypatch):
    before = host.capture_state()
    kill_in_second_run(host, monkeypatch)
    assert list_running_domains(host) == {"plc", "hmi"}
    outcome = run_experiment(host)
    assert list_measured_arms(host) == ["bare-metal", "unpartitioned-vm", "unpartitioned-vm", "partitioned-vm"]
    assert [running_vms for _, running_vms in host.runs] == [set(), *[{"plc", "hmi"}] * 3]
    assert (host.runs[0][0].cpu, host.runs[0][0].load_cpus) == (3, {1})
    assert all((path / "run.json").exists() for path in outcome.runs)
    assert [path.name for path in (host.out / "attempts").iterdir()] == ["0002-unpartitioned-vm-r1.1"]
    assert (host.capture_state(), read_current_plan(host), host.exists(LEASE_FILE)) == (before, None, False)


def test_experiment_refuses_running_plc(host):
    apply_plan(host, make_spec(VMS), "spec.toml")
    start_vms(host, ["plc"], 1, lambda _: None)
    before = host.capture_state()
    with pytest.raises(Refused) as raised:
        run_experiment(host)
    assert (get_codes(raised.value), host.capture_state(), host.out.exists()) == (["rt-vm-running"], before, False)


@pytest.mark.slow
def test_resume_refuses_plc_started_by_user_after_kill(host, monkeypatch):
    kill_in_second_run(host, monkeypatch)
    host.boot_kernel(read_current_plan(host).kernel_args)
    start_vms(host, ["plc"], 1, lambda _: None)
    for attempt in (lambda: run_experiment(host), lambda: runner.abandon_experiment(host, print)):
        with pytest.raises(Refused, match="did not start it"):
            attempt()
    stop_vms(host, (), 1, False, lambda _: None)
    runner.abandon_experiment(host, print)
    assert read_current_plan(host) is None


@pytest.mark.slow
def test_experiment_requests_reboots_and_restores_original_plan(host):
    original = apply_plan(host, make_spec(VMS), "spec.toml").generation.plan
    before = host.capture_state()
    with pytest.raises(RebootPending, match=r"1 runs are left.*without isolcpus"):
        run_experiment(host, {"placement": PLACEMENTS})
    assert (list_measured_arms(host), host.boots, list_running_domains(host)) == (
        ["bare-metal", "partitioned-vm"],
        2,
        set(),
    )
    host.boot_kernel(read_latest_plan(host).kernel_args)
    assert run_experiment(host, {"placement": PLACEMENTS}).reboot_pending
    assert (list_measured_arms(host)[2:], read_latest_plan(host)) == (["unpartitioned-vm"], original)
    host.boot_kernel(original.kernel_args)
    assert not run_experiment(host, {"placement": PLACEMENTS}).reboot_pending
    assert (len(host.runs), read_current_plan(host), audit_host(host).ok) == (3, original, True)
    assert host.capture_state().keys() == before.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conditions", "expected_text"),
    [
        ({"state": "void"}, "it is void"),
        ({"audit_after": None}, "the audit after it failed"),
        ({"host_cpus": (0,)}, "it ran on CPU 0"),
        ({"agent": replace(HELLO, binary="other")}, "another binary"),
    ],
)
def test_run_is_rejected_if_conditions_differ_from_arm(host, conditions, expected_text):
    original = apply_plan(host, make_spec(VMS), "spec.toml").generation.plan
    host.inject_fault = lambda request: conditions if len(host.runs) == 2 else {}
    with pytest.raises(CheckFailed, match=expected_text):
        run_experiment(host)
    assert (len(list((host.out / "runs").iterdir())), read_current_plan(host), list_running_domains(host)) == (
        1,
        original,
        set(),
    )


@pytest.mark.slow
def test_interrupted_experiment_restores_host_and_accepts_only_more_repeats(host):
    interrupt, matrix = Event(), {"wake": ["sleep", "spin"]}
    host.inject_fault = lambda request: interrupt.set() or {}
    with pytest.raises(CheckFailed, match="interrupted"):
        run_experiment(host, matrix, interrupt)
    assert (len(host.runs), read_current_plan(host)) == (1, None)
    with pytest.raises(Refused) as raised:
        run_experiment(host, matrix, duration="2s")
    assert get_codes(raised.value) == ["experiment-changed"]
    assert len(run_experiment(host, matrix, repeats=2).runs) == len(host.runs) == 4
    assert len(json.loads((host.out / "experiment.json").read_bytes())["order"]) == 4
    host.put_file("/proc/sys/kernel/osrelease", "6.13.0-rt")
    with pytest.raises(Refused, match="kernel changed"):
        run_experiment(host, matrix, repeats=3)


@pytest.mark.parametrize("when", ["run_measurement", "write_files"])
def test_full_disk_error_also_reports_failed_restore(host, monkeypatch, when):
    monkeypatch.setattr(runner, when, lambda *_: raise_errno(errno.ENOSPC))
    monkeypatch.setattr(runner.HostLease, "restore_host", lambda _: raise_errno(errno.ENOSPC))
    with pytest.raises(CannotRun) as raised:
        run_experiment(host, {"placement": "bare-metal"})
    assert get_codes(raised.value) == ["os-error", "restore-failed"]
