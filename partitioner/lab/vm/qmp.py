"""The outer QEMU's monitor: saving and restoring the machine's state, and setting link states."""

import socket
from pathlib import Path
from typing import Any

import msgspec

from partitioner.system.waiting import wait_until

_TIMEOUT_S = 300
_POLL_S = 0.02


class Monitor:
    """A QMP client. Its methods raise OSError if QEMU reports an error, exits or does not respond."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT_S)
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._is_negotiated = False

    def close(self) -> None:
        self._lines.close()
        self._connection.close()

    def save(self, state: Path) -> None:
        """Stop the machine, and write its memory and device state to `state`."""
        self._execute_command("stop")
        self._execute_command("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        self._run_migration("migrate", state)

    def resume(self, state: Path) -> None:
        """Load `state` into a QEMU that was started with `-incoming defer`, and continue."""
        self._run_migration("migrate-incoming", state)
        self._execute_command("cont")

    def set_link(self, cable: str, up: bool) -> None:
        self._execute_command("set_link", {"name": cable, "up": up})

    def _run_migration(self, command: str, state: Path) -> None:
        address = {"transport": "file", "filename": str(state), "offset": 0}
        self._execute_command(command, {"channels": [{"channel-type": "main", "addr": address}]})
        final_states = ("completed", "failed")
        wait_until(lambda: self._execute_command("query-migrate").get("status") in final_states, _TIMEOUT_S, _POLL_S)
        if (outcome := self._execute_command("query-migrate")).get("status") != "completed":
            raise OSError(outcome.get("error-desc", f"`{command}` did not end"))

    def _execute_command(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        if not self._is_negotiated:
            self._is_negotiated = True
            self._execute_command("qmp_capabilities")
        self._connection.sendall(msgspec.json.encode({"execute": command, "arguments": arguments or {}}))
        for line in self._lines:
            reply = msgspec.json.decode(line)
            if "error" in reply:
                raise OSError(reply["error"]["desc"])
            if "return" in reply:
                return reply["return"]
        raise ConnectionError("QEMU ended")
