"""A machine of a fleet: installed by the role, started by systemd-boot, scraped, measured and accepted.

The tests share one host and run in order. Ansible and Prometheus run outside the emulator, and reach the lab through
its command channel.
"""

import json
import re
import time

import pytest
from lxml import html

from partitioner.lab.vm import qemu
from partitioner.model.finding import CannotRun
from partitioner.system.paths import get_shipped_path
from partitioner.system.waiting import wait_until
from tests.support import ansible, prometheus
from tests.support.monitoring import parse_metrics
from tests.support.ntp import follow_ntp_remedy
from tests.support.packages import REMOVE_LAB_INSTALLATION, get_package
from tests.support.peers import start_grandmaster

pytestmark = pytest.mark.scenario

UNIT = "rtpart-monitor"
SCRAPE = "busybox wget -qO- http://127.0.0.1:9787/metrics"
MANAGED_PATHS = "/var/lib/rtpart/ /etc/rtpart /etc/systemd/system /usr/bin/rtpart /usr/lib/rtpart/python"
LIST_MANAGED_FILES = f"find {MANAGED_PATHS} -not -type d -printf '%p %T@ %s\\n' | sort"
HASH_DEFAULT_ENTRIES = "sha256sum /boot/loader/loader.conf /boot/loader/entries/lab.conf"
PTP = """
[nic.field]
device = "02:00.0"

[nic.field.ptp]
timestamps = "software"
tolerance = "100ms"
options = { syncReceiptTimeout = 0, announceReceiptTimeout = 10, sanity_freq_limit = 0 }
"""


class LabTarget:
    def __init__(self, host):
        self.host, self.put_file = host, host.put

    def execute_command(self, command, stdin):
        if "shutdown -r" in command:
            # The lab host is power-cycled from outside.
            self.host.reboot()
            return 0, b"", b""
        return self.host._call_server(command, stdin, 400)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    (directory / "spec.toml").write_text(
        get_shipped_path("examples/demo.toml").read_text() + '\n[monitor]\naudit_interval = "20s"\n'
    )
    return directory


@pytest.fixture(scope="module")
def host(boot_lab, directory):
    # The package is already at the role's destination: an upload through the command channel needs a minute.
    files = {"/var/cache/rtpart.deb": get_package()}
    host = boot_lab(
        directory / "spec.toml", qemu.MachineConfig(loader="systemd-boot", peer=True), planned=False, files=files
    )
    host.check_command(REMOVE_LAB_INSTALLATION)
    return host


@pytest.fixture(scope="module")
def default_entry_hashes(host):
    return host.check_command(HASH_DEFAULT_ENTRIES)


@pytest.fixture(scope="module")
def run_role(host, directory):
    tools = ansible.fetch_ansible()
    variables = {"rtpart_package": get_package(), "rtpart_spec": directory / "spec.toml", "rtpart_reboot": True}
    return lambda *options: ansible.run_playbook(tools, directory, LabTarget(host), *options, **variables)


@pytest.fixture(scope="module")
def installed(host, default_entry_hashes, run_role):
    return run_role()


def test_role_installs_package_without_network_or_compiler_then_applies_and_reboots(host, installed):
    assert (installed.code, installed.changed[0]) == (0, "Install the package")
    assert installed.changed[-2:] == ["Apply the spec", "Reboot"]
    assert (
        host.check_command("dpkg -S /usr/bin/rtpart; ! command -v cc && ! command -v pip")
        == "rtpart: /usr/bin/rtpart\n"
    )
    assert "[vm.plc]" in host.check_command("rtpart init new.toml >/dev/null && cat new.toml")


def test_systemd_boot_tries_entry_and_makes_it_default_after_passing_audit(host, installed):
    assert re.search("panic=10 .*rtpart.generation=1 ", host.check_command("cat /proc/cmdline"))
    output = re.findall(
        r"starting \w+|generation 1 passed|boot-entry-kept", host.check_command("journalctl -b -u rtpart -o cat")
    )
    assert output == ["starting plc", "starting hmi", "generation 1 passed", "boot-entry-kept"]


def test_monitor_listens_on_loopback_as_nobody_on_housekeeping_cpu(host, installed):
    assert [line.split()[3] for line in host.check_command("ss -Hltn").splitlines()] == ["127.0.0.1:9787"]
    threads = host.check_command(f"cat /sys/fs/cgroup/system.slice/{UNIT}.service/cgroup.threads").split()
    status = host.check_command(f"cat {' '.join(f'/proc/{thread}/status' for thread in threads)}; true").splitlines()
    assert {line.split()[1] for line in status if line.startswith("Cpus_allowed_list:")} == {"0"}
    assert {line.split()[1] for line in status if line.startswith("Uid:")} == {"0", "65534"}


@pytest.fixture(scope="module")
def restarted(host, installed):
    """Restart libvirtd, and return the monitor's PID and the time. Other tests run during the audit interval."""
    assert wait_until(lambda: parse_metrics(host.check_command(SCRAPE))("audit_age_seconds"), 60, 1)
    process = host.check_command(f"systemctl show -P MainPID {UNIT}; systemctl restart libvirtd")
    return process, time.monotonic()


def test_second_run_of_role_changes_nothing(host, run_role, restarted):
    before = host.check_command(LIST_MANAGED_FILES)
    again = run_role()
    assert (again.code, again.changed, "changed=0" in again.out) == (0, [], True)
    assert host.check_command(LIST_MANAGED_FILES) == before


def test_check_mode_reports_drift_without_repairing_it(host, run_role, installed):
    # No event queues a reconcile, which would restore this value.
    host.check_command("echo 7 >/proc/sys/vm/stat_interval")
    state = f"{LIST_MANAGED_FILES}; cat /proc/sys/vm/stat_interval"
    before, checked, after = host.check_command(state), run_role("--check"), host.check_command(state)
    host.check_command("echo 10 >/proc/sys/vm/stat_interval")
    changes = ["Ask what the spec would change"]
    assert (checked.code, checked.changed, after) == (0, changes, before)


def test_prometheus_scrapes_data_for_every_dashboard_query(host, installed, tmp_path):
    root = prometheus.fetch_prometheus()
    prometheus.run_promtool(root, "check", "rules", "--lint-fatal", prometheus.RULES)
    prometheus.run_promtool(root, "check", "metrics", stdin=host.check_command(SCRAPE).encode())
    with (
        prometheus.serve_relay(lambda: host.check_command(SCRAPE).encode()) as port,
        prometheus.run_prometheus(root, tmp_path, port, 3) as server,
    ):
        # An emulated CPU has no counters, and PTP is configured later.
        possible = [query for query in prometheus.QUERIES if "cache_misses" not in query and "ptp" not in query]
        assert [query for query in prometheus.QUERIES if server.query(query)] == possible
        ((labels, _),) = server.query("rtpart_loop_wakeup_seconds_count > 0")
        assert (labels["vm"], labels["representative"]) == ("plc", "false")


def test_acceptance_report_includes_run_measured_beside_monitor(host, installed):
    before = parse_metrics(host.check_command(SCRAPE))("loop_cycles_total")
    run = json.loads(host.check_command("rtpart measure --duration 1s --max-missed any --out run --json"))["runs"][0]
    assert parse_metrics(host.check_command(SCRAPE))("loop_cycles_total") > before
    audit = json.loads(host.run("rtpart audit --html box.html --run run --json")[1])
    (host.results / "box.html").write_bytes(host.get("/root/box.html"))
    accepted, loop = audit["acceptance"], run["loops"][0]
    assert accepted["verdict"] == ("failed" if loop["missed"] else "incomplete")
    assert accepted["vms"]["plc"]["measured"]["wakeup_ns"] == loop["wakeup_ns"]["max"]
    assert [name for name, version in audit["box"]["platform"].items() if not version] == []
    assert audit["box"]["plan_hash"] in html.fromstring(host.get("/root/box.html")).text_content()


def assert_monitoring_causes_no_interrupt(host, label):
    """Trace IPIs at their source, CPUs 0 and 1: on CPUs 2 and 3 the PLC's timer would dominate the count."""
    script = f"""
        set -e; modprobe msr; udevadm settle
        # A new module queues a reconcile, which is not what is traced here.
        while [ -e /run/rtpart/queued ] || [ $(systemctl show -P SubState rtpart-reconcile) != dead ]; do sleep 1; done
        cd /sys/kernel/tracing; echo 0 >tracing_on
        echo 3 >tracing_cpumask; echo 1 >options/record-tgid
        watch() {{ echo "$2" >events/$1/filter; echo 1 >events/$1/enable; }}
        watch ipi/ipi_send_cpu 'cpu == 2 || cpu == 3'
        watch ipi/ipi_send_cpumask 'cpumask & CPUS{{2-3}}'
        watch csd/csd_queue_cpu 'cpu == 2 || cpu == 3'
        watch sched/sched_waking 'target_cpu == 2 || target_cpu == 3'
        watch sched/sched_wakeup_new 'target_cpu == 2 || target_cpu == 3'
        echo 1 >tracing_on; sleep 3; echo PHASE >trace_marker
        rtpart monitor --listen 9788 & monitor=$!
        until {SCRAPE.replace("9787", "9788")} | grep -q '^rtpart_audit_age'; do sleep 1; done
        kill $monitor; rtpart audit --json >/dev/null
        echo PHASE >trace_marker; dd if=/dev/cpu/3/msr of=/dev/null bs=8 count=1 skip=2
        echo PHASE >trace_marker; taskset -c 2 sleep 60 & sleeper=$!
        until grep -q '(sleep) S' /proc/$sleeper/stat; do sleep 0.1; done; kill $sleeper
        echo 0 >tracing_on; echo 0 >events/enable; cat trace
    """
    trace, plc = host.check_command(script), host.run("cat /run/libvirt/qemu/plc.pid").out.strip() or "none"
    (host.results / f"trace-{label}.log").write_text(trace)
    # The loop's timer expires on the loop CPU, and is not forwarded from a housekeeping CPU.
    assert re.findall(r".*\[\d+\] ..[hH].* comm=CPU 1/KVM .*", trace) == []
    # Exclude the PLC's events: its timers, which expire in hardirq, and QEMU's wake-ups of the housekeeping vCPU.
    others = re.sub(rf"(?m)^.*(\[\d+\] ..[hH].*|\( *{plc}\) .*cpu=0*2\b.*)\n", "", trace)
    _, watched, register_read, task_woken = others.split("PHASE")
    assert re.search(r"dd-.* csd_queue_cpu: cpu=3 (?s:.*) ipi_send_cpu: cpu=3", register_read)
    assert re.search(r"sched_waking: comm=sleep .* target_cpu=002", task_woken)
    assert re.findall(r".* (?:ipi|csd|sched)_\w+: .*", watched) == []


def test_scrape_and_audit_cause_no_interrupt_or_wakeup_on_realtime_cpus(host, installed):
    assert_monitoring_causes_no_interrupt(host, "running")


def test_monitor_audits_again_after_libvirtd_restart(host, restarted):
    process, moment = restarted

    def has_passed_since_restart():
        elapsed, value = time.monotonic() - moment, parse_metrics(host.check_command(SCRAPE))
        return value("audit_ok") and value("audit_age_seconds") < elapsed - 1

    assert wait_until(has_passed_since_restart, 150, 2)
    assert host.check_command(f"systemctl show -P MainPID {UNIT}") == process


@pytest.fixture(scope="module")
def fallen_back(host, installed):
    """The console log of a boot that panicked. Start-up is disabled in the next boot, so no VM runs."""
    host.check_command(r"""
        set -ex; sed '0,/^\[vm/s||[host]\nkernel_args = ["rdinit=/absent", "panic=1"]\n&|' spec.toml >bad.toml
        rtpart apply bad.toml || test $? = 4
        cd /boot; cp config-$(uname -r) config-6.99.0-rt-amd64
        kernel-install add 6.99.0-rt-amd64 /boot/vmlinuz-$(uname -r) /boot/initrd.img-$(uname -r)
        cat loader/entries/* >/root/entries
        systemctl mask --now libvirt-guests; systemctl stop virt-guest-shutdown.target
        systemctl restart rtpart-shutdown
        systemctl disable --no-reload rtpart; mkdir -p /var/log/journal; journalctl --flush
    """)
    host.shut_down()
    earlier = host.console.read_bytes()
    with pytest.raises(CannotRun):
        host.power_on()
    output = host.console.read_bytes().removeprefix(earlier).decode(errors="replace")
    host.power_on()
    return output


def test_unbootable_trial_falls_back_after_kernel_upgrade(host, fallen_back):
    assert re.search("rtpart.generation=2 rtpart.kernel=6.99.0-rt-amd64", host.check_command("cat entries"))
    assert "Kernel panic" in fallen_back
    arguments = host.check_command("cat /proc/cmdline")
    assert ("rtpart.generation=1 " in arguments, "panic=" in arguments) == (True, False)
    assert "boot-fell-back" in [
        finding["code"] for finding in json.loads(host.run("rtpart audit --json").out)["findings"]
    ]


def test_host_shutdown_stops_the_plc_last_with_libvirt_guests_masked(host, fallen_back):
    assert re.findall(r"^stopping (\w+)", host.check_command("journalctl -b -1 -u rtpart-shutdown -o cat"), re.M) == [
        "hmi",
        "plc",
    ]


@pytest.fixture(scope="module")
def with_clock(host, fallen_back, directory):
    start_grandmaster(host.peer)
    host.put("/root/time.toml", (directory / "spec.toml").read_bytes() + PTP.encode())
    follow_ntp_remedy(host, "time.toml")
    host.check_command("rtpart apply time.toml")


def test_dashboard_shows_offset_of_real_ptp4l(host, with_clock, tmp_path):
    (query,) = (query for query in prometheus.QUERIES if "ptp" in query)
    with (
        prometheus.serve_relay(lambda: host.check_command(SCRAPE).encode()) as port,
        prometheus.run_prometheus(prometheus.fetch_prometheus(), tmp_path, port, 3, until=query) as server,
    ):
        ((labels, _),) = server.query(query)
    assert (labels["__name__"], labels["clock"]) == ("rtpart_ptp_offset_seconds", "nic.field")


def test_monitoring_port_and_clock_causes_no_interrupt(host, with_clock):
    assert_monitoring_causes_no_interrupt(host, "port")


def test_undo_preserves_default_boot_entries(host, default_entry_hashes, fallen_back):
    host.check_command("rtpart undo")
    assert (host.check_command(HASH_DEFAULT_ENTRIES), host.check_command("find /boot -name '*rtpart*'")) == (
        default_entry_hashes,
        "",
    )
