import os
from pathlib import Path

from partitioner.system.host import System
from partitioner.system.runqueue import occupy_cpu


def test_occupy_cpu_pins_runnable_process_until_exit():
    cpu = max(os.sched_getaffinity(0))
    with occupy_cpu(System(), cpu) as pid:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        assert (state, os.sched_getaffinity(pid), os.sched_getscheduler(pid)) == ("R", {cpu}, os.SCHED_OTHER)
    assert not Path(f"/proc/{pid}").exists()
