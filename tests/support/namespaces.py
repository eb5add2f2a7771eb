"""A veth pair in private namespaces, without the capability to set a clock."""

import subprocess
from contextlib import contextmanager

import pytest

needs_namespaces = pytest.mark.skipif(
    subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode != 0,
    reason="this user may not make namespaces",
)

_SET_UP = """
mount -t tmpfs run /run && mount -t sysfs sys /sys && ip link add name near type veth peer name far &&
ip link set dev near up && ip link set dev far up && echo ready && exec cat
"""


@contextmanager
def create_veth_pair():
    """Yield the command prefix that enters the namespaces of the ports `near` and `far`, with a private /run."""
    holder = ["unshare", "--net", "--mount", "sh", "-c", _SET_UP]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        drop_sys_time = ["setpriv", "--bounding-set=-sys_time", "--inh-caps=-sys_time"]
        yield ["nsenter", f"--target={process.pid}", "--net", "--mount", *drop_sys_time]


@contextmanager
def run_in_background(*argv):
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
