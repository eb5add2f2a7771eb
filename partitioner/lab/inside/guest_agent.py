"""Runs in the lab host, and executes one request of lab/vm/guests.py through the QEMU guest agent."""

import json
import posixpath
import sys
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import libvirt
import libvirt_qemu

PORT = "org.qemu.guest_agent.0"
_CHANNEL = f"<channel type='unix'><target type='virtio' name='{PORT}'/></channel>"
# An emulated guest must parse each chunk within _RESPONSE_TIMEOUT_S.
_CHUNK_SIZE = 32 << 10
_RESPONSE_TIMEOUT_S = 60
_KILL_TIMEOUT_S = 20
_KILL_MARKED = """
kill -9 "$2"
for pass in 1 2 3; do
    for file in $(grep -ls "$1" /proc/[0-9]*/environ); do pid=${file#/proc/}; kill -9 "${pid%/*}"; done
done
"""


class GuestError(Exception):
    """A failed request. `args` are the finding's code and message."""


class Guest:
    def __init__(self, name: str, timeout: float) -> None:
        libvirt.registerErrorHandler(lambda *_: None, None)
        self._name, self._timeout = name, timeout
        domains = libvirt.open("qemu:///system").listAllDomains()
        self._domain: Any = next((domain for domain in domains if domain.name() == name), None)

    def define(self) -> None:
        if self._domain and PORT not in self._domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE):
            self._domain.attachDeviceFlags(_CHANNEL, libvirt.VIR_DOMAIN_AFFECT_CONFIG)

    def connect(self, connect_timeout: float) -> None:
        self._require_running()
        if PORT not in (xml := self._domain.XMLDesc()):
            if "type='virtio-serial'" not in xml:
                self.define()
                raise GuestError("guest-channel-missing", f"{self._name} was started with no virtio-serial controller")
            self._domain.attachDeviceFlags(_CHANNEL, libvirt.VIR_DOMAIN_AFFECT_LIVE)
        deadline = time.monotonic() + connect_timeout
        while True:
            with suppress(libvirt.libvirtError):
                self._call_agent("guest-ping")
                return
            self._require_running()
            if time.monotonic() > deadline:
                message = f"no QEMU guest agent in {self._name} answered on {PORT} within {connect_timeout:g} s"
                raise GuestError("guest-agent-missing", message)
            time.sleep(0.3)

    def run(self, command: str, *arguments: str) -> dict[str, Any]:
        # Every descendant inherits the marker. The agent returns no output while any of them keeps the pipes open.
        marker = f"RTPART_LAB_JOB={time.monotonic_ns()}"
        pid = self._start_shell("-c", f'export {marker}; exec /bin/sh -c "$@"', "sh", command, "sh", *arguments)
        if not (status := self._wait_for_exit(pid, self._timeout)):
            self._start_shell("-c", _KILL_MARKED, "sh", marker, str(pid))
            status = self._wait_for_exit(pid, _KILL_TIMEOUT_S) or {}
            message = f"`{command}` did not end within {self._timeout:g} s in {self._name}"
            return {
                "error": ("lab-timeout", message),
                "out": status.get("out-data", ""),
                "err": status.get("err-data", ""),
            }
        out, err = a2b_base64(status.get("out-data", "")), a2b_base64(status.get("err-data", ""))
        if status.get("out-truncated") or status.get("err-truncated"):
            raise GuestError("guest-agent-failed", f"`{command}` printed more than the agent in {self._name} keeps")
        code = status["exitcode"] if "exitcode" in status else 128 + status["signal"]
        return {"code": code, "out": _encode_base64(out), "err": _encode_base64(err)}

    def put(self, source: str, path: str, mode: int) -> None:
        # Unlinked first, because a program that is running cannot be written to.
        self._run_checked('mkdir -p "$1" && rm -f "$2"', posixpath.dirname(path) or ".", path)
        with open(source, "rb") as file, self._open_file(path, "wb") as handle:
            while chunk := file.read(_CHUNK_SIZE):
                if self._call_agent("guest-file-write", handle=handle, **{"buf-b64": _encode_base64(chunk)})[
                    "count"
                ] != len(chunk):
                    raise GuestError("guest-agent-failed", f"{self._name} has no free space for {path}")
        self._run_checked(f'chmod {mode:o} "$1"', path)

    def get(self, path: str, target: str) -> None:
        with open(target, "wb") as file, self._open_file(path, "rb") as handle:
            while chunk := self._call_agent("guest-file-read", handle=handle, count=_CHUNK_SIZE)["buf-b64"]:
                file.write(a2b_base64(chunk))

    def _wait_for_exit(self, pid: int, timeout: float) -> dict[str, Any] | None:
        deadline = time.monotonic() + timeout
        while not (status := self._call_agent("guest-exec-status", pid=pid))["exited"]:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.2)
        return dict(status)

    def _run_checked(self, command: str, *arguments: str) -> None:
        if "error" in (result := self.run(command, *arguments)):
            raise GuestError(*result["error"])
        if result["code"]:
            stderr = a2b_base64(result["err"]).decode(errors="replace").strip()
            raise GuestError("guest-agent-failed", f"in {self._name}: {stderr}")

    def _start_shell(self, *arguments: str) -> int:
        return int(self._call_agent("guest-exec", path="/bin/sh", arg=arguments, **{"capture-output": True})["pid"])

    @contextmanager
    def _open_file(self, path: str, mode: str) -> Iterator[int]:
        handle = self._call_agent("guest-file-open", path=path, mode=mode)
        try:
            yield handle
        except Exception:
            with suppress(libvirt.libvirtError):
                self._call_agent("guest-file-close", handle=handle)
            raise
        self._call_agent("guest-file-close", handle=handle)

    def _require_running(self) -> None:
        if not self._domain or self._domain.state()[0] != libvirt.VIR_DOMAIN_RUNNING:
            raise GuestError("guest-not-running", f"{self._name} is not running")

    def _call_agent(self, command: str, **arguments: object) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments})
        return json.loads(libvirt_qemu.qemuAgentCommand(self._domain, request, _RESPONSE_TIMEOUT_S, 0))["return"]


def _encode_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def handle_request(
    vm: str, connect_timeout: float, timeout: float, action: str, arguments: list[Any]
) -> dict[str, Any]:
    try:
        guest = Guest(vm, timeout)
        if action != "define":
            guest.connect(connect_timeout)
        return getattr(guest, action)(*arguments) or {}
    except GuestError as exception:
        return {"error": exception.args}
    except libvirt.libvirtError as exception:
        return {"error": ("guest-agent-failed", f"in {vm}: {exception}")}


if __name__ == "__main__":
    print(json.dumps(handle_request(**json.load(sys.stdin))))
