"""An experiment, and the causes of late cycles, on a real kernel and libvirt. The disturbances last for seconds."""

import json

import pytest

from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.units import MS, SECOND
from partitioner.system.paths import get_shipped_path

pytestmark = pytest.mark.scenario

# One boot, so the unpartitioned VM also runs with the planned kernel arguments.
EXPERIMENT = b"""
version = 1
name = "three-arms"
spec = "spec.toml"
duration = "2s"
warm_up = "0.5s"
repeats = 1
seed = 2
[matrix]
placement = ["bare-metal", "unpartitioned-vm", "partitioned-vm"]
isolation = "on"
load = "cpu"
"""
READ_HOST_STATE = """
cat /proc/sys/kernel/sched_rt_runtime_us /proc/sys/vm/nr_hugepages /sys/module/kvm/parameters/halt_poll_ns \
    /sys/devices/virtual/workqueue/cpumask /proc/irq/default_smp_affinity; virsh list --all --name
"""
HOG = b"""
import os, sys, time
open("/proc/self/comm", "w").write("planted-hog")
os.sched_setaffinity(0, {int(sys.argv[1])})
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(60))
end = time.monotonic() + 2
while time.monotonic() < end:
    pass
time.sleep(2)
"""
# A flood of frames, with the receiving port's interrupts on the given CPU. Filters that draw 16,000 random numbers
# make each frame much costlier to receive than to send, so that CPU is saturated however fast the emulator is.
STORM = b"""
import ctypes, socket, struct, sys, time
def steer(cpu):
    for line in open("/proc/interrupts").readlines():
        if "enp2s0-" in line:
            open(f"/proc/irq/{int(line.split(':')[0])}/smp_affinity_list", "wb", 0).write(cpu.encode())
draw, drop = struct.pack("HBBi", 0x20, 0, 0, -0x1000 + 56), struct.pack("HBBi", 6, 0, 0, 0)
code = ctypes.create_string_buffer(draw * 2000 + drop)
sender, *listeners = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in range(9)]
for listener in listeners:
    listener.setsockopt(socket.SOL_SOCKET, 26, struct.pack("HP", 2001, ctypes.addressof(code)))
    listener.bind(("enp2s0", 0x88B5))
sender.bind(("enp1s0", 0))
steer(sys.argv[1])
for _ in range(500):
    sender.send(bytes.fromhex("ffffffffffff 020000000009 88b5") + bytes(46))
time.sleep(2)
steer("0")
"""


@pytest.fixture(scope="module")
def host(boot_lab):
    host = boot_lab(get_shipped_path("examples/demo.toml"), MachineConfig(nics=True))
    for name, text in (("three.toml", EXPERIMENT), ("hog.py", HOG), ("storm.py", STORM)):
        host.put(f"/root/{name}", text)
    return host


def start_unit(host, unit, arguments):
    host.check_command(f"systemd-run --quiet --unit={unit} --working-directory=/root $(command -v rtpart) {arguments}")


def wait_for_file(host, unit, pattern, then="true"):
    """Wait for a file matching `pattern`, then immediately run `then` with the PID of `unit` in $pid."""
    alive = f"[ $pid != 0 ] && kill -0 $pid || {{ journalctl -o cat -u {unit}; exit 1; }}"
    wait = f"until ls {pattern} >/dev/null 2>&1; do {alive}; sleep 0.2; done"
    host.check_command(f"pid=$(systemctl show -P MainPID {unit}); {wait}; {then}", timeout=400)


def test_killed_experiment_resumes_writes_report_and_restores_host(host):
    before = host.check_command(READ_HOST_STATE)
    start_unit(host, "first", "experiment three.toml --out out")
    wait_for_file(host, "first", "out/attempts/0002-*/run.json", then="kill -9 $pid")
    checksum = host.check_command("sha256sum out/runs/0001-*/run.json")
    assert "plc" in host.check_command("virsh list --name")

    report = json.loads(host.check_command("rtpart experiment three.toml --out out --json", timeout=600))
    host.get_directory("/root/out", host.results / "out")
    runs = {run["conditions"]["trial"]["arm"]: run["conditions"] for run in report["runs"]}
    assert sorted(runs) == ["bare-metal", "partitioned-vm", "unpartitioned-vm"]
    assert host.check_command("sha256sum out/runs/0001-*/run.json") == checksum
    assert len(host.check_command("ls out/attempts").split()) == 1
    assert len({(*run["host_cpus"], run["agent"]["binary"]) for run in runs.values()}) == 1
    for run in runs.values():
        assert (run["state"], run["audit_before"]["ok"], run["audit_after"]["ok"]) == ("complete", True, True)
        assert run["load_proof"][0]["cpu_ns"] > 0
    assert {"irqs", "tasks"} < set(runs["unpartitioned-vm"]["audit_before"]["not_enforced"])
    assert not {"irqs", "tasks"} & set(runs["partitioned-vm"]["audit_before"]["not_enforced"])
    assert host.check_command(READ_HOST_STATE) == before
    page = host.get("/root/out/report.html").decode()
    assert "<svg" in page
    assert all(arm in page for arm in runs)


@pytest.fixture(scope="module")
def loop_cpu(host):
    host.check_command("test ! -e /var/lib/rtpart/experiment.json || rtpart experiment --restore")
    host.check_command("ip link set enp1s0 up && ip link set enp2s0 up && rtpart apply spec.toml")
    host.check_command("rtpart up plc")
    return json.loads(host.check_command("cat $(ls -t /var/lib/rtpart/generations/*/plan.json | head -1)"))["plan"][
        "vms"
    ]["plc"]["realtime_cpus"][0]


def read_worst_cycles(host, name):
    host.get_directory(f"/root/{name}", host.results / name)
    return json.loads((host.results / name / "results.json").read_bytes())["loops"][0]["worst"]


@pytest.fixture(scope="module", params=["counters", "trace"])
def disturbed(request, host, loop_cpu):
    """The attribution method, and the worst cycles of a run that a task and then an IRQ storm disturb."""
    name = request.param
    start_unit(host, name, f"measure --duration 1h --out {name} {'--trace 50ms' if name == 'trace' else ''}")
    wait_for_file(host, name, f"{name}/run.json")
    host.check_command(
        f"sleep 1; python3 -S hog.py {loop_cpu}; python3 -S storm.py {loop_cpu}; sleep 1; systemctl stop {name}"
    )
    return name, read_worst_cycles(host, name)


def test_cause_names_fifo_task_on_vcpu_core(disturbed):
    method, worst = disturbed
    (cycle,) = (cycle for cycle in worst if "planted-hog" in cycle["cause"]["detail"] and cycle["skipped"] > 100)
    assert (cycle["cause"]["kind"], cycle["cause"]["method"]) == ("preemption", method)
    assert "FIFO 60" in cycle["cause"]["detail"]


def test_cause_names_interrupt_storm_on_vcpu_core(disturbed):
    method, worst = disturbed
    causes = [cycle["cause"] for cycle in worst if cycle["cause"]["kind"] == "interrupts"]
    methods = [cause["method"] for cause in causes if "enp2s0" in " ".join(cause["evidence"]["interrupts"])]
    assert method in methods, worst


@pytest.mark.parametrize("method", ["counters", "trace"])
def test_guest_stall_is_not_attributed_to_host(host, loop_cpu, method):
    name, trace = f"stall-{method}", "--trace 1s" if method == "trace" else ""
    host.check_command(f"rtpart measure --duration 4s --inject-stall 2s --max-missed any --out {name} {trace}")
    (cycle,) = (cycle for cycle in read_worst_cycles(host, name) if cycle["injected"])
    assert cycle["wakeup_ns"] >= 2 * SECOND
    assert (cycle["cause"]["kind"], cycle["cause"]["method"]) == ("unexplained", method)
    assert cycle["cause"]["evidence"]["waited_ns"] is not None
    assert cycle["cause"]["clock_error_ns"] < 500 * MS
    assert json.loads(host.get(f"/root/{name}/run.json"))["intrusive"] == (method == "trace")
    assert host.check_command("ls /sys/kernel/tracing/instances") == ""


def test_experiment_refuses_plc_that_it_did_not_start(host, loop_cpu):
    code, out, _ = host.run("rtpart experiment three.toml --out second --json")
    assert (code, json.loads(out)["findings"][0]["code"]) == (2, "rt-vm-running")
    assert host.check_command("virsh list --name; ls -d second* 2>/dev/null; true").split() == ["plc"]


def test_hmi_reboot_load_records_reboot_count(host, loop_cpu):
    host.check_command("rtpart up hmi")
    command = "rtpart measure --duration 2s --load hmi-reboot --max-missed any --out reboot --json"
    (proof,) = json.loads(host.check_command(command, timeout=400))["runs"][0]["conditions"]["load_proof"]
    assert (proof["where"], proof["reboots"]) == ("hmi", 1)
