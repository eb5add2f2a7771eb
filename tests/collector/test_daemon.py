import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from partitioner.agent.client import SOCKETS, read_agent_status
from partitioner.collector.unit import wait_for_agent
from partitioner.system.host import System
from tests.support.agents import open_channel, run_agent, run_collector, wait_for_value


def test_collector_waits_for_its_vm_and_follows_it_through_a_restart(tmp_path):
    system = System(tmp_path)
    with run_collector(system, "plc"):
        assert not wait_for_value(lambda: read_agent_status(system, "plc")).connected
        assert system.resolve_path(SOCKETS).stat().st_mode & 0o777 == 0o700
        boots = set()
        for boot in (1, 2):
            connection = open_channel(system, "plc", boot)
            connection.sendall(b"firmware chatter" * 100)
            with run_agent(connection):
                status = wait_for_agent(system, "plc", 30)
                assert (status.kernel, status.loops, status.problem) == (os.uname().release, (), None)
                boots.add(status.hello.boot_id)
            wait_for_value(lambda: (status := read_agent_status(system, "plc")) and not status.connected)
        assert len(boots) == 2
    assert read_agent_status(system, "plc") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_only_an_unprivileged_process_holds_the_channel(tmp_path):
    system = System(tmp_path)
    with run_collector(system, "plc") as parent, open_channel(system, "plc") as connection:
        assert connection.recv(1)
        (child,) = [pid for pid in System().list_numbered("/proc") if f"PPid:\t{parent.pid}\n" in read_status(pid)]
        assert "Uid:" + f"\t{pwd.getpwnam('nobody').pw_uid}" * 4 in read_status(child)
        assert "CapPrm:\t0000000000000000" in read_status(child)
        open_descriptors = [
            str(path.readlink()).partition(":")[0] for path in Path(f"/proc/{child}/fd").iterdir() if int(path.name) > 2
        ]
    assert sorted(open_descriptors) == ["pipe", "socket", "socket"]


def test_collector_and_the_start_of_a_measurement_load_no_heavy_library():
    script = "import sys, partitioner.collector.daemon, partitioner.measure.measurement; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"libvirt", "lxml", "numpy", "rich", "jsonschema"} & set(loaded) == set()


def read_status(pid):
    return System().read_text(f"/proc/{pid}/status") or ""
