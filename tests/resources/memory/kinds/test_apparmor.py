import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.resources.memory.kinds.apparmor import ABSTRACTION, OVERRIDES
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, make_agentless_vms

MEMINFO_RULE = "  /sys/devices/system/node/node[0-9]*/meminfo r,\n"


@pytest.fixture
def host(tmp_path):
    return boot_for_spec(ModelHost(tmp_path), make_agentless_vms())


@pytest.mark.parametrize("overrides", [None, b"", b"/srv/images/** rwk,"])
def test_missing_cpumap_rule_is_added_audited_and_removed(host, overrides):
    host.put_file(ABSTRACTION, MEMINFO_RULE)
    if overrides is not None:
        host.save_file(OVERRIDES, overrides)
    apply_plan(host, make_agentless_vms(), "spec.toml")
    applied = host.read_bytes(OVERRIDES)
    assert applied == b"/sys/devices/system/node/*/cpumap r, # added by rtpart\n" + (overrides or b"")
    assert audit_host(host).ok
    host.save_file(OVERRIDES, b"")
    assert get_codes(audit_host(host)) == ["drift"]
    host.save_file(OVERRIDES, applied)
    undo_plan(host)
    assert host.read_bytes(OVERRIDES) == overrides


def test_overrides_are_untouched_if_libvirt_allows_cpumap(host):
    host.put_file(ABSTRACTION, f"{MEMINFO_RULE}  /sys/devices/system/node/*/cpumap r,\n")
    apply_plan(host, make_agentless_vms(), "spec.toml")
    assert (audit_host(host).ok, host.exists(OVERRIDES)) == (True, False)
