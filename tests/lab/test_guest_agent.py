"""The lab's client of QEMU's guest agent, against a fake agent that runs commands on this machine."""

import subprocess
from base64 import b64decode, b64encode

import pytest

pytest.importorskip("libvirt_qemu")

from partitioner.lab.inside import guest_agent


class LocalGuest(guest_agent.Guest):
    """Like qemu-ga, it reports an exit only after every writer has closed the output pipes."""

    def __init__(self, timeout):
        self._name, self._timeout, self.processes = "plc", timeout, {}

    def _call_agent(self, command, **arguments):
        if command == "guest-exec":
            process = subprocess.Popen(
                [arguments["path"], *arguments["arg"]], stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            self.processes[process.pid] = process
            return {"pid": process.pid}
        process = self.processes[arguments["pid"]]
        try:
            output, errors = process.communicate(timeout=0.1)
        except subprocess.TimeoutExpired:
            return {"exited": False}
        streams = {"out-data": b64encode(output).decode(), "err-data": b64encode(errors).decode()}
        return {"exited": True, "exitcode": process.returncode, **streams}


def test_run_passes_arguments_and_returns_exit_code():
    answer = LocalGuest(30).run('echo "$1"; exit 7', "a b")
    assert (answer["code"], b64decode(answer["out"])) == (7, b"a b\n")


@pytest.mark.slow
def test_run_returns_output_after_timeout_although_descendants_hold_pipes():
    guest = LocalGuest(2)
    answer = guest.run("echo started; setsid sleep 60 & sleep 60; echo unreached")
    for process in guest.processes.values():
        process.communicate(timeout=30)
    assert (answer["error"][0], b64decode(answer["out"])) == ("lab-timeout", b"started\n")
