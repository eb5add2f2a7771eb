"""Record model hosts that release 0.1.0 has partitioned. This script runs only with that release's code and models:

cd CHECKOUT_OF_0.1.0 && PYTHONPATH=. .venv/bin/python THIS_FILE OUTPUT_DIRECTORY
"""

import gzip
import json
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from partitioner.enforce.store import current_plan
from partitioner.experiment.folder import describe
from partitioner.machine.silicon import Allocation
from partitioner.operate.startup import _update_entries
from partitioner.vms.connection import hypervisor
from tests.support.loaders import GrubHost
from tests.support.parts import fitted
from tests.support.silicon import GPU_MASK, SiliconHost, core_part

import partitioner
from partitioner.enforce import entries
from partitioner.enforce.apply import apply, reconcile
from partitioner.enforce.audit import audit
from partitioner.experiment.design import load_experiment
from partitioner.model.codec import encode
from partitioner.model.finding import RebootPending
from partitioner.spec.load import parse_spec
from tests.formats.record import files_of
from tests.support.clocks import TimedHost
from tests.support.machines import i226, kernel, machine
from tests.support.ports import shaped, stream
from tests.support.specs import best_effort, document, realtime

LOOP = {"period": "250us", "deadline": "200us"}
PTP = {"lock_timeout": "1ms"}
PORT = {"device": "enp3s0"}
EXPERIMENT = 'version = 1\nname = "kept"\nspec = "spec.json"\nduration = "1s"\n'
USB_FILES = {"idVendor": "0529", "idProduct": "0001", "busnum": 1, "devnum": 5, "bDeviceClass": "ff"}


def make_spec(plc=None, hmi=None, **tables):
    vms = {"plc": realtime(**{"loop": LOOP} | (plc or {})), "hmi": best_effort(disk="/dev/sdc", **hmi or {})}
    return document(vms, **tables)


CASES = {
    "shared-port": (
        machine(6, nics=[i226()], kernel=kernel("6.17.0-rt-amd64"), timed_gpio=True),
        make_spec(
            nic={
                "field": PORT
                | {"ptp": PTP | {"pps": True}, "fieldbus": {"vm": "plc"}, "preemption": True, "streams": [stream()]}
            },
        ),
    ),
    "software-gates": (
        machine(6, nics=[i226()]),
        make_spec(
            {"cache": "50%"},
            nic={
                "field": PORT
                | {
                    "offload": False,
                    "preemption": True,
                    "streams": [stream(vlan=None, priority=None), shaped(vm="hmi")],
                }
            },
            optional=["cache", "frequency", "preemption"],
            host={"gpu_frequency": "300MHz", "uncore_frequency": "2GHz"},
        ),
    ),
    "passthrough": (
        machine(6, nics=[i226(), i226("enp4s0", 4, iommu_group=15, ptp_clock=1)]),
        make_spec(
            hmi={"pci": ["0000:04:00.0"], "usb": ["0529:0001"], "display": True},
            nic={"field": PORT | {"mode": "passthrough", "vm": "plc", "ptp": PTP, "streams": [stream()]}},
            network={"plant": {"vms": ["hmi"], "mode": "nat", "address": "192.168.77.1/24"}},
            shmem={"io": {"vms": ["plc", "hmi"], "size": "1M"}},
            monitor={},
        ),
    ),
    "resctrl": (
        fitted(
            machine(3, sockets=2),
            resources={"L3": Allocation(12, 1, 0xC00)},
            bandwidth=True,
            flags={"cat_l3", "mba"},
            uncore=(800, 2500),
        ),
        make_spec(
            {"cache": "50%", "frequency": "base", "guest_idle": "poll", "cpus": "3-4"},
            {"memory_bandwidth": "50%"},
            host={"uncore_frequency": "2GHz"},
        ),
    ),
    "msr": (
        core_part(gpu=(300, 1000), flags={"split_lock_detect"}),
        make_spec(
            {"cache": "50%", "frequency": "base", "frequency_requests": {"max": "turbo"}, "idle_latency": "2us"},
            host={"gpu_frequency": "500MHz", "uncore_frequency": "2GHz"},
            optional=["cache"],
        ),
    ),
}


class RecordedHost(GrubHost, SiliconHost, TimedHost):
    def __init__(self, root, facts):
        SiliconHost.__init__(self, root, facts)
        self.rules.append((r".*/pps-gen0/enable", lambda *_: None))
        self.deaf.add(GPU_MASK)
        self.path("/dev/shm").mkdir()
        self.arguments, self.kernels = "ro quiet", []
        self.install_kernel(facts.kernel.release)
        self.reboot()

    def boot(self, arguments=()):
        super().boot(arguments)
        for name, text in USB_FILES.items():
            self.put(f"/sys/bus/usb/devices/1-1/{name}", text)
        self.put("/sys/bus/pci/devices/0000:03:00.0/link/l1_aspm", 1)
        self.ports.add_irqs("0000:03:00.0", ["enp3s0", "enp3s0-TxRx-0", "enp3s0-TxRx-3"])
        self.start_unit("irqbalance")
        for cpu in self.box.cpus:
            self.add_thread(100 + cpu, f"ksoftirqd/{cpu}", {cpu}, flags=0x04200000)


def record_case(directory, facts, spec_document):
    host, spec = RecordedHost(directory / "host", facts), parse_spec(spec_document, Path("spec.json"))
    host.rules.append((r".*/l1_aspm", lambda match, text: host.put(match[0], text)))
    installed_files = files_of(host)
    with suppress(RebootPending):
        apply(host, spec, "spec.json")
    host.reboot()
    booted_files = files_of(host)
    reconcile(host)
    _update_entries(host, entries.keep)  # as after a trial boot whose audit passed
    plan, libvirt = current_plan(host), hypervisor(host)
    for name in plan.vms:
        host.start_vm(plan, name)
    reconcile(host)
    states = {setting.key: setting.state for setting in audit(host).settings}
    host.state()  # applies the pending frequency limits
    files = files_of(host)

    def select_changes(before, is_volatile):
        paths = (path for path in before | files if path.startswith(("/proc/", "/sys/", "/run/")) == is_volatile)
        return {path: files.get(path) for path in sorted(paths) if files.get(path) != before.get(path)}

    (directory / "spec.json").write_text(json.dumps(spec_document))
    (directory / "experiment.toml").write_text(EXPERIMENT)
    return {
        "machine": json.loads(encode(facts)),
        "spec": spec_document,
        "states": states,
        "boots": host.boots,
        "persistent_files": select_changes(installed_files, False),
        "volatile_files": select_changes(booted_files, True),
        "domains": {name: libvirt.definition(name) for name in plan.vms},
        "networks": {f"rtpart-{name}": libvirt.network(f"rtpart-{name}")[0] for name in spec.networks},
        "msrs": [[*key, value] for key, value in host.msrs.items()],
        "classes": host.classes,
        "tai_offset": host.tai,
        "experiment": EXPERIMENT,
        "design": None if spec.nics else describe(load_experiment(directory / "experiment.toml"), facts).design,
    }


if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    # The launcher names the installation.
    patch.setattr(sys, "executable", "/opt/rtpart/bin/python3")
    patch.setattr(partitioner, "__file__", "/opt/rtpart/lib/partitioner/__init__.py")
    for case_name in sys.argv[2:] or CASES:
        with TemporaryDirectory() as scratch:
            data = json.dumps(record_case(Path(scratch), *CASES[case_name]), indent=1).encode()
        Path(sys.argv[1], f"{case_name}.json.gz").write_bytes(gzip.compress(data, mtime=0))
