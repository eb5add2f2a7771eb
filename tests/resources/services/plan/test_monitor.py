import pytest

from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.resources.services.plan.monitor import UNIT
from partitioner.system.systemd import is_active
from tests.support.hosts import make_partitioned_host
from tests.support.machines import make_machine
from tests.support.specs import get_codes, get_expected_values, make_spec, plan_spec


def get_unit_text(plan):
    (text,) = get_expected_values(plan)[f"unit:{UNIT}"]["files"].values()
    return text


def test_monitor_is_not_installed_by_default():
    assert f"unit:{UNIT}" not in get_expected_values(plan_spec(make_machine(4)))


def test_monitor_defaults_to_loopback_and_housekeeping_cpus():
    plan = plan_spec(make_machine(8), monitor={}, host={"cores": 2})
    assert " monitor --listen 127.0.0.1:9787 --audit-interval 60000000000ns\n" in get_unit_text(plan)
    assert "\nCPUAffinity=0-1\n" in get_unit_text(plan)
    assert "metrics-exposed" not in get_codes(plan)


def test_non_loopback_address_is_used_and_reported():
    plan = plan_spec(make_machine(4), monitor={"listen": "[2001:db8::1]:9000", "audit_interval": "30 s"})
    assert "--listen [2001:db8::1]:9000 --audit-interval 30000000000ns\n" in get_unit_text(plan)
    assert "metrics-exposed" in get_codes(plan)


@pytest.mark.parametrize(
    "table", [{"listen": "box:80"}, {"audit_interval": "0s"}, {"audit_interval": "1h"}, {"port": 1}]
)
def test_invalid_monitor_table_is_refused_with_key_name(table):
    with pytest.raises(Refused, match=f"monitor.{next(iter(table))}"):
        make_spec(monitor=table)


def test_monitor_unit_is_started_audited_and_removed(tmp_path):
    host, _ = make_partitioned_host(tmp_path, make_spec(monitor={}))
    assert is_active(host, UNIT)
    host.run_command("systemctl", "stop", UNIT)
    assert get_codes(audit_host(host)) == ["unit-not-running"]
    undo_plan(host)
    assert not host.exists(f"/etc/systemd/system/{UNIT}")
