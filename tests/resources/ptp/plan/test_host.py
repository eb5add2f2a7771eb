import shutil
import subprocess

import pytest
from msgspec.structs import replace

from tests.support.machines import make_i226
from tests.support.ports import PASSTHROUGH, get_port_errors, make_port_arguments, make_port_machine, plan_port
from tests.support.specs import get_codes, get_expected_values, get_plan_errors, plan_spec

PTP4L, PHC2SYS = "unit:rtpart-ptp4l-field.service", "unit:rtpart-phc2sys-field.service"


def get_unit_text(result, key):
    return get_expected_values(result)[key]["files"][f"/etc/systemd/system/{key.removeprefix('unit:')}"]


def make_two_port_spec(first, second):
    arguments = make_port_arguments(ptp=first)
    arguments["nic"]["other"] = {"device": "enp4s0", "ptp": second}
    return {"machine": make_port_machine(make_i226(), make_i226("enp4s0", 4, iommu_group=15, ptp_clock=1)), **arguments}


def test_without_ptp_no_clock_is_touched():
    assert not [setting for setting in plan_port().settings if setting.resource == "time"]


def test_tai_is_set_before_the_port_and_steps_are_banned_before_a_daemon_starts():
    settings = [setting for setting in plan_port(ptp={}).settings if setting.resource in ("time", "network")]
    assert settings[0].key == "tai-offset"
    keys = [setting.key for setting in settings if setting.resource == "time" and setting.kind != "ptp-apparmor"]
    assert keys == ["tai-offset", "slew-only", PTP4L, PHC2SYS, "clock:nic.field", "ptm:field", "clock:vm.plc"]


def test_client_leads_the_system_clock_and_a_grandmaster_follows_it():
    client, grandmaster = plan_port(ptp={}), plan_port(ptp={"role": "grandmaster", "utc_offset": 38})
    assert "phc2sys -s enp3s0 -c CLOCK_REALTIME -O -37 " in get_unit_text(client, PHC2SYS)
    assert "phc2sys -s CLOCK_REALTIME -c enp3s0 -O 38 " in get_unit_text(grandmaster, PHC2SYS)
    assert "currentUtcOffset 38 leap61 0 leap59 0 currentUtcOffsetValid 1" in get_unit_text(grandmaster, PTP4L)


def test_software_timestamps_need_no_phc2sys_and_get_a_warning():
    result = plan_port(ptp={"timestamps": "software"}, offload=False)
    assert not {PHC2SYS, "ptm:field"} & set(get_expected_values(result))
    assert "ptp-in-software" in get_codes(result)


def test_software_timestamps_under_offloaded_gates_are_refused():
    assert "timescale-mismatch" in get_port_errors(ptp={"timestamps": "software"})


def test_port_without_a_hardware_clock_is_refused():
    assert "ptp-clock-missing" in get_port_errors(
        make_port_machine(replace(make_i226(ptp_clock=None), driver="r8169")), ptp={}
    )


def test_interface_name_is_quoted_as_one_argument_in_a_unit():
    result = plan_port(make_port_machine(make_i226('a%n$X"')), device='a%n$X"', ptp={})
    assert '-i "a%%n$$X\\"" ' in get_unit_text(result, PTP4L)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["client", "grandmaster"])
def test_systemd_accepts_the_units(tmp_path, role):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    result = plan_port(ptp={"role": role})
    for key in (PTP4L, PHC2SYS):
        (tmp_path / key.removeprefix("unit:")).write_text(get_unit_text(result, key))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0
    assert "rtpart" not in done.stderr


@pytest.mark.parametrize("daemon", ["chrony", "systemd-timesyncd", "ntpsec"])
def test_client_is_refused_beside_any_ntp_daemon(daemon):
    finding = get_port_errors(make_port_machine(managers=frozenset({daemon})), ptp={})["clock-has-two-owners"]
    assert finding.remedy == f"systemctl disable --now {daemon}"


@pytest.mark.parametrize("daemon", ["systemd-timesyncd", "ntpsec", "ntp"])
def test_grandmaster_is_refused_beside_an_ntp_daemon_that_steps(daemon):
    finding = get_port_errors(make_port_machine(managers=frozenset({daemon})), ptp={"role": "grandmaster"})[
        "clock-has-two-owners"
    ]
    assert finding.remedy == f"systemctl disable --now {daemon}"


def test_grandmaster_is_planned_beside_chrony():
    assert PTP4L in get_expected_values(
        plan_port(make_port_machine(managers=frozenset({"chrony"})), ptp={"role": "grandmaster"})
    )


@pytest.mark.parametrize("unit", [PTP4L, PHC2SYS])
def test_ptp_daemons_stop_after_the_vms_at_shutdown(unit):
    assert "\nBefore=rtpart-shutdown.service\n" in get_unit_text(plan_port(ptp={}), unit).partition("[Service]")[0]


def test_only_one_port_may_be_a_client_and_all_must_share_a_utc_offset():
    assert "clock-has-two-owners" in get_plan_errors(**make_two_port_spec({}, {}))
    assert "timescale-mismatch" in get_plan_errors(**make_two_port_spec({}, {"role": "grandmaster", "utc_offset": 0}))
    assert (
        len(get_expected_values(plan_spec(**make_two_port_spec({}, {"role": "grandmaster"})))["slew-only"]["units"])
        == 4
    )


@pytest.mark.parametrize("feature", ["ptm", "pps"])
def test_passthrough_has_none_of_the_hosts_features(feature):
    assert "nic-ownership-conflict" in get_port_errors(ptp={feature: True}, **PASSTHROUGH)


@pytest.mark.parametrize("feature", ["ptm", "pps"])
def test_missing_feature_is_refused_or_else_not_enforced(feature):
    on = make_port_machine(replace(make_i226(), pci_id="8086:15f3"))
    assert f"{feature}-unavailable" in get_port_errors(on, ptp={feature: True})
    result = plan_spec(on, **make_port_arguments(ptp={feature: True}), optional=[feature])
    assert [setting.enforced for setting in result.settings if setting.kind == feature] == [False]
