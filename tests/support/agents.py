"""Real agents and collectors without a VM, and run directories without an agent."""

import os
import signal
import socket
import subprocess
import sys
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
from msgspec.structs import replace

from partitioner.agent.client import open_socket_address, read_agent_status
from partitioner.agent.messages import BusSamples, Counters, Extent, Hello, LoopConfig, Samples, Thread
from partitioner.measure.writer import Writer
from partitioner.model.plan import CHANNEL, HostPlan, Plan, Vcpu, VmPlan
from partitioner.model.units import GIB, MS
from partitioner.runs.arrays import MISSED, SAMPLE
from partitioner.runs.format import Run
from partitioner.system.paths import AGENT, get_shipped_path
from partitioner.system.waiting import wait_until

LOOP_CPU = max(os.sched_getaffinity(0))
LOOP = LoopConfig(MS, MS, 0, 0, "sleep")
THREAD = Thread(1, True, "fifo", 80, True, fair_runtime_ns="0")
HELLO = Hello(
    1, "6.12.0-rt", True, (THREAD,), "tsc", loop=LOOP, isolated="1", nohz_full="1", irq_mask="00,01", rt_runtime_us="-1"
)
ORIGIN = 5 * 10**12

needs_fifo = pytest.mark.skipif(
    subprocess.run(["chrt", "--fifo", "80", "true"], capture_output=True).returncode != 0,
    reason="this user may not use SCHED_FIFO",
)

_COLLECT = """
import sys
from partitioner.collector import daemon
from partitioner.system.host import System
daemon.RETRY_S = 0.05
daemon.main(System(sys.argv[1]), sys.argv[2])
"""
_RUNNING = """<!-- written by libvirt -->
<domstatus state='running' reason='booted' pid='1'>
  <monitor path='/var/lib/libvirt/qemu/domain-1/monitor.sock' type='unix'/>
  <domain type='kvm' id='1'><devices>
    <channel type='unix'>
      <source mode='bind' path='/absent'/><target type='virtio' name='org.qemu.guest_agent.0'/>
    </channel>
    <channel type='unix'><source mode='bind' path={path}/><target type='virtio' name='{name}'/></channel>
  </devices></domain>
</domstatus>
"""


def wait_for_value(condition, timeout_s=30):
    value = wait_until(condition, timeout_s, 0.02)
    assert value, f"the condition was not met within {timeout_s} s"
    return value


@contextmanager
def run_collector(system, name):
    process = subprocess.Popen([sys.executable, "-c", _COLLECT, system.resolve_path("/"), name], start_new_session=True)
    try:
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def open_channel(system, name, boot=1):
    """Yield QEMU's end of the channel of VM `name` once the collector has connected. Each `boot` has a new path."""
    path = system.resolve_path(f"/{name}-{boot}.sock")
    with socket.socket(socket.AF_UNIX) as listener, open_socket_address(path) as address:
        listener.bind(address)
        listener.listen()
        listener.settimeout(30)
        system.save_file(
            f"/run/libvirt/qemu/{name}.xml", _RUNNING.format(path=quoteattr(str(path)), name=CHANNEL).encode()
        )
        return listener.accept()[0]


@contextmanager
def run_agent(connection, arguments_text=""):
    with connection:
        arguments = [get_shipped_path(AGENT), "pipe", f"rtpart.duration={120 * 10**9} {arguments_text}"]
        process = subprocess.Popen(arguments, stdin=connection, stdout=connection)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_guest(system, name, arguments_text=""):
    """Run an agent with its collector, and yield the agent's process once the collector has received its status."""
    with ExitStack() as stack:
        stack.enter_context(run_collector(system, name))
        process = stack.enter_context(run_agent(open_channel(system, name), arguments_text))
        wait_for_value(lambda: (status := read_agent_status(system, name)) and status.is_live)
        yield process


def make_vm_plan(role, cpus, agent=True):
    cpus = frozenset(cpus)
    loops = cpus if role == "realtime" else frozenset()
    return VmPlan(
        role=role,
        uuid="",
        cpus=cpus,
        realtime_cpus=loops,
        vcpus=(Vcpu(cpus),),
        memory_bytes=GIB,
        nodes=frozenset(),
        hugepage_bytes=None,
        kernel_args=(),
        builtin=True,
        agent=agent,
        loop=None,
    )


def make_test_plan(**vms):
    return Plan(name="box", findings=(), host=HostPlan(frozenset({0})), kernel_args=(), vms=vms, settings=())


def make_cycles(wakeups, execution=5000):
    """Return the records of a loop with LOOP's period and the wake-up latencies `wakeups`."""
    records = np.zeros(len(wakeups), SAMPLE)
    records["wakeup_ns"], records["execution_ns"] = wakeups, execution
    response = records["wakeup_ns"] + records["execution_ns"]
    records["skipped"] = (response - 1) // MS
    records["flags"] = MISSED * (response > MS)
    steps = records["skipped"].astype(np.int64) + 1
    records["release_ns"] = ORIGIN + (np.cumsum(steps) - steps) * MS
    return records


def make_counters(records):
    def compute_extent(values):
        return Extent(int(values.min()), int(values.max()), int(values.sum()))

    if not len(records):
        return Counters()
    skipped = int(records["skipped"].sum())
    missed = skipped + int((records["flags"] & MISSED).sum())
    return Counters(
        len(records),
        missed,
        skipped,
        ORIGIN,
        compute_extent(records["wakeup_ns"]),
        compute_extent(records["execution_ns"]),
    )


def make_manifest(**conditions):
    run = Run(
        tool="rtpart",
        started="2026-01-01T00:00:00+00:00",
        placement="vm",
        vm="plc",
        host_cpus=(3,),
        representative=True,
        host_kernel="6.12.0-rt",
        host_clocksource="tsc",
        agent=HELLO,
        loop=LOOP,
        duration_ns=10**12,
    )
    return replace(run, **conditions)


def write_run(directory, records, lost=0, attached=None, bus=None, **conditions):
    """Write a run directory with a unique boot id. The default duration is that of `records`."""
    run = make_manifest(**{"state": "complete", **conditions})
    release_count = max(len(records) + int(records["skipped"].sum()), 1)
    run = replace(
        run,
        agent=replace(run.agent, boot_id=zlib.crc32(os.fsencode(directory))),
        duration_ns=conditions.get("duration_ns", release_count * run.periods_ns[0]),
    )
    writer = Writer(directory, run, raw=True)
    writer.add_samples(Samples(0, SAMPLE.itemsize, records[: len(records) - lost].tobytes()))
    if bus:
        writer.bus.counters = bus
        writer.bus.add_samples(BusSamples(np.array([[0, 40_000]] * bus.local_counts.received, "<u8").tobytes()))
    writer.update_counters((make_counters(records),))
    for name, data in (attached or {}).items():
        writer.attach_document(name, data)
    writer.finish_run(run)
    return directory


def wait_for_user_task(task):
    """Wait until `task` has called rtpart_open() in the directory RTPART_LOOPS."""
    file = Path(os.environ["RTPART_LOOPS"], f"rtpart-loop-{task.pid}")
    wait_for_value(lambda: file.exists() and file.read_bytes()[:8].strip(b"\0"))
