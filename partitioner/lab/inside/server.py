"""Runs in the lab host and executes the commands of lab/vm/channel.py. Each line in either direction is JSON."""

import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator
from io import BufferedReader, BufferedWriter, FileIO
from tempfile import TemporaryFile
from typing import Any

PORT = "/dev/virtio-ports/org.rtpart.lab.0"
GREETING = b'{"id": -1}'


def execute_command(command: str, stdin: bytes, timeout: float) -> Iterator[dict[str, Any]]:
    """Run `command`, and yield chunks of its output and then its exit code, which is None after a timeout."""
    with TemporaryFile(dir="/dev/shm") as source:
        source.write(stdin)
        source.seek(0)
        pipes: dict[str, Any] = {"stdin": source, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(["/bin/sh", "-c", command], start_new_session=True, **pipes)
    deadline = time.monotonic() + timeout
    with process, selectors.DefaultSelector() as selector:
        assert process.stdout and process.stderr
        selector.register(process.stdout, selectors.EVENT_READ, "out")
        selector.register(process.stderr, selectors.EVENT_READ, "err")
        # A background job keeps the pipes open, so EOF does not mark the end of the command.
        while process.poll() is None and time.monotonic() < deadline:
            yield from _read_output(selector, 0.2 if selector.get_map() else 0.005)
        code = process.poll()
        if code is None:
            os.killpg(process.pid, signal.SIGKILL)
        yield from _read_output(selector, 0)
        yield {"code": 128 - code if code and code < 0 else code}


def _read_output(selector: selectors.BaseSelector, timeout: float) -> Iterator[dict[str, Any]]:
    for key, _ in selector.select(timeout):
        # Larger than the pipe's capacity, so one read drains it.
        if data := os.read(key.fd, 1 << 20):
            yield {key.data: b2a_base64(data, newline=False).decode()}
        else:
            selector.unregister(key.fileobj)


def serve_requests(descriptor: int) -> None:
    port = BufferedWriter(FileIO(descriptor, "w", closefd=False))
    port.write(GREETING + b"\n")
    port.flush()
    lock = threading.Lock()

    def handle_request(request: dict[str, Any]) -> None:
        for reply in execute_command(request["command"], a2b_base64(request["stdin"]), request["timeout"]):
            with lock:
                port.write(json.dumps({"id": request["id"], **reply}).encode() + b"\n")
                port.flush()

    # One thread per request, so that logs can be fetched while an abandoned command still runs.
    for line in BufferedReader(FileIO(descriptor, "r", closefd=False), 1 << 16):
        threading.Thread(target=handle_request, args=[json.loads(line)], daemon=True).start()


if __name__ == "__main__":
    for _ in range(1200):
        if os.path.exists(PORT):
            serve_requests(os.open(PORT, os.O_RDWR))
        time.sleep(0.1)
    sys.exit(f"{PORT} did not appear")
