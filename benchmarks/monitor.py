"""What `rtpart monitor` costs beside a loop of 250 us, as the service and as the live view.

The agent, the collector and the monitor are real. The audit reads a modelled /proc and libvirt's test driver.
"""

import argparse
import os
import pty
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from partitioner.resources.common.domains import get_domain_xml
from tests.support.agents import LOOP_CPU, run_guest, wait_for_value
from tests.support.hosts import make_partitioned_host
from tests.support.monitoring import find_free_port, parse_metrics
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec

THREADS, IRQS, SCRAPE_S, WINDOW_S = 400, 100, 5, 60
CORE_PERCENT, MEGABYTES = 1, 60
_MONITOR = """
import sys
from partitioner import cli
from partitioner.system.host import System
class Modelled(System):
    is_root, read_kernel_log = lambda _: True, lambda _: []
    get_libvirt_uri = lambda self: f"test://{self.resolve_path('/libvirt.xml')}"
sys.exit(cli.run_command(["monitor", "--duration", "90s", *sys.argv[2:]], Modelled(sys.argv[1])))
"""


def make_model_host(directory):
    host, plan = make_partitioned_host(
        directory, make_spec({"plc": make_realtime_vm(), "hmi": make_best_effort_vm(agent=False)})
    )
    for name in plan.vms:
        host.start_vm(plan, name)
    for number in range(THREADS):
        host.add_thread(5000 + number, "worker", {0})
    for number in range(IRQS):
        host.add_irq(200 + number, "queue", {0})
    host.put_file("/libvirt.xml", f"<node>{''.join(get_domain_xml(plan).values())}</node>")
    return host


def list_pids(process):
    return [process.pid, *map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())]


def read_cpu_seconds(process):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in list_pids(process))
    return sum(int(stat[11]) + int(stat[12]) for stat in fields) / os.sysconf("SC_CLK_TCK")


def read_megabytes(process):
    """Return the resident memory of `process` plus the private memory of its children, in MB."""

    def read_kilobytes(pid, *names):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(names))

    main, *children = list_pids(process)
    return (read_kilobytes(main, "Rss:") + sum(read_kilobytes(child, "Private_") for child in children)) * 1024 / 1e6


def scrape_metrics(port):
    with suppress(ConnectionError):
        connection = HTTPConnection("127.0.0.1", port, timeout=10)
        connection.request("GET", "/metrics")
        return parse_metrics(connection.getresponse().read().decode())


def drain_terminal(terminal):
    with suppress(OSError):
        while os.read(terminal, 65536):
            pass


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    port, (terminal, screen) = find_free_port(), pty.openpty()
    threading.Thread(target=drain_terminal, args=[terminal], daemon=True).start()
    with TemporaryDirectory() as directory:
        host = make_model_host(Path(directory))
        command = [sys.executable, "-c", _MONITOR, host.resolve_path("/")]
        with run_guest(host, "plc", f"rtpart.cpus={LOOP_CPU} rtpart.period=250000"):
            monitors = {
                f"Service, scraped every {SCRAPE_S} s": subprocess.Popen([*command, "--listen", str(port)]),
                "Live view": subprocess.Popen(command, stdout=screen, env=os.environ | {"TERM": "xterm"}),
            }
            try:
                wait_for_value(lambda: (value := scrape_metrics(port)) and value("audit_ok") is not None)
                time.sleep(SCRAPE_S)
                before = {name: read_cpu_seconds(process) for name, process in monitors.items()}
                for _ in range(WINDOW_S // SCRAPE_S):
                    assert scrape_metrics(port)("loop_cycles_total")
                    time.sleep(SCRAPE_S)
                costs = {
                    name: (100 * (read_cpu_seconds(process) - before[name]) / WINDOW_S, read_megabytes(process))
                    for name, process in monitors.items()
                }
            finally:
                for process in monitors.values():
                    process.terminate()
    print(f"| Monitor | Of one core (target {CORE_PERCENT} %) | Memory (target {MEGABYTES} MB) |\n|---|---|---|")
    for name, (percent, memory) in costs.items():
        print(f"| {name} | {percent:.2f} % | {memory:.0f} MB |")
    return int(any(percent >= CORE_PERCENT or memory >= MEGABYTES for percent, memory in costs.values()))


if __name__ == "__main__":
    sys.exit(main())
