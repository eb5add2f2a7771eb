"""Model hosts in the states that tests start from."""

from contextlib import suppress

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_current_plan
from partitioner.model.finding import Failure, RebootPending
from partitioner.operate.unattended import start_partition
from partitioner.planning.planner import make_plan
from partitioner.system.systemd import is_enabled
from partitioner.system.vms.hypervisor import Hypervisor
from tests.support.kernel import ModelHost
from tests.support.specs import make_spec

_START = Hypervisor.start_domain


def boot_for_spec(host, spec):
    """Reboot `host` with the kernel arguments that `spec` needs, and return it."""
    host.boot_kernel(make_plan(spec, probe_baseline(host)).kernel_args)
    return host


def make_partitioned_host(root, spec=None, machine=None):
    """Return a host with `spec` applied, and its plan."""
    spec = spec or make_spec()
    host = boot_for_spec(ModelHost(root / "host", machine), spec)
    return host, apply_plan(host, spec, "spec.toml").generation.plan


def simulate_guests(host, monkeypatch):
    """Model the threads of started VMs. `events` logs starts and stops; `unresponsive_vms` ignore shutdowns."""
    host.events, host.unresponsive_vms = [], set()

    def start_domain(libvirt, name):
        _START(libvirt, name)
        host.events.append(f"start {name}")
        host.start_vm(read_current_plan(host), name)

    def shut_down_domain(libvirt, name):
        if name not in host.unresponsive_vms:
            host.events.append(f"stop {name}")
            host.stop_vm(name)

    monkeypatch.setattr(Hypervisor, "start_domain", start_domain)
    monkeypatch.setattr(Hypervisor, "shut_down_domain", shut_down_domain)
    return host


def apply_or_stage(host, spec):
    """Apply `spec`, or stage it if it needs a reboot."""
    with suppress(RebootPending):
        apply_accepting_changes(host, spec)


def apply_accepting_changes(host, spec):
    """Apply `spec`, accepting any change of the guests' identity."""
    return apply_plan(host, spec, "spec.toml", accepted=spec.vms)


def restart_host(host):
    """Reboot through the boot loader, run start-up, and return the error codes."""
    host.reboot()
    return run_start_up(host)


def run_start_up(host):
    if not is_enabled(host, "rtpart.service"):
        return ["no unit"]
    try:
        findings = start_partition(host, 0, lambda _: None)
    except Failure as failure:
        findings = failure.findings
    return [finding.code for finding in findings if finding.severity == "error"]
