"""`modelled.py ROOT ARGUMENT...` is `rtpart ARGUMENT...` on the kernel model that is kept in ROOT."""

import pickle
import sys
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from partitioner import cli
from partitioner.system.vms.hypervisor import Hypervisor, connect_hypervisor
lazy from partitioner.enforce.journal import read_current_plan

_STATE = "model.pickle"


def save_model(host):
    host.effects, host.interrupted = [], []
    host.resolve_path(f"/{_STATE}").write_bytes(pickle.dumps(host))


def load_model(root):
    # A booted model needs neither of these, and they would charge pytest and Hypothesis to the command.
    for name in ("tests.support.machines", "tests.support.hosts"):
        stub = sys.modules[name] = ModuleType(name)
        stub.__getattr__ = lambda _: None
    return pickle.loads(Path(root, _STATE).read_bytes())


def simulate_vm_threads(host):
    start, plan = Hypervisor.start_domain, read_current_plan(host)

    def start_domain(libvirt, name):
        start(libvirt, name)
        host.start_vm(plan, name)
        for port in plan.nics.values():
            if name in port.attached:
                host.ports.add_link(port.attached[name].tap)

    Hypervisor.start_domain, Hypervisor.shut_down_domain = start_domain, lambda _, name: host.stop_vm(name)


def save_domains(host):
    """Save the domains of `host` to the file that libvirt's in-process test driver loads at start."""
    libvirt, domains = connect_hypervisor(host), []
    for name in host.vm_names:
        if xml := libvirt.get_definition(name):
            state = 1 if libvirt.get_live_xml(name) else 5
            note = f'<runstate xmlns="http://libvirt.org/schemas/domain/test/1.0">{state}</runstate>'
            domains.append(xml.replace("</domain>", f"{note}</domain>"))
    host.put_file("/libvirt.xml", f"<node>{''.join(domains)}</node>")


if __name__ == "__main__":
    model = load_model(sys.argv.pop(1))
    if sys.argv[1] in ("up", "down"):
        simulate_vm_threads(model)
    try:
        cli.main(model)
    finally:
        if sys.argv[1] in ("apply", "up", "down", "undo"):
            save_domains(model)
            save_model(model)
