import errno

import pytest

from partitioner.prove.firmware import TRACING
from tests.support.kernel import KTHREAD, raise_errno
from tests.support.processor import SMI_COUNT, ProcessorHost, make_tcc_machine

GAP = " hwlatd-88 [00{}] d.... 61.5: #1 inner/outer(us):  {:>3}/{:<5} ts:1700000000.1 count:2"


@pytest.fixture
def host(tmp_path):
    host = ProcessorHost(tmp_path / "host", make_tcc_machine())
    files = {"available_tracers": "hwlat nop", "current_tracer": "nop", "tracing_on": 1, "tracing_thresh": 0}
    files |= {"hwlat_detector/width": 500000, "hwlat_detector/window": 1000000, "trace": "# tracer: hwlat"}
    for name, value in files.items():
        host.put_file(f"{TRACING}/{name}", value)

    def write_tracer_file(match, text):
        times = {name: host.read_int(f"{TRACING}/hwlat_detector/{name}") for name in ("width", "window")}
        if match[1] in times and (times := times | {match[1]: int(text)})["width"] >= times["window"]:
            raise_errno(errno.EINVAL)
        host.put_file(match[0], text)

    host.rules.append((f"{TRACING}/(?:hwlat_detector/)?(.*)", write_tracer_file))
    host.add_thread(88, "hwlatd", {0}, flags=KTHREAD)
    return host


def run_proof(rtpart, host, monkeypatch, smis=0):
    def fake_wait(*_):
        assert (host.read_text(f"{TRACING}/current_tracer"), host.read_text(f"{TRACING}/tracing_thresh")) == (
            "hwlat",
            "10",
        )
        host.set_msr(0, SMI_COUNT, smis)

    monkeypatch.setattr("partitioner.system.signals.SignalFlag.wait", fake_wait)
    return rtpart("prove", "firmware", "--json", system=host)


def test_proof_qualifies_board_without_gaps_and_restores_tracer(rtpart, host, monkeypatch):
    before = host.capture_state()
    result = run_proof(rtpart, host, monkeypatch)
    assert (result.code, result.json["verdict"], result.json["smis"], result.codes) == (0, "qualified", 0, [])
    assert host.capture_state() == before


def test_gaps_and_smis_are_reported(rtpart, host, monkeypatch):
    host.put_file(f"{TRACING}/trace", "\n".join(GAP.format(*gap) for gap in ((2, 140, 11), (2, 12, 15), (1, 0, 31))))
    result = run_proof(rtpart, host, monkeypatch, smis=3)
    assert (result.code, result.codes, result.json["smis"]) == (1, ["firmware-latency", "firmware-smi"], 3)
    assert (result.json["gaps"], result.json["longest_gap_ns"]) == (3, {"1": 31_000, "2": 140_000})


@pytest.mark.parametrize(
    ("path", "text", "code"),
    [
        (f"{TRACING}/available_tracers", "nop", "kernel-feature-missing"),
        (f"{TRACING}/set_event", "sched:sched_switch", "busy"),
        (f"{TRACING}/hwlat_detector/mode", "[none] round-robin per-cpu", "no-data"),
        (f"{TRACING}/trace", "", "no-data"),
        ("/proc/88/task/88/stat", "", "no-data"),
    ],
)
def test_proof_does_not_qualify_board_if_tracer_is_unusable(rtpart, host, monkeypatch, path, text, code):
    host.put_file(path, text)
    assert run_proof(rtpart, host, monkeypatch).codes == [code]
    assert host.read_text(f"{TRACING}/current_tracer") == "nop"


def test_proof_fixes_frequencies_and_disables_nmi_watchdog_while_tracing(rtpart, host, monkeypatch):
    host.put_file("/proc/sys/kernel/nmi_watchdog", 1)
    before, observed = host.capture_state(), []

    def record_state(*_):
        observed.append(host.read_text("/proc/sys/kernel/nmi_watchdog"))
        observed.append(
            {host.read_policy_file(cpu, f"scaling_{end}_freq") for cpu in range(4) for end in ("min", "max")}
        )

    monkeypatch.setattr("partitioner.system.signals.SignalFlag.wait", record_state)
    assert rtpart("prove", "firmware", system=host).code == 0
    assert observed == ["0", {"1900000"}]
    assert host.capture_state() == before


@pytest.mark.parametrize(
    ("gap_us", "details", "smi_count", "expected_codes"),
    [
        (14, "count:1 nmi-total:9 nmi-count:1", 0, ["nmi-latency"]),
        (14, "count:1 nmi-total:12 nmi-count:1", 1, ["firmware-smi", "nmi-latency"]),
        (14, "count:1 nmi-total:6 nmi-count:1", 1, ["firmware-latency", "firmware-smi"]),
        (14, "count:2 nmi-total:12 nmi-count:1", 0, ["firmware-latency"]),
        (90, "count:1 nmi-total:12 nmi-count:1", 0, ["firmware-latency"]),
    ],
)
def test_proof_excludes_gap_only_if_nmis_explain_it(
    rtpart, host, monkeypatch, gap_us, details, smi_count, expected_codes
):
    host.put_file(f"{TRACING}/trace", GAP.format(1, gap_us, 0).replace("count:2", details))
    result = run_proof(rtpart, host, monkeypatch, smis=smi_count)
    assert (result.code, result.codes) == (int("firmware-latency" in expected_codes), expected_codes)
