import pytest

from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import read_journal, store_generation
from partitioner.enforce.transaction import enforce_generation
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed
from partitioner.model.plan import HostPlan, Plan
from partitioner.model.setting import Setting
from partitioner.resources.common.settings import UNITS, make_service_setting
from partitioner.system.systemd import is_active, is_enabled
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes

CONFIG, UNIT = "/etc/clock/clock.conf", "clock.service"


@pytest.fixture
def host(tmp_path):
    return ModelHost(tmp_path)


def enforce_settings(host, *settings):
    plan = Plan(name="box", findings=(), host=HostPlan(frozenset({0})), kernel_args=(), vms={}, settings=settings)
    host.effects = []
    enforce_generation(host, store_generation(host, read_journal(host), plan, "spec.toml"))
    return [effect for effect in host.effects if effect.startswith("systemctl")]


def make_config_service(text):
    return make_service_setting(UNIT, {CONFIG: text}, "it is needed", "time", running=False)


def make_clock_service(text, **state):
    return make_service_setting(UNIT, {f"{UNITS}/{UNIT}": "[Service]\n", CONFIG: text}, "it is needed", "time", **state)


def test_undo_removes_new_file_and_its_new_directories(host):
    enforce_settings(host, make_config_service("µs\n"))
    assert host.read_bytes(CONFIG) == "µs\n".encode()
    undo_plan(host)
    assert not host.exists("/etc/clock")


def test_undo_restores_bytes_and_mode_of_replaced_file(host):
    host.save_file(CONFIG, b"\xff theirs\r\n", 0o600)
    enforce_settings(host, make_config_service("ours"))
    host.boot_kernel()
    undo_plan(host)
    assert (host.read_bytes(CONFIG), host.resolve_path(CONFIG).stat().st_mode & 0o777) == (b"\xff theirs\r\n", 0o600)


def test_symlink_is_replaced_and_restored_without_changing_its_target(host):
    host.put_file("/etc/clock/theirs", "theirs")
    host.resolve_path(CONFIG).symlink_to("theirs")
    enforce_settings(host, make_config_service("ours"))
    undo_plan(host)
    assert (host.read_link(CONFIG), host.read_text(CONFIG)) == ("theirs", "theirs")


def test_program_that_can_no_longer_run_is_drift(host):
    enforce_settings(host, make_config_service("#!/bin/sh\n"))
    assert audit_host(host).ok
    host.resolve_path(CONFIG).chmod(0o644)
    assert get_codes(audit_host(host)) == ["drift"]


def test_service_restarts_only_when_its_files_change(host):
    enforce_settings(host, make_clock_service("a"))
    assert is_active(host, UNIT)
    assert enforce_settings(host, make_clock_service("a")) == []
    assert enforce_settings(host, make_clock_service("b")) == ["systemctl daemon-reload", f"systemctl restart {UNIT}"]


def test_systemd_reloads_only_for_loaded_unit(host):
    assert enforce_settings(host, make_clock_service("a")) == [f"systemctl restart {UNIT}"]
    host.start_unit("theirs")
    drop_in = make_service_setting(
        "theirs.service", {f"{UNITS}/theirs.service.d/ours.conf": ""}, "", "time", running=False
    )
    assert enforce_settings(host, make_clock_service("a"), drop_in) == ["systemctl daemon-reload"]


def test_rolled_back_service_restarts_after_its_files_are_restored(host):
    enforce_settings(host, make_clock_service("a"))
    with pytest.raises(CheckFailed):
        enforce_settings(host, make_clock_service("b"), Setting("file", "/sys/absent", "1", "it fails", "cpu"))
    assert host.read_text(CONFIG) == "a"
    assert host.effects[-4:-1] == [f"save {CONFIG}", "systemctl daemon-reload", f"systemctl restart {UNIT}"]


def test_audit_finds_a_service_disabled_or_stopped(host):
    enforce_settings(host, make_clock_service("a", enabled=True))
    host.run_command("systemctl", "disable", "--root=/", UNIT)
    host.run_command("systemctl", "stop", UNIT)
    assert get_codes(audit_host(host)) == ["autostart-missing", "unit-not-running"]


def test_undo_stops_disables_and_removes_a_service(host):
    before = host.capture_state()
    enforce_settings(host, make_clock_service("a", enabled=True))
    assert is_enabled(host, UNIT)
    undo_plan(host)
    assert host.capture_state() == before
