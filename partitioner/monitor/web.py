"""The HTTP side of the metrics. It runs without privileges, and in bounded memory whatever its clients do."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from typing import Any, NoReturn, override

from partitioner.model.units import KIB

MAX_CLIENTS = 16
MAX_REQUEST = 8 * KIB
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class _Handler(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, connection: socket.socket, fetch: Callable[[], tuple[bool, bytes]]) -> None:
        self._fetch = fetch
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    @override
    def handle(self) -> None:
        # http.server alone would buffer 6 MB of headers for each client.
        head = b""
        while (line := self.rfile.readline(MAX_REQUEST - len(head))).strip():
            head += line
        if line:
            self.rfile.close()
            self.rfile = BytesIO(head + line)
            self.handle_one_request()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            ok, body = self._fetch()
            status = HTTPStatus.OK if ok else HTTPStatus.SERVICE_UNAVAILABLE
        else:
            status, body = HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n"
        self.send_response(status)
        self.send_header("Content-Type", _TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    @override
    def version_string(self) -> str:
        return "rtpart"

    @override
    def log_message(self, format: str, *args: Any) -> None:
        """A line for each request would let anyone fill the journal."""


def serve_http(listener: socket.socket, fetch: Callable[[], tuple[bool, bytes]]) -> NoReturn:
    """Accept clients on `listener`. At the limit the oldest is closed, so idle ones cannot block Prometheus."""
    clients: deque[tuple[socket.socket, threading.Thread]] = deque()

    def serve_client(connection: socket.socket) -> None:
        with suppress(OSError):
            _Handler(connection, fetch)
        _close_connection(connection)

    while True:
        with suppress(ConnectionError):
            connection = listener.accept()[0]
            for done in [client for client in clients if not client[1].is_alive()]:
                clients.remove(done)
                done[0].close()
            if len(clients) == MAX_CLIENTS:
                oldest, oldest_thread = clients.popleft()
                _close_connection(oldest)
                oldest_thread.join()
                oldest.close()
            clients.append((connection, threading.Thread(target=serve_client, args=[connection], daemon=True)))
            clients[-1][1].start()


def _close_connection(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
