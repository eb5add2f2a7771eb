import os
import subprocess
import sys

import pytest

from partitioner.machine.facts import Core, Machine
from partitioner.measure import cpu_locks
from partitioner.model.finding import Refused
from partitioner.system.host import System

MACHINE = Machine(cpus=frozenset(range(6)), cores=tuple(Core(frozenset({cpu, cpu + 3})) for cpu in range(3)))


def acquire_locks(loop_cpus, load_cpus=()):
    return cpu_locks.lock_cpus(System(), MACHINE, frozenset(loop_cpus), frozenset(load_cpus))


@pytest.mark.parametrize(
    ("loop_cpus", "load_cpus", "message"),
    [
        ({2}, (), "CPU 2 is in use"),
        ({5}, (), "CPU 5 is in use"),
        ({0}, (), "CPU 0 is in use"),
        ({3}, (), "CPU 0 is in use"),
        ({1}, {5}, "the load would run on CPU 5"),
    ],
)
def test_lock_refuses_core_of_another_loop_or_load_until_released(loop_cpus, load_cpus, message):
    with (
        acquire_locks({2}, {0}),
        pytest.raises(Refused, match=rf"{message}.*PID {os.getpid()}\)"),
        acquire_locks(loop_cpus, load_cpus),
    ):
        pass
    with acquire_locks(loop_cpus, load_cpus):
        pass


def test_lock_admits_separate_cores_with_shared_load_cpu():
    with (
        acquire_locks({2}, {0}),
        acquire_locks({1}, {0}),
        pytest.raises(Refused, match=rf"{os.getpid()}, {os.getpid()}"),
        acquire_locks({0}),
    ):
        pass


LOCK_AS_NOBODY = """
import os
from partitioner.machine.facts import Machine
from partitioner.measure.cpu_locks import lock_cpus
from partitioner.model.finding import Refused
from partitioner.system.host import System

def lock():
    return lock_cpus(System(), Machine(cpus=frozenset({0}), cores=()), frozenset({0}), frozenset())

for first_uid, second_uid in ((0, 65534), (65534, 0)):
    os.seteuid(first_uid)
    with lock():
        os.seteuid(second_uid)
        try:
            lock().__enter__()
        except Refused as refusal:
            print(refusal.findings[0].code)
"""


def test_sysfs_lock_is_exclusive_between_root_and_unprivileged_user(monkeypatch):
    # A new network namespace gets a sysfs instance of its own, so no other process shares these locks.
    in_private_sysfs = ["unshare", "--net", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
    if subprocess.run([*in_private_sysfs, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount sysfs")
    monkeypatch.delenv(cpu_locks.LOCK_DIRECTORY_VARIABLE)
    output = subprocess.check_output([*in_private_sysfs, sys.executable, "-c", LOCK_AS_NOBODY], text=True)
    assert output.split() == ["cpu-in-use", "cpu-in-use"]
