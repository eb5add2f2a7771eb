"""Debian's Prometheus on loopback. It is unpacked into the cache, so nothing is installed or left running."""

import json
import re
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

from partitioner.images import cache, debian, guest_image
from partitioner.system.paths import get_shipped_path
from tests.support.agents import wait_for_value
from tests.support.monitoring import find_free_port

RULES = get_shipped_path("host/monitoring/alerts.yml")
DASHBOARD = json.loads(get_shipped_path("host/monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
# base-files provides the standard directories.
_RECIPE = debian.Recipe(guest_image.RECIPE.suite, ("base-files", "prometheus", "promtool"), installed=False)


def fetch_prometheus():
    def fetch_root(directory):
        debian.bootstrap_root(_RECIPE, directory / "root.tar", print)
        debian.unpack_root(directory / "root.tar", directory / "root")
        (directory / "root.tar").unlink()

    return debian.Root(cache.obtain_entry(cache.locate_entry("prometheus", _RECIPE), fetch_root, print) / "root")


def run_promtool(root, *arguments, stdin=b""):
    done = subprocess.run([*root.build_command("usr/bin/promtool"), *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@contextmanager
def serve_relay(read):
    """Serve the result of `read()` over HTTP on a loopback port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = read()
            with suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Prometheus:
    def __init__(self, port):
        self._port = port

    def query(self, expression):
        """Substitute Grafana's variables in `expression`, and return its numeric samples."""
        filled = re.sub(r"\$\w+", lambda name: {"$box": ".+", "$__rate_interval": "10m"}[name[0]], expression)
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': filled})}")
            response = connection.getresponse()
            if response.status == 503:
                raise ConnectionError("it is still starting")
            answer = json.load(response)
        assert answer["status"] == "success", answer
        return [
            (result["metric"], float(result["value"][1]))
            for result in answer["data"]["result"]
            if result["value"][1] != "NaN"
        ]


@contextmanager
def run_prometheus(root, directory, target_port, interval_s, until="rate(rtpart_loop_cycles_total[10m]) > 0"):
    """Run Prometheus with the shipped rules, and yield once the query `until` returns data."""
    port, interval = find_free_port(), f"{interval_s}s"
    job = {"job_name": "rtpart", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config = {"global": {"scrape_interval": interval, "evaluation_interval": interval}, "scrape_configs": [job]}
    (directory / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(RULES)]}))
    options = [f"--web.listen-address=127.0.0.1:{port}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["setpriv", "--pdeathsig=KILL", *root.build_command("usr/bin/prometheus"), *options]
    server = Prometheus(port)

    def has_data():
        with suppress(ConnectionError):
            return server.query(until)

    with subprocess.Popen(command, cwd=directory) as process:
        try:
            wait_for_value(has_data, 120)
            yield server
        finally:
            process.kill()
