"""The shipped rules and dashboard, against Debian's Prometheus and a modelled box that has every feature."""

import re
from itertools import count
from pathlib import Path

import pytest

from partitioner.model.ptp import Clock
from partitioner.model.setting import Audit, Checked
from partitioner.monitor.metrics import METRICS, render_metrics
from partitioner.monitor.sampler import Snapshot, VmSample
from tests.support import prometheus
from tests.support.monitoring import make_agent_status


@pytest.fixture(scope="module")
def root():
    return prometheus.fetch_prometheus()


def make_snapshot(scrapes):
    audit = Audit(True, 1, (Checked("irqs", "ok", "0", "0", "", "irq", True),), ())
    plc = VmSample(
        "realtime", True, True, make_agent_status([4000] * 100 * scrapes, missed=scrapes, cache_misses=700 * scrapes)
    )
    clocks = {"field": Clock(locked=True, state="SLAVE", offset_ns=-40, system_offset_ns=9)}
    return Snapshot(generation=1, representative=True, vms={"plc": plc}, clocks=clocks, audit=audit, audit_age_s=1)


def test_rules_and_dashboard_use_only_existing_metrics():
    used = re.findall(r"rtpart_(\w+)", " ".join([prometheus.RULES.read_text(), *prometheus.QUERIES]))
    assert {re.sub("_(total|bucket)$", "", name) for name in used} <= METRICS.keys()


@pytest.mark.slow
def test_promtool_accepts_the_rules_and_the_metrics(root):
    prometheus.run_promtool(root, "check", "rules", "--lint-fatal", prometheus.RULES)
    prometheus.run_promtool(root, "check", "metrics", stdin=render_metrics(make_snapshot(1)))


@pytest.mark.slow
def test_alerts_fire_for_unhealthy_machine_only(root):
    cases = Path(__file__).with_name("alerts_test.yml")
    prometheus.run_promtool(root, "test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", prometheus.RULES.read_text())) == set(
        re.findall(r'"(Rtpart\w+)"', cases.read_text())
    )


@pytest.mark.slow
def test_every_dashboard_query_returns_data(root, tmp_path):
    scrapes = count(1)
    with (
        prometheus.serve_relay(lambda: render_metrics(make_snapshot(next(scrapes)))) as port,
        prometheus.run_prometheus(root, tmp_path, port, 1) as server,
    ):
        assert [query for query in prometheus.QUERIES if not server.query(query)] == []
