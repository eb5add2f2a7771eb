import gc
import re
import sys
import tracemalloc

import pytest
from msgspec.structs import replace

from partitioner.enforce.journal import read_current_plan
from partitioner.model.plan_hash import hash_plan
from partitioner.model.units import KIB
from partitioner.monitor.metrics import METRICS, render_metrics
from partitioner.monitor.sampler import Sampler
from tests.support.agents import HELLO, wait_for_value
from tests.support.clocks import make_synchronised_host
from tests.support.data import PROJECT
from tests.support.kernel import ModelHost
from tests.support.monitoring import make_agent_status, parse_metrics


def scrape_metrics(host):
    watch = Sampler(host)
    watch.run_audit()
    return parse_metrics(render_metrics(watch.take_snapshot()).decode())


def test_histograms_and_counters_match_agent_in_seconds(host):
    value = scrape_metrics(host)
    buckets = [value("loop_wakeup_seconds_bucket", le=le) for le in ("3e-06", "5e-06", "5e-05", "0.1", "+Inf")]
    assert buckets == [0, 98, 99, 99, 100]
    assert value("loop_wakeup_seconds_sum") == pytest.approx(0.200437)
    assert value("loop_execution_seconds_bucket", le="5e-06") == value("loop_execution_seconds_count") == 100
    assert (value("loop_cycles_total", vm="plc", loop="0"), value("loop_missed_total")) == (100, 3)
    assert (value("loop_wakeup_max_seconds"), value("loop_deadline_seconds")) == (0.2, 0.001)
    assert value("info", name='line "7"\\', plan=hash_plan(read_current_plan(host))) == value("audit_ok") == 1


def test_cache_misses_appear_only_where_there_are_counters(rtpart, host):
    assert scrape_metrics(host)("loop_cache_misses_total") is None
    host.agent = make_agent_status([4000] * 10, cache_misses=75)
    assert (scrape_metrics(host)("loop_cache_misses_total"), scrape_metrics(host)("loop_counted_cycles_total")) == (
        75,
        10,
    )
    assert "7.5 cache misses a cycle" in rtpart("monitor", "--once", system=host).out


def test_deadline_of_user_task_overrides_planned_deadline(host):
    task_thread = replace(HELLO.threads[0], period_ns=500_000, deadline_ns=400_000)
    host.agent = replace(host.agent, hello=replace(HELLO, threads=(task_thread,)))
    assert (scrape_metrics(host)("loop_period_seconds"), scrape_metrics(host)("loop_deadline_seconds")) == (
        0.0005,
        0.0004,
    )


def test_clock_metrics_omit_stale_reading(rtpart, tmp_path, monkeypatch):
    host, _ = make_synchronised_host(tmp_path)
    watch = Sampler(host)
    with watch.audit_periodically(60):
        wait_for_value(lambda: watch.take_snapshot().clocks)
    value = parse_metrics(render_metrics(watch.take_snapshot()).decode())
    names = ("ptp_locked", "ptp_offset_seconds", "ptp_system_offset_seconds")
    assert [value(name, clock="nic.field") for name in names] == [1, -12e-9, 40e-9]
    assert "clock nic.field: locked (SLAVE), offset -12 ns" in rtpart("monitor", "--once", system=host).out
    monkeypatch.setattr("partitioner.monitor.sampler._CLOCKS_VALID_S", 0)
    value = parse_metrics(render_metrics(watch.take_snapshot()).decode())
    assert [value(name, clock="nic.field") for name in names] == [0, None, None]


def test_every_timing_series_of_virtual_host_is_not_representative(host):
    assert scrape_metrics(host)("loop_wakeup_max_seconds", representative="true")
    host.put_file("/sys/class/dmi/id/sys_vendor", "QEMU")
    lines = [
        line
        for line in render_metrics(Sampler(host).take_snapshot()).decode().splitlines()
        if line.startswith("rtpart_loop_")
    ]
    assert lines and all('representative="false"' in line for line in lines)


def test_drift_names_its_setting_and_its_finding(host):
    host.put_file("/proc/sys/vm/stat_interval", 7)
    value = scrape_metrics(host)
    assert (value("audit_ok"), value("settings", state="drift"), value("audit_findings", code="drift")) == (0, 1, 1)
    assert value("setting_failing", key="/proc/sys/vm/stat_interval") == 1
    assert value("setting_failing", key="domain:plc") == 0


@pytest.mark.parametrize("state", [None, {"silent": True}, {"connected": False}])
def test_silent_agent_is_down_and_has_no_counters(host, state):
    host.agent = state and replace(host.agent, **state)
    value = scrape_metrics(host)
    assert (value("agent_up", vm="plc"), value("vm_running", vm="plc"), value("loop_cycles_total")) == (0, 1, None)


def test_audit_fails_without_plan(tmp_path):
    value = scrape_metrics(ModelHost(tmp_path))
    assert (value("generation"), value("audit_ok"), value("audit_findings", code="not-applied")) == (0, 0, 1)


@pytest.mark.slow
def test_scrapes_and_audits_leak_no_memory(host, monkeypatch):
    # pathlib interns each part of a path. As names come and go, Python rebuilds its table of them, megabytes large,
    # at a moment that earlier tests decide. This table drops no name, like Python 3.12's, so new names count as a leak.
    names = {}
    monkeypatch.setattr(sys, "intern", lambda name: names.setdefault(name, name))
    watch = Sampler(host)

    def measure_allocated_bytes(rounds):
        for _ in range(rounds):
            watch.run_audit()
            render_metrics(watch.take_snapshot())
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first, later = measure_allocated_bytes(20), measure_allocated_bytes(200)
    finally:
        tracemalloc.stop()
    assert later - first < 16 * KIB


def test_manual_lists_exactly_the_exported_metrics():
    listed = re.findall(r"^\| `rtpart_(\w+)` \| (\w+) \| (.*) \|$", (PROJECT / "docs/monitoring.md").read_text(), re.M)
    assert {name.removesuffix("_total"): (kind, text) for name, kind, text in listed} == METRICS
