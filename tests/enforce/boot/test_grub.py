import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import RebootPending
from tests.support.boot_loaders import CUSTOM, GRUB_ENVIRONMENT, GrubHost
from tests.support.hosts import apply_or_stage
from tests.support.specs import get_codes, make_best_effort_vm, make_realtime_vm, make_spec


@pytest.fixture
def host(tmp_path):
    return GrubHost(tmp_path)


@pytest.mark.parametrize("user_content", [b"menuentry 'Caf\xe9 \\1' {\r\n}", b"set timeout=3\n"])
def test_existing_custom_cfg_keeps_its_bytes_and_mode(host, user_content):
    host.save_file(CUSTOM, user_content, 0o640)
    apply_or_stage(host, make_spec())
    assert host.read_bytes(CUSTOM).startswith(user_content)
    host.save_file(CUSTOM, host.read_bytes(CUSTOM) + b"# later\n", 0o640)
    undo_plan(host)
    assert (host.read_bytes(CUSTOM), host.resolve_path(CUSTOM).stat().st_mode & 0o777) == (
        user_content + b"# later\n",
        0o640,
    )


def test_entry_copies_normal_host_entry_without_savedefault(host):
    apply_or_stage(host, make_spec())
    text = host.read_text(CUSTOM)
    assert "--unrestricted" in text
    assert f"initrd\t/boot/initrd.img-{host.release}" in text
    assert "single" not in text
    assert "savedefault" not in text
    assert len(host.read_bytes(GRUB_ENVIRONMENT)) == 1024


def test_trial_is_not_booted_when_save_env_fails(host):
    host.can_save = False
    apply_or_stage(host, make_spec())
    host.reboot()
    assert "rtpart.generation=1" not in host.cmdline


@pytest.mark.parametrize(
    ("config", "reason"), [("blscfg\nsource $prefix/custom.cfg", "no entry"), ("menuentry x {\n}", "custom.cfg")]
)
def test_unsupported_menu_prints_arguments_and_adds_no_entry(host, config, reason):
    host.put_file("/boot/grub/grub.cfg", config)
    with pytest.raises(RebootPending) as pending:
        apply_plan(host, make_spec(), "spec.toml")
    assert get_codes(pending.value) == ["reboot-pending", "bootloader-unsupported"]
    assert reason in pending.value.findings[1].message
    assert all("isolcpus=" in finding.remedy for finding in pending.value.findings)
    assert not host.exists(CUSTOM)


def test_printed_arguments_use_compact_ranges_and_suffice_for_apply(host):
    spec = make_spec({"plc": make_realtime_vm(cores=3), "hmi": make_best_effort_vm()})
    host.boot_kernel()
    with pytest.raises(RebootPending) as pending:
        apply_plan(host, spec, "spec.toml")
    arguments = pending.value.findings[1].remedy.splitlines()[-1].split()
    assert "nohz_full=2-5" in arguments
    host.boot_kernel(arguments)
    assert apply_plan(host, spec, "spec.toml").generation.number == 1


def test_grub_is_not_modified_when_it_did_not_boot_running_kernel(host):
    host.boot_kernel()
    apply_or_stage(host, make_spec())
    assert not host.exists(CUSTOM)
