"""The metrics service. Root collects the metrics; only an unprivileged child reads from the network."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from partitioner.model.address import Address
from partitioner.model.failures import describe_exception
from partitioner.model.finding import CannotRun, make_error
from partitioner.monitor import web
from partitioner.monitor.sampler import Sampler
from partitioner.system.process import drop_privileges
lazy from partitioner.monitor.metrics import render_metrics

# The minimum interval between two snapshots, whatever the request rate.
FRESH_S = 0.5
_LENGTH_BYTES = 4


def serve_metrics(
    sampler: Sampler, address: Address, audit_interval_s: float, deadline: float, log_message: Callable[[str], None]
) -> None:
    """Serve metrics on `address` until the monotonic time `deadline`. Nothing is written to disk."""
    with _start_http_process(address) as link, sampler.audit_periodically(audit_interval_s, log_message):
        # Imported after the fork, so that the child has no copy, and before readiness is reported.
        _ = render_metrics
        log_message(f"serving http://{address}/metrics")
        _notify_systemd()
        reply, reply_time = b"", -FRESH_S
        while (remaining_s := deadline - time.monotonic()) > 0:
            link.settimeout(min(remaining_s, 3600))
            try:
                request = link.recv(1)
            except TimeoutError:
                continue
            if not request:
                raise CannotRun(
                    make_error(
                        "monitor-failed",
                        "the process that serves HTTP has ended",
                        "run `rtpart monitor` again, or: systemctl restart rtpart-monitor",
                    )
                )
            if time.monotonic() - reply_time >= FRESH_S:
                reply, reply_time = _build_reply(sampler), time.monotonic()
            link.settimeout(None)
            link.sendall(len(reply).to_bytes(_LENGTH_BYTES, "little") + reply)


def _build_reply(sampler: Sampler) -> bytes:
    """Return `+` and the metrics, or `-` and the reason for their absence."""
    try:
        return b"+" + render_metrics(sampler.take_snapshot())
    except Exception as exception:
        return f"-{describe_exception(exception)}\n".encode(errors="replace")


@contextmanager
def _start_http_process(address: Address) -> Iterator[socket.socket]:
    link, child_end = socket.socketpair()
    with link:
        with child_end, _open_listener(address) as listener:
            if not (child := os.fork()):
                _serve_unprivileged(listener, child_end)
        try:
            yield link
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _open_listener(address: Address) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # At boot, the address may not be assigned to its interface yet.
        listener.setsockopt(socket.IPPROTO_IP, socket.IP_FREEBIND, "NOTIFY_SOCKET" in os.environ)
        listener.bind((address.host, address.port))
        listener.listen()
    except OSError as exception:
        listener.close()
        remedy = "name a free port on one of this machine's addresses"
        raise CannotRun(
            make_error("listen-failed", f"cannot listen on {address}: {exception.strerror}", remedy)
        ) from None
    return listener


def _serve_unprivileged(listener: socket.socket, link: socket.socket) -> NoReturn:
    request_lock, replies, parent = threading.Lock(), link.makefile("rb"), os.getppid()

    def fetch_metrics() -> tuple[bool, bytes]:
        with request_lock:
            link.sendall(b"?")
            reply = replies.read(int.from_bytes(replies.read(_LENGTH_BYTES), "little"))
        return reply.startswith(b"+"), reply[1:]

    try:
        drop_privileges(listener.fileno(), link.fileno())
        threading.Thread(target=web.serve_http, args=[listener, fetch_metrics], daemon=True).start()
        # A parent that is killed must not leave the port in use.
        while os.getppid() == parent and threading.active_count() > 1:
            time.sleep(1)
    finally:
        os._exit(1)


def _notify_systemd() -> None:
    """Report readiness, so that `apply` fails if the port is in use."""
    if path := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)
