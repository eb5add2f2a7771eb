from itertools import count

import numpy as np
import pytest

from partitioner.prove import frequency
from partitioner.prove.frequency import compute_slowdown, compute_stall
from partitioner.system.host import System
from tests.support.processor import make_tcc_machine, make_tuned_host
from tests.support.specs import make_realtime_vm, make_spec

RAPL = "/sys/class/powercap/intel-rapl:0"


def test_slowdown_detects_lower_frequency_and_ignores_interrupt(make_cycles):
    assert compute_slowdown(make_cycles([100] * 600 + [9000] + [100] * 400)) == 0
    assert compute_slowdown(make_cycles([100] * 500 + [125] * 500)) == 0.25


@pytest.mark.parametrize("stall", [0, 12_000])
def test_stall_excludes_new_frequency_and_noise(make_cycles, stall):
    times = np.tile([60_000] * 400 + [62_000] * 400, 10)
    times[50::100] += 5_000
    times[450::800] += stall
    drops = [(400 + 800 * n) * 100_000 for n in range(10)]
    assert compute_stall(make_cycles(times, 100_000), drops) == stall
    assert compute_stall(make_cycles(times, 100_000), drops[:2]) is None


class Ticks:
    """An event that lets a sampler iterate three times without waiting."""

    def __init__(self, on_wait):
        self._on_wait, self._left = on_wait, 3

    def wait(self, _):
        self._on_wait()
        self._left -= 1
        return self._left < 0


@pytest.mark.parametrize(("ratio", "verdict"), [(1.55, "held"), (1.2, "not-held")])
@pytest.mark.slow
def test_verdict_follows_cycle_counters_and_policies_are_restored(
    rtpart, tmp_path, fake_chase, monkeypatch, ratio, verdict
):
    host, _ = make_tuned_host(tmp_path, make_spec({"plc": make_realtime_vm(frequency="3.1GHz")}), make_tcc_machine())
    for name, value in {"name": "package-0", "max_energy_range_uj": 50_000_000, "energy_uj": 0}.items():
        host.put_file(f"{RAPL}/{name}", value)
    seconds, observed, now = count(1), set(), [0]
    real = host.read_msr
    counters = {0x10: 2, 0xE7: 1, 0xE8: ratio}
    monkeypatch.setattr(host, "read_msr", lambda cpu, n: int(now[0] * counters[n]) if n in counters else real(cpu, n))
    monkeypatch.setattr(frequency.time, "monotonic_ns", lambda: now[0])
    before = host.capture_state()

    def advance_clock():
        now[0] = next(seconds) * 10**9
        host.put_file(f"{RAPL}/energy_uj", now[0] // 50 % 50_000_000)
        observed.add((host.read_policy_file(3, "scaling_min_freq"), host.read_policy_file(1, "scaling_max_freq")))

    fake_chase(lambda _, background_task: background_task(Ticks(advance_clock)) or [100] * 1000)
    proof = rtpart("prove", "frequency", "--json", system=host).json
    assert (proof["verdict"], proof["measured_khz"], proof["changes"]) == (verdict, round(2_000_000 * ratio), 2)
    assert proof["package_watts"] == {"min": 20.0, "mean": 20.0, "max": 20.0}
    assert observed == {("3100000", "1900000"), ("3000000", "1900000")}
    host.put_file(f"{RAPL}/energy_uj", 0)
    assert host.capture_state() == before


def test_power_is_not_reported_if_energy_counter_is_unreadable(tmp_path):
    (system := System(tmp_path)).save_file(f"{RAPL}/name", b"package-0")
    (sampler := frequency._CounterSampler(system, 0))(Ticks(lambda: None))
    assert sampler.watts == []
