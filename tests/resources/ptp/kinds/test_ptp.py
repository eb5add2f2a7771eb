import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.model.finding import Refused
from partitioner.model.ptp import Clock, collect_clocks
from partitioner.model.units import SECOND
from partitioner.resources.ptp.kinds.ptp import parse_pmc_fields
from tests.support.clocks import LOCKED, make_synchronised_host, make_timed_host
from tests.support.data import DATA, needs_data
from tests.support.specs import get_codes


@pytest.fixture(scope="module")
def applied(module_path):
    return make_synchronised_host(module_path)[0]


@pytest.fixture
def host(applied):
    applied.fields, applied.port_behind_ns, applied.unanswered = dict(LOCKED), 40, 0
    applied.sync_age_ns = 0
    return applied


def get_errors(host):
    return {finding.code: finding.message for finding in audit_host(host).findings if finding.severity == "error"}


@needs_data
def test_real_pmc_response_is_parsed():
    fields = parse_pmc_fields((DATA / "results/ptp/pmc-grandmaster-settings.txt").read_text())
    assert len(fields) == 11
    assert (fields["currentUtcOffset"], fields["offsetScaledLogVariance"]) == ("37", "0xffff")


def test_locked_clock_passes_with_its_offsets(host):
    result = audit_host(host)
    assert result.ok
    assert collect_clocks(result.settings)["nic.field"] == Clock(
        locked=True,
        state="SLAVE",
        offset_ns=-12,
        system_offset_ns=40,
        tai_offset_s=37,
        grandmaster=LOCKED["gmIdentity"],
    )


def test_clock_that_has_not_locked_keeps_the_apply_and_fails_the_audit(tmp_path):
    host, loaded_spec = make_timed_host(tmp_path)
    host.fields["portState"] = "LISTENING"
    apply_plan(host, loaded_spec, "spec.toml")
    assert list(get_errors(host)) == ["ptp-not-locked"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"portState": "MASTER", "master_offset": 0}, "the port is MASTER"),
        ({"portState": "UNCALIBRATED"}, "UNCALIBRATED"),
        ({"portState": "FAULTY"}, "FAULTY"),
        ({"master_offset": -10_001}, "from its grandmaster"),
        ({"asCapable": 0, "peerMeanPathDelay": 0}, "no gPTP neighbour"),
        ({"asCapable": 0, "peerMeanPathDelay": 2500}, "2.5 us away"),
    ],
)
def test_running_daemon_fails_the_audit_unless_its_port_is_locked(host, fields, reason):
    host.fields |= fields
    assert reason in get_errors(host)["ptp-not-locked"]


def test_slow_pmc_response_is_retried_and_no_response_fails(host):
    host.unanswered = 3
    assert not get_errors(host)
    host.unanswered = 1000
    assert "does not answer" in get_errors(host)["ptp-not-locked"]


@pytest.mark.parametrize(("behind", "code"), [(-37 * 10**9, "timescale-mismatch"), (20_000, "ptp-not-locked")])
def test_clock_tai_must_be_on_the_ports_clock(host, behind, code):
    host.port_behind_ns = behind
    assert list(get_errors(host)) == [code]


def test_grandmaster_of_another_timescale_is_named(host):
    host.fields["currentUtcOffset"] = 38
    assert "38 s" in get_errors(host)["timescale-mismatch"]
    host.fields["ptpTimescale"] = 0
    assert audit_host(host).ok
    assert "timescale-mismatch" in get_codes(audit_host(host))


def test_grandmaster_is_locked_without_a_neighbour(tmp_path):
    host, _ = make_synchronised_host(tmp_path, role="grandmaster")
    host.fields |= {"portState": "MASTER", "asCapable": 0}
    assert audit_host(host).ok


@pytest.mark.parametrize("unit", ["chrony", "ptp4l@enp3s0"])
def test_conflicting_time_daemon_refuses_apply_and_fails_audit(tmp_path, unit):
    host, loaded_spec = make_timed_host(tmp_path)
    apply_plan(host, loaded_spec, "spec.toml")
    host.start_unit(unit)
    assert unit in get_errors(host)["clock-has-two-owners"]
    with pytest.raises(Refused, match="steer the same clock"):
        apply_plan(host, loaded_spec, "spec.toml")


def test_without_linuxptp_nothing_is_written(tmp_path):
    host, loaded_spec = make_timed_host(tmp_path)
    host.remove_file("/usr/sbin/ptp4l")
    with pytest.raises(Refused, match="ptp4l is not installed"):
        apply_plan(host, loaded_spec, "spec.toml")
    assert host.tai == 0


def test_slave_state_is_not_locked_when_the_last_sync_is_stale(host):
    host.sync_age_ns = 5 * SECOND
    assert not get_errors(host)
    host.sync_age_ns = 60 * SECOND
    assert "last Sync message" in get_errors(host)["ptp-not-locked"]
    host.fields["ingress_time"] = 0
    assert "no Sync message" in get_errors(host)["ptp-not-locked"]


def test_sync_age_follows_the_timestamp_clock_and_the_sync_interval(tmp_path):
    host, _ = make_synchronised_host(
        tmp_path, nic={"offload": False}, timestamps="software", options={"logSyncInterval": 3}
    )
    host.sync_age_ns = 20 * SECOND
    assert not get_errors(host)
    host.sync_age_ns = 35 * SECOND
    assert list(get_errors(host)) == ["ptp-not-locked"]


def test_remedy_names_ptp_minor_version_without_a_grandmaster(host):
    host.fields["portState"] = "LISTENING"
    assert [finding for finding in audit_host(host).findings if "ptp_minor_version" in finding.remedy]


@pytest.fixture
def grandmaster(tmp_path):
    host, spec = make_timed_host(tmp_path, role="grandmaster")
    host.fields["portState"] = "MASTER"
    apply_plan(host, spec, "spec.toml")
    return host, spec


def test_grandmaster_fails_the_audit_when_timesyncd_starts(grandmaster):
    host, _ = grandmaster
    host.start_unit("systemd-timesyncd")
    assert "may step" in get_errors(host)["clock-has-two-owners"]


def test_grandmaster_accepts_chrony_only_without_steps_and_with_a_slow_slew(grandmaster):
    host, spec = grandmaster
    host.start_unit("chrony")
    host.put_file("/etc/chrony/chrony.conf", "confdir /etc/chrony/conf.d\npool example.org\n\nmakestep 1 3\n")
    with pytest.raises(Refused, match=r"makestep.*83333 ppm"):
        apply_plan(host, spec, "spec.toml")
    host.put_file("/etc/chrony/chrony.conf", "confdir /etc/chrony/conf.d\n# makestep 1 3\nmaxslewrate 500\n")
    assert not get_errors(host)
    host.put_file("/etc/chrony/conf.d/site.conf", "include /etc/site/*.cfg\n")
    for directive, is_accepted in [("MakeStep 0.1 -1", False), ("initstepslew 1 a", False), ("makestep 1 0", True)]:
        host.put_file("/etc/site/time.cfg", directive)
        assert list(get_errors(host)) == ([] if is_accepted else ["clock-has-two-owners"])
    host.put_file("/etc/chrony/chrony.conf", "maxslewrate 500\nmaxslewrate 1000\n")
    assert "1000 ppm" in get_errors(host)["clock-has-two-owners"]
