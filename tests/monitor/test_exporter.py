"""The real service, with its two processes, on loopback and with a root directory that contains no plan."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from partitioner.agent.client import open_socket_address
from partitioner.enforce.journal import JOURNAL
from partitioner.monitor import web
from partitioner.system.host import System
from tests.support.agents import wait_for_value
from tests.support.kernel import ModelHost
from tests.support.monitoring import find_free_port, parse_metrics

_SERVE = """
import sys
from partitioner import cli
from partitioner.system.host import System
System.is_root = lambda _: True
sys.exit(cli.run_command(["monitor", "--listen", sys.argv[2], "--duration", "2min"], System(sys.argv[1])))
"""


class Service:
    def __init__(self, directory):
        self.root, self.port = System(directory / "root"), find_free_port()
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
            open_socket_address(directory / "notify") as address,
        ):
            systemd.bind(address)
            systemd.settimeout(30)
            arguments = [sys.executable, "-c", _SERVE, self.root.resolve_path("/"), str(self.port)]
            environment = os.environ | {"NOTIFY_SOCKET": address.replace("self", str(os.getpid()))}
            self.process = subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True)
            assert systemd.recv(99) == b"READY=1"
        self.child = int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def get_page(self, path="/metrics"):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 30)

    def read_child_status(self, field):
        lines = Path(f"/proc/{self.child}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    def stop_process(self):
        self.process.kill()
        return self.process.communicate(timeout=30)[1]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    yield service
    # Or it would take a second to notice that its parent is gone.
    os.kill(service.child, signal.SIGKILL)
    service.stop_process()


def test_exporter_serves_metrics_on_loopback_only_and_writes_no_file(service):
    assert parse_metrics(service.get_page()[1])("generation") == 0
    assert service.get_page("/etc/passwd")[0] == 404
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{service.port:04X}")]
    assert listening == [f"0100007F:{service.port:04X}"]
    assert not service.root.exists("/")


def test_root_never_reads_from_the_network(service):
    service.get_page()
    assert service.read_child_status("Uid") != 0


def test_idle_and_endless_clients_cause_no_growth_and_block_no_scrape(service):
    before = service.read_child_status("VmRSS")
    with ExitStack() as clients:
        for number in range(4 * web.MAX_CLIENTS):
            client = clients.enter_context(service.connect())
            with suppress(OSError):
                client.sendall(b"GET /metrics HTTP/1.1\r\n" + (b"X: " + b"x" * 60000 + b"\r\n") * 9 * (number % 2))
        assert service.get_page()[0] == 200
        assert service.read_child_status("Threads") <= web.MAX_CLIENTS + 2
        assert service.read_child_status("VmRSS") - before < 8 * 1024


def test_listen_fails_if_port_is_in_use(rtpart, service, tmp_path):
    result = rtpart("monitor", "--listen", service.port, system=ModelHost(tmp_path))
    assert (result.code, "listen-failed" in result.err) == (3, True)


@pytest.mark.slow
def test_unreadable_state_fails_the_scrape_requests_log_nothing_and_a_kill_frees_the_port(tmp_path):
    service = Service(tmp_path)
    try:
        wait_for_value(lambda: parse_metrics(service.get_page()[1])("audit_ok") == 0)
        service.root.save_file(JOURNAL, b"{")
        assert JOURNAL in wait_for_value(lambda: (answer := service.get_page())[0] == 503 and answer[1])
        with service.connect() as client:
            client.sendall(b"\x16\x03nonsense\r\n\r\n")
            assert b"400" in client.recv(4096)
    finally:
        log = service.stop_process()
    assert sorted(log.splitlines()) == [
        f"serving http://127.0.0.1:{service.port}/metrics",
        "the audit fails: not-applied",
    ]

    def is_port_free():
        with suppress(OSError), socket.create_server(("127.0.0.1", service.port)):
            return True

    wait_for_value(is_port_free)
