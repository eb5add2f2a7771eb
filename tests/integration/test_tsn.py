"""Both modes of a port on a real kernel, against the peer. Each claim is read with tc, tcpdump or /proc.

The tests share one host and run in order. Its igb has no offload, so taprio runs in software.
"""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from partitioner.lab.vm.peer import read_capture
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.units import MS
from tests.support.lab import run_rtpart
from tests.support.ntp import follow_ntp_remedy
from tests.support.peers import measure_clock_offset, measure_fieldbus, start_grandmaster, wait_for_lock

pytestmark = [pytest.mark.lab, pytest.mark.scenario]

FILES = Path(__file__).parent / "tsn"
ADDRESS = "0000:02:00.0"
PORT = f"$(ls /sys/bus/pci/devices/{ADDRESS}/net)"
CYCLE, WINDOW, GUARD = 200 * MS, 80 * MS, 10 * MS
SHAPED, REALTIME, PTP, BEST_EFFORT = range(4)
FORGED, FIELDBUS, PTP_FRAME = "525400000077.{12}8100a0640800", ".{24}8100a06488b5", ".{24}88f7"
STATE = f"""
tc -j qdisc show dev {PORT}; cat /sys/class/net/{PORT}/flags /sys/class/net/{PORT}/mtu; ethtool -c {PORT}
ethtool -a {PORT} | grep Autonegotiate; cat /proc/sys/net/ipv6/conf/{PORT}/disable_ipv6
ls /sys/class/net; readlink /sys/bus/pci/devices/{ADDRESS}/driver
"""
EQUIP_GUEST = """
mkdir -p extra/run/rtpart && cp guest.sh extra/run/rtpart/90-test.sh && echo {mac} >extra/forged-mac &&
busybox xzcat $(modinfo -n pktgen) >extra/pktgen.ko &&
cd extra && find . | busybox cpio -o -H newc >>/var/lib/rtpart/guest/initrd.img
"""
PRINT_SCHEDULING = (
    "for id in $({}); do echo $(chrt -p $id | head -n 2 | cut -d: -f2) $(taskset -pc $id | cut -d: -f2); done"
)


def wait_for_command(host, condition):
    host.check_command(f"until {condition}; do sleep 1; done", timeout=60)


def read_scheduling(host, thread_query):
    return set(host.check_command(PRINT_SCHEDULING.format(thread_query)).splitlines())


def make_irq_thread_query(name):
    return f'for irq in $(grep -E "{name}" /proc/interrupts | cut -d: -f1); do pgrep "^irq/$irq-"; done'


def read_queue_counters(host):
    """Return the numbers of sent and dropped frames of each queue."""
    rows = {
        row["handle"]: row.get("stats", row)
        for row in json.loads(host.check_command(f"tc -s -j class show dev {PORT}"))
    }
    return [(rows[f"100:{queue + 1}"]["packets"], rows[f"100:{queue + 1}"]["drops"]) for queue in range(4)]


def make_tx_count_query(tap):
    return f"$(cat /sys/class/net/{tap}/statistics/tx_packets)"


@contextmanager
def run_flood(host, plan, vm, frames):
    """Flood the port from `vm` until the block has ended and `frames` frames are sent."""
    tap = plan["nics"]["field"]["attached"][vm]["tap"]
    flap = f"virsh domif-setlink {vm} {tap} down; sleep 1; virsh domif-setlink {vm} {tap} up"
    start = int(host.check_command(f"echo {make_tx_count_query(tap)}"))
    host.check_command(flap)
    try:
        wait_for_command(host, f"[ {make_tx_count_query(tap)} -gt {start + 100} ]")
        yield
        wait_for_command(host, f"[ {make_tx_count_query(tap)} -gt {start + frames} ]")
    finally:
        host.check_command(flap)


@contextmanager
def capture_frames(host):
    """Capture the frames that the qdisc passes to the driver. The yielded list is filled on exit."""
    options = f"-i {PORT} -p -Q out -s 64 -B 16384 -Z root --immediate-mode --time-stamp-precision=nano"
    host.check_command(f"rm -f sent.pcap; systemd-run --unit=capture tcpdump {options} -w /root/sent.pcap")
    frames = []
    try:
        wait_for_command(host, "[ -e sent.pcap ]")
        yield frames
    finally:
        host.check_command("sleep 1; systemctl stop capture")
    frames += read_capture(host.get("/root/sent.pcap"))


def compute_phases(frames, pattern):
    """Return the cycle offset of each frame that matches `pattern`. The TAI offset is a multiple of the cycle."""
    return [frame.time_ns % CYCLE for frame in frames if re.match(pattern, frame.data.hex())]


def assert_within_window(times, start, end):
    """Allow 10% of `times` outside the window, as the emulator can stall. Without gates it is 40% or more."""
    outside = [time for time in times if not start <= time < end]
    print(f"{len(outside)} of {len(times)} frames were stamped outside their window")
    assert len(outside) < len(times) / 10, outside


def assert_schedule(qdiscs, children):
    root, *rest = (qdisc for qdisc in qdiscs if qdisc["handle"] != "0:")
    options = root["options"]
    assert (root["kind"], options["clockid"]) == ("taprio", "TAI")
    assert (options["base_time"], options["cycle_time"]) == (0, CYCLE)
    assert [(int(entry["gatemask"], 16), entry["interval"]) for entry in options["schedule"]] == [
        (0b0010, WINDOW),
        (0b1101, CYCLE - WINDOW - GUARD),
        (0b0000, GUARD),
    ]
    assert options["map"][8:12] == [SHAPED, REALTIME, PTP, BEST_EFFORT]
    assert {qdisc["parent"]: qdisc["kind"] for qdisc in rest} == children
    assert [qdisc["options"]["idleslope"] for qdisc in rest if qdisc["kind"] == "cbs"] == [18182]


@pytest.fixture(scope="module")
def host(boot_lab):
    """A host booted for passthrough, whose kernel arguments include those of the shared mode."""
    host = boot_lab(FILES / "passthrough.toml", MachineConfig(peer=True))
    for name in ("shared.toml", "short-window.toml", "guest.sh", "send_frames.py"):
        host.put(f"/root/{name}", (FILES / name).read_bytes())
    follow_ntp_remedy(host, "shared.toml")
    start_grandmaster(host.peer, ahead_s=-100)
    return host


@pytest.fixture(scope="module")
def before(host):
    """Configure the port with values that are neither defaults nor planned, and return its state."""
    host.check_command(f"ip link set {PORT} mtu 1400; ethtool -C {PORT} rx-usecs 40")
    host.check_command(f"tc qdisc add dev {PORT} root handle 7: fq_codel limit 777")
    return host.check_command(STATE)


def read_qdiscs(host):
    return [
        qdisc for qdisc in json.loads(host.check_command(f"tc -j qdisc show dev {PORT}")) if qdisc["handle"] != "0:"
    ]


def assert_short_windows(host, second_window_ns, max_sdu):
    """The kernel shows the 60 us window and the second one, and the limits that it computed from them."""
    root, shaper = read_qdiscs(host)
    assert [(int(entry["gatemask"], 16), entry["interval"]) for entry in root["options"]["schedule"][:2]] == [
        (0b0010, 60_000),
        (0b0100, second_window_ns),
    ]
    assert (shaper["kind"], root["options"]["max-sdu"][1:3]) == ("cbs", max_sdu)


def test_60_us_window_applies_once_with_link_down(host, before):
    host.set_cable("enp2s0", False)
    try:
        wait_for_command(host, f"! grep -qs 1 /sys/class/net/{PORT}/carrier")
        assert "nic:enp2s0:queues" in run_rtpart(host, "apply short-window.toml")["written"]
        assert host.check_command(f"cat /sys/class/net/{PORT}/carrier").strip() == "0"
        assert_short_windows(host, second_window_ns=85_000, max_sdu=[61, 92])
        assert not run_rtpart(host, "apply short-window.toml")["changed"]
    finally:
        host.set_cable("enp2s0", True)
    wait_for_command(host, "rtpart audit >audit.log || { tail -n 20 audit.log; false; }")


def test_60_us_window_applies_once_with_link_up(host, before):
    wait_for_command(host, f"grep -q 1 /sys/class/net/{PORT}/carrier")
    # A different schedule, so that `apply` installs it and not a reconcile of the previous test's plan.
    host.check_command("sed s/85us/90us/ short-window.toml >link-up.toml")
    assert "nic:enp2s0:queues" in run_rtpart(host, "apply link-up.toml")["written"]
    assert_short_windows(host, second_window_ns=90_000, max_sdu=[7486, 0])
    assert not run_rtpart(host, "apply link-up.toml")["changed"]


@pytest.fixture(scope="module")
def shared(host, before):
    plan = run_rtpart(host, "plan shared.toml")
    host.check_command(EQUIP_GUEST.format(mac=plan["nics"]["field"]["attached"]["plc"]["mac"]))
    run_rtpart(host, "apply shared.toml")
    run_rtpart(host, "up --timeout 100s")
    return plan


def test_tc_shows_the_planned_schedule(host, shared):
    assert_schedule(json.loads(host.check_command(f"tc -j qdisc show dev {PORT}")), {"100:1": "cbs"})
    assert re.search(r"rx-usecs:\s+0\b", host.check_command(f"ethtool -c {PORT}"))


def test_port_has_no_flow_control_or_host_ipv6(host, shared):
    assert re.findall(r":\s+(on|off)", host.check_command(f"ethtool -a {PORT}")) == ["off"] * 3
    assert host.check_command(f"cat /proc/sys/net/ipv6/conf/{PORT}/disable_ipv6").strip() == "1"


def test_multicast_bypasses_the_macvlan_work_queue(host, shared):
    for attachment in shared["nics"]["field"]["attached"].values():
        (link,) = json.loads(host.check_command(f"ip -d -j link show dev {attachment['tap']}"))
        assert (link["linkinfo"]["info_data"]["bclim"], "ALLMULTI" in link["flags"]) == (-1, True)
    assert "rtnetlink.c" not in host.check_command("dmesg")


def test_ethertype_selects_the_transmit_queue(host, shared):
    tap = shared["nics"]["field"]["attached"]["plc"]["tap"]
    # The counts are powers of two, so that their sum identifies the frames in the real-time queue.
    headers = {"8892": 1, "8100c12c88ba": 2, "88ba": 4, "8100c12c8892": 8, "8100a12c88ba": 16}
    start = read_queue_counters(host)
    host.check_command(
        f"python3 send_frames.py {tap} {' '.join(header for header, n in headers.items() for _ in range(n))}"
    )
    host.check_command("sleep 1")
    end = read_queue_counters(host)
    assert end[REALTIME][0] - start[REALTIME][0] == 1 + 2
    assert end[BEST_EFFORT][0] - start[BEST_EFFORT][0] >= 4 + 8 + 16


def test_realtime_path_threads_have_planned_priorities(host, shared):
    assert read_scheduling(host, make_irq_thread_query(f"{PORT}-(TxRx|rx|tx)-[12]")) == {"SCHED_FIFO 80 0"}
    assert read_scheduling(host, make_irq_thread_query(f"{PORT}-(TxRx|rx|tx)-3")) == {"SCHED_FIFO 50 0"}
    vhost = "ps -L -o tid=,comm= -p $(cat /run/libvirt/qemu/{}.pid) | awk '/vhost/ {{print $1}}'"
    assert read_scheduling(host, vhost.format("plc")) == {"SCHED_FIFO 75 0"}
    assert read_scheduling(host, vhost.format("hmi")) == {"SCHED_OTHER 0 0"}


def test_ptp4l_locks_under_the_schedule_and_guest_and_host_agree_on_tai(host, shared):
    clocks = wait_for_lock(host, "nic.field", "vm.plc")
    low, high = measure_clock_offset(host)
    assert low < 1 and high > -1
    assert read_queue_counters(host)[PTP][0] > 0
    tai = host.check_command("python3 -c 'import time; print(round(time.clock_gettime(time.CLOCK_TAI) - time.time()))'")
    assert int(tai) == clocks["vm.plc"]["tai_offset_s"] == 37
    assert abs(clocks["vm.plc"]["system_offset_ns"]) < CYCLE / 2


@pytest.fixture(scope="module")
def flooded(host, shared):
    """The fieldbus run while hmi floods the port, the sent and dropped counts of each queue, and the capture."""
    with capture_frames(host) as frames:
        start = read_queue_counters(host)
        with run_flood(host, shared, "hmi", 5000):
            measure_fieldbus(host, "shared", CYCLE)
        counts = [
            (sent - before, lost - earlier)
            for (before, earlier), (sent, lost) in zip(start, read_queue_counters(host), strict=True)
        ]
    return counts, frames


def test_forged_flood_enters_no_realtime_queue(flooded):
    counts, frames = flooded
    assert counts[BEST_EFFORT][0] > 1000
    assert counts[SHAPED] == (0, 0)
    assert 0 < counts[REALTIME][0] <= len(compute_phases(frames, FIELDBUS))
    assert counts[PTP][0] <= len(compute_phases(frames, PTP_FRAME))


def test_no_real_time_or_ptp_frame_is_dropped_during_the_flood(flooded):
    counts, _ = flooded
    assert (counts[REALTIME][1], counts[PTP][1]) == (0, 0)


def test_captured_frames_stay_within_their_windows(flooded):
    _, frames = flooded
    assert_within_window(compute_phases(frames, FIELDBUS), 0, WINDOW)
    assert_within_window(compute_phases(frames, FORGED), WINDOW, CYCLE)


def test_flood_from_plc_reaches_realtime_queue(host, shared):
    start = read_queue_counters(host)
    with run_flood(host, shared, "plc", 500):
        pass
    assert read_queue_counters(host)[REALTIME][0] - start[REALTIME][0] > 100


def test_audit_passes_and_gates_run_after_link_flap(host, shared):
    host.check_command(f"ip link set {PORT} down; ip link set {PORT} up")
    wait_for_command(host, f"grep -q 1 /sys/class/net/{PORT}/carrier")
    wait_for_command(host, "rtpart audit >audit.log || { tail -n 20 audit.log; false; }")
    with capture_frames(host) as frames, run_flood(host, shared, "hmi", 2000):
        pass
    assert_within_window(compute_phases(frames, FORGED), WINDOW, CYCLE)


def test_undo_restores_the_port(host, before, shared):
    run_rtpart(host, "down --force")
    run_rtpart(host, "undo")
    assert host.check_command(STATE) == before


@pytest.fixture(scope="module")
def passed(host, shared):
    host.check_command(": >/var/log/libvirt/qemu/plc-console.log")
    plan = host.check_command("rtpart plan spec.toml --json")
    run_rtpart(host, "apply spec.toml")
    run_rtpart(host, "up plc --timeout 100s")
    return plan


def test_only_selected_port_binds_to_vfio_and_plan_is_unchanged(host, passed):
    drivers = host.check_command("cd /sys/bus/pci/devices; readlink 0000:01:00.0/driver 0000:02:00.0/driver").split()
    assert [driver.rpartition("/")[2] for driver in drivers] == ["igb", "vfio-pci"]
    assert host.check_command("rtpart plan spec.toml --json") == passed


def test_qemu_with_passed_through_port_is_confined_by_apparmor(host, passed):
    label = host.check_command("cat /proc/$(cat /run/libvirt/qemu/plc.pid)/attr/current").strip()
    assert label.startswith("libvirt-") and label.endswith("(enforce)")


def test_guest_disables_flow_control(host, passed):
    line = host.check_command("grep -a 'guest flow control: ' /var/log/libvirt/qemu/plc-console.log | tail -n 1")
    assert re.findall(r": (on|off)\b", line) == ["off"] * 3


def test_guest_installs_planned_schedule(host, passed):
    wait_for_command(host, "grep -aq 'guest qdiscs: .*]' /var/log/libvirt/qemu/plc-console.log")
    shown = host.check_command("grep -ao 'guest qdiscs: .*' /var/log/libvirt/qemu/plc-console.log | tail -n 1")
    assert_schedule(json.loads(shown.removeprefix("guest qdiscs: ")), {"100:1": "cbs", "100:2": "etf"})


def test_guest_locks_to_peer_and_runs_fieldbus_with_launch_times(host, passed):
    assert wait_for_lock(host, "vm.plc")["vm.plc"]["tai_offset_s"] == 37
    assert "launch times" in measure_fieldbus(host, "passthrough", CYCLE)["conditions"]["fieldbus"]


def test_passthrough_irqs_are_scheduled_after_guest_enables_them(host, passed):
    assert read_scheduling(host, make_irq_thread_query("vfio-msix")) == {"SCHED_FIFO 80 0"}
    wait_for_command(host, "rtpart audit >audit.log || { tail -n 20 audit.log; false; }")


def test_undo_rebinds_host_driver(host, passed):
    run_rtpart(host, "down --force")
    run_rtpart(host, "undo")
    assert host.check_command(f"readlink /sys/class/net/{PORT}/device/driver").strip().endswith("/igb")
