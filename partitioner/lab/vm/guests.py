"""Commands and files in the lab host's guests, through inside/guest_agent.py."""

import shlex

import msgspec

from partitioner.lab.vm.channel import Completed, Listener
from partitioner.lab.vm.host import Host
from partitioner.model.finding import CheckFailed, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.system.installation import PACKAGE_PYTHON

# The request and a file's content are passed in these files, because either may exceed a command line.
_REQUEST, _TRANSFER_FILE = "/run/lab-request", "/var/tmp/lab-parcel"
_CONNECT_TIMEOUT_S = 180
_SLACK_S = 60
TRANSIENT_CODES = ("guest-not-running", "guest-agent-missing")
"""The finding codes of a guest that is still booting."""
_REMEDIES = frozendict(
    {
        "guest-not-running": "put an `up` step first, or see the guest's console among the results",
        "guest-agent-missing": "install qemu-guest-agent in the guest's image, and see that it has booted",
        "guest-channel-missing": "restart the VM: its definition now has the channel",
        "guest-agent-failed": "check the path, and that the agent is allowed guest-exec and guest-file-*",
        "lab-timeout": "raise the step's `timeout`",
    }
)


class _Response(msgspec.Struct, frozen=True):
    error: tuple[FindingCode, str] | None = None
    code: int = 0
    out: bytes = b""
    err: bytes = b""


def run_command(
    host: Host, vm: str, command: str, timeout: float, on_out: Listener | None = None, on_err: Listener | None = None
) -> Completed:
    """Run `command` in `vm`. The listeners receive its output when it ends, also if it was killed after `timeout`."""
    response = _send_request(host, vm, timeout, "run", command)
    for listener, data in ((on_out, response.out), (on_err, response.err)):
        if listener:
            listener(data)
    _raise_on_error(response)
    return Completed(response.code, response.out.decode(errors="replace"), response.err.decode(errors="replace"))


def put_file(host: Host, vm: str, path: str, data: bytes, mode: int, timeout: float) -> None:
    host.put(_TRANSFER_FILE, data)
    _run_action(host, vm, timeout, "put", _TRANSFER_FILE, path, mode)


def get_file(host: Host, vm: str, path: str, timeout: float) -> bytes:
    _run_action(host, vm, timeout, "get", path, _TRANSFER_FILE)
    return host.get(_TRANSFER_FILE)


def define_channel(host: Host, vm: str) -> None:
    """Add the guest agent's channel to the definition of `vm`. libvirt cannot hot-plug a guest's first channel."""
    _run_action(host, vm, _SLACK_S, "define")


def _run_action(host: Host, vm: str, timeout: float, action: str, *arguments: object) -> None:
    _raise_on_error(_send_request(host, vm, timeout, action, *arguments))


def _send_request(host: Host, vm: str, timeout: float, action: str, *arguments: object) -> _Response:
    connect_timeout = min(timeout, _CONNECT_TIMEOUT_S)
    request = {
        "vm": vm,
        "connect_timeout": connect_timeout,
        "timeout": timeout,
        "action": action,
        "arguments": arguments,
    }
    host.put(_REQUEST, msgspec.json.encode(request))
    command = f"{PACKAGE_PYTHON} -I -m partitioner.lab.inside.guest_agent <{shlex.quote(_REQUEST)}"
    return msgspec.json.decode(host.check_command(command, connect_timeout + timeout + _SLACK_S), type=_Response)


def _raise_on_error(response: _Response) -> None:
    if response.error:
        code, message = response.error
        raise CheckFailed(make_error(code, message, _REMEDIES[code]))
