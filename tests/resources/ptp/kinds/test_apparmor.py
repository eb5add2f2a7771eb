import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.resources.ptp.kinds.apparmor import LOADED_PROFILES, OVERRIDES, PROFILE, RULES
from tests.support.clocks import PTP4L, make_timed_host


@pytest.fixture
def host_and_spec(tmp_path):
    """The host records each reload of the profile in `starts`, with whether the profile then included the rules."""
    host, spec = make_timed_host(tmp_path)
    run = host.run_command

    def run_with_parser(*argv, timeout=60):
        if argv[0] != "apparmor_parser":
            return run(*argv, timeout=timeout)
        host.starts.append((argv[-1], "rtpart-ptp4l" in (host.read_text(OVERRIDES) or "") and host.exists(RULES)))
        return ""

    host.run_command = run_with_parser
    return host, spec


def install_profile(host, loaded_name="ptp4l"):
    host.put_file(PROFILE, "profile ptp4l /usr/sbin/ptp4l {}")
    host.put_file(LOADED_PROFILES, f"libvirtd (enforce)\n{loaded_name} (enforce)")


@pytest.mark.parametrize("loaded_name", ["ptp4l", "/usr/sbin/ptp4l"])
def test_profile_is_extended_before_ptp4l_starts_and_undo_keeps_the_administrators_rules(host_and_spec, loaded_name):
    host, spec = host_and_spec
    install_profile(host, loaded_name)
    host.save_file(OVERRIDES, b"/srv/before r,\n")
    apply_plan(host, spec, "spec.toml")
    assert host.starts[:2] == [(PROFILE, True), (PTP4L, True)]
    assert audit_host(host).ok
    host.save_file(OVERRIDES, host.read_bytes(OVERRIDES) + b"/srv/after r,")
    undo_plan(host)
    assert host.starts[-1] == (PROFILE, False)
    assert (host.read_bytes(OVERRIDES), host.exists(RULES)) == (b"/srv/before r,\n/srv/after r,", False)


def test_profile_that_is_installed_later_fails_the_audit_until_a_reconcile(host_and_spec):
    host, spec = host_and_spec
    apply_plan(host, spec, "spec.toml")
    assert not host.exists("/etc/apparmor.d")
    install_profile(host)
    assert not audit_host(host).ok
    reconcile_partition(host)
    assert audit_host(host).ok
    undo_plan(host)
    assert host.list_directory("/etc/apparmor.d/local") == []


def test_unloaded_profile_is_not_loaded(host_and_spec):
    host, spec = host_and_spec
    install_profile(host, loaded_name="other")
    apply_plan(host, spec, "spec.toml")
    assert host.exists(RULES)
    assert PROFILE not in dict(host.starts)
