import errno

import pytest

from partitioner.enforce.registry import get_kind
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import Scope
from tests.support.clocks import TimedHost, make_pci_config

ROOT_PORT, UPSTREAM, DOWNSTREAM, NIC = PATH = "0000:00:1c.0", "0000:01:00.0", "0000:02:01.0", "0000:09:00.0"
CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
SETTING = Setting("ptm", "ptm:field", "tsn0", "", "time")


@pytest.fixture
def host(tmp_path):
    """Its port sits behind a switch, and every link has PTM."""
    host = TimedHost(tmp_path)
    device = f"/sys/devices/pci0000:00/{'/'.join(PATH)}"
    host.put_file(f"{device}/ptp/ptp0/name", "")
    host.put_file("/sys/class/net/tsn0/mtu", 1500)
    host.resolve_path("/sys/class/net/tsn0/device").symlink_to(host.resolve_path(device))
    for address, config in zip(PATH, ((1, 4), (1, 5), (None, 6), (1, 0)), strict=True):
        configure_pci(host, address, *config)
    host.put_file("/proc/cpuinfo", "flags\t\t: fpu art tsc")
    host.put_file(CLOCKSOURCE, "tsc")
    return host


def configure_pci(host, address, *config):
    host.save_file(f"/sys/bus/pci/devices/{address}/config", make_pci_config(*config))


def check_ptm(host):
    return get_kind("ptm").check_state(Scope(host, None, ""), SETTING)


def test_ptm_passes_only_with_successful_cross_timestamps(host):
    assert (check_ptm(host).state, check_ptm(host).found) == ("ok", "100 of 100 cross-timestamps")
    assert not list(get_kind("ptm").check_preconditions(host, SETTING))
    host.lose_ptm()
    assert "the driver refuses" in check_ptm(host).findings[0].message


def test_intermittent_cross_timestamp_failures_are_unreliable(host):
    host.cross_failures = [0] * 50 + [errno.ETIMEDOUT] * 2
    result = check_ptm(host)
    assert (result.state, result.found, result.findings[0].code) == (
        "drift",
        "98 of 100 cross-timestamps",
        "ptm-unreliable",
    )


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda host: configure_pci(host, NIC, None), f"the NIC {NIC} has no PTM"),
        (lambda host: configure_pci(host, NIC, 0), f"the NIC {NIC} has PTM off"),
        (
            lambda host: [configure_pci(host, setting, 0) for setting in (ROOT_PORT, NIC)],
            f"{ROOT_PORT} above the NIC has PTM off",
        ),
        (lambda host: configure_pci(host, UPSTREAM, None, 5), f"{UPSTREAM} above the NIC has no PTM"),
        (lambda host: host.put_file("/proc/cpuinfo", "flags\t\t: fpu arat smart"), "ART"),
        (lambda host: host.put_file(CLOCKSOURCE, "hpet"), "the clocksource is hpet"),
    ],
)
def test_missing_requirement_is_named_by_apply_and_audit(host, damage, named):
    damage(host)
    host.lose_ptm()
    for finding in (check_ptm(host).findings[0], next(get_kind("ptm").check_preconditions(host, SETTING))):
        assert finding.code == "ptm-unavailable"
        assert named in finding.message
