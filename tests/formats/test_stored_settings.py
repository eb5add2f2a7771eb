"""Every kind of setting that release 0.1.0 stored is decoded, audited, reconciled and undone.

That release wrote the files in v1-settings/, with `record.py` there. They are never recorded again.
"""

import gzip
import json
import re
import time
from functools import cache
from pathlib import Path

import msgspec
import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_current_plan, read_journal
from partitioner.enforce.registry import KINDS
from partitioner.enforce.undo import undo_plan
from partitioner.enforce.upgrade import update_units
from partitioner.experiment.design import load_experiment
from partitioner.experiment.directory import build_manifest
from partitioner.machine.facts import Machine
from partitioner.model.codec import decode_json
from partitioner.model.finding import RebootPending
from partitioner.model.units import SECOND
from partitioner.spec.load import parse_spec
from partitioner.system.paths import STATE
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.formats.record import read_host_files
from tests.formats.test_stored import write_files
from tests.support.boot_loaders import GrubHost
from tests.support.clocks import TimedHost
from tests.support.kernel import KTHREAD, PER_CPU, POOL
from tests.support.processor import GPU_MASK, ProcessorHost

FIXTURES = Path(__file__).with_name("v1-settings")
CASES = ("shared-port", "software-gates", "passthrough", "resctrl", "msr")
RELEASED_KIND_COUNT = 52
USB_FILES = {"idVendor": "0529", "idProduct": "0001", "busnum": 1, "devnum": 5, "bDeviceClass": "ff"}
SHARED_MEMORY = "/dev/shm/rtpart-io"
PORT_MODEL = re.compile(r"/sys/.*/net/[^/]+/model")


@cache
def load_case(name):
    return json.loads(gzip.decompress((FIXTURES / f"{name}.json.gz").read_bytes()))


def decode_machine(case):
    return decode_json(json.dumps(case["machine"]).encode(), Machine)


class UpgradedHost(GrubHost, ProcessorHost, TimedHost):
    """The host of `case` in the boot in which it was recorded, with its VMs running."""

    def __init__(self, root, case):
        ProcessorHost.__init__(self, root, decode_machine(case))
        self.rules.append((r".*/pps-gen0/enable", lambda *_: None))
        self.rules.append((r".*/l1_aspm", lambda match, text: self.put_file(match[0], text)))
        self.read_only_registers.add(GPU_MASK)
        self.resolve_path("/dev/shm").mkdir()
        self.arguments, self.kernels = "ro quiet", []
        self.install_kernel(self.machine.kernel.release)
        self.reboot()
        self.installed_files = select_persistent_files(self)
        self._overlay_files(case["persistent_files"])
        self.boots = case["boots"] - 1
        self.reboot()
        self.booted_state = capture_volatile_state(self)
        self._overlay_files(case["volatile_files"])
        self.msrs = {(cpu, register): value for cpu, register, value in case["msrs"]}
        self.classes, self.tai = dict(case["classes"]), case["tai_offset"]
        libvirt = connect_hypervisor(self)
        for name, xml in case["networks"].items():
            libvirt.provide_network(name, xml, True)
        for name, xml in case["domains"].items():
            libvirt.define_domain(xml)
            self.start_vm(read_current_plan(self), name)

    def boot_kernel(self, arguments=()):
        super().boot_kernel(arguments)
        for name, text in USB_FILES.items():
            self.put_file(f"/sys/bus/usb/devices/1-1/{name}", text)
        self.put_file("/sys/bus/pci/devices/0000:03:00.0/link/l1_aspm", 1)
        self.ports.add_irqs("0000:03:00.0", ["enp3s0", "enp3s0-TxRx-0", "enp3s0-TxRx-3"])
        self.start_unit("irqbalance")
        for cpu in self.machine.cpus:
            self.add_thread(100 + cpu, f"ksoftirqd/{cpu}", {cpu}, flags=KTHREAD | PER_CPU)

    def stop_vms(self):
        for name in read_current_plan(self).vms:
            self.stop_vm(name)

    def _get_ingress_time(self):
        """Every case has hardware timestamps. The base model does not read the released configuration path."""
        return time.time_ns() + self.tai * SECOND

    def _overlay_files(self, files):
        for path, file in files.items():
            if PORT_MODEL.fullmatch(path):
                state = json.loads(file[1])
                self.ports.update_state(Path(path).parent.name, parameters=state.pop("knobs"), **state)
            else:
                self.resolve_path(path).unlink(missing_ok=True)
                write_files(self, {path: file} if file else {})


def select_persistent_files(host):
    return {
        path: file for path, file in read_host_files(host).items() if not re.match(f"{STATE}|/(proc|sys|run)/", path)
    }


def capture_volatile_state(host):
    state = host.capture_state() | {"tai": host.tai}
    return {key: value for key, value in state.items() if not re.match("/etc/|/sys/fs/cgroup/|plc|hmi", str(key))}


def read_audit_states(host):
    return {setting.key: setting.state for setting in audit_host(host).settings}


def compute_design_digest(directory, case, **spec_tables):
    (directory / "spec.json").write_text(json.dumps(case["spec"] | spec_tables))
    (directory / "experiment.toml").write_text(case["experiment"])
    return build_manifest(load_experiment(directory / "experiment.toml"), decode_machine(case)).design


def assert_undo_restores_host(host):
    undo_plan(host)
    assert (read_journal(host).originals, select_persistent_files(host)) == ((), host.installed_files)
    assert capture_volatile_state(host) == host.booted_state
    assert [connect_hypervisor(host).get_definition(name) for name in ("plc", "hmi")] == [None, None]


@pytest.fixture(params=CASES)
def case(request):
    return load_case(request.param)


@pytest.fixture
def host(tmp_path, case):
    return UpgradedHost(tmp_path / "host", case)


def test_every_released_value_and_snapshot_decodes_with_all_keys():
    kind_names = set()
    for case in map(load_case, CASES):
        generation, journal = (
            json.loads(case["persistent_files"][f"{STATE}/{name}"][1].encode("latin-1"))
            for name in ("generations/1/plan.json", "journal.json")
        )
        settings = generation["plan"]["settings"]
        kind_names |= {setting["kind"] for setting in settings}
        stored = [(item["wanted"], KINDS[item["kind"]]().value_type) for item in settings if item["enforced"]]
        stored += ((item["old"], KINDS[item["setting"]["kind"]]().snapshot_type) for item in journal["originals"])
        for value, value_type in stored:
            decoded = json.loads(msgspec.json.encode(msgspec.convert(value, value_type)))
            assert value.keys() <= decoded.keys() if isinstance(value, dict) else value == decoded
    assert len(kind_names) == RELEASED_KIND_COUNT


def test_audit_states_are_unchanged_after_units_are_updated(host, case):
    update_units(host)
    assert read_audit_states(host) == case["states"]


def test_reconcile_writes_nothing_and_undo_restores_host(host, case):
    update_units(host)
    _, changes = reconcile_partition(host)
    # libvirt's test driver does not record a USB device's address, so that setting never settles.
    assert [key for key in changes.written if not key.startswith("usb:")] == []
    assert read_audit_states(host) == case["states"]
    host.stop_vms()
    assert_undo_restores_host(host)


def test_released_spec_applies_again_without_identity_change(host, case):
    host.stop_vms()
    try:
        apply_plan(host, parse_spec(case["spec"], Path("spec.json")), "spec.json")
    except RebootPending:
        host.remove_file(SHARED_MEMORY)  # the model's /dev/shm is not a tmpfs
        host.reboot()
        host.booted_state = capture_volatile_state(host)
        reconcile_partition(host)
    assert read_journal(host).current == 2
    assert_undo_restores_host(host)


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_free_pages_of_released_plan_do_not_count_as_unused_boot_pages(tmp_path, is_rewritten):
    case, free_path = load_case("msr"), POOL.replace("nr_", "free_")
    journal_mode, journal_text = case["persistent_files"][f"{STATE}/journal.json"]
    # Another program uses all 100 pages of the boot reservation.
    journal_text, replacement_count = re.subn(rf'"{POOL}": ?"0"', f'"{POOL}": "100"', journal_text)
    host = UpgradedHost(tmp_path / "host", case)
    host.stop_vms()
    write_files(host, {f"{STATE}/journal.json": [journal_mode, journal_text]})
    host.put_file("/proc/cmdline", f"{host.read_text('/proc/cmdline')} hugepages=100")
    host.put_file(POOL.replace("nr_", "surplus_"), 0)
    host.put_file(POOL, 200 if is_rewritten else 356)
    host.put_file(free_path, host.read_int(POOL) - 100)
    assert (replacement_count, POOL in reconcile_partition(host)[1].written) == (1, is_rewritten)
    (node,) = probe_baseline(host).nodes
    assert (node.hugepages[2 << 20], node.boot_hugepages) == (100, {})


@pytest.mark.parametrize("name", ["resctrl", "msr"])
def test_experiment_digest_is_unchanged(tmp_path, name):
    case = load_case(name)
    assert compute_design_digest(tmp_path, case) == case["design"]


def test_experiment_digest_depends_on_network_address(tmp_path):
    networks = ({"plant": {"vms": ["hmi"], "mode": "nat", "address": f"10.0.{index}.1/24"}} for index in (1, 2))
    assert len({compute_design_digest(tmp_path, load_case("msr"), network=network) for network in networks}) == 2
