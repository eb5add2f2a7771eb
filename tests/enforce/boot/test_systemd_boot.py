import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import RebootPending
from tests.support.boot_loaders import ENTRIES, SystemdBootHost
from tests.support.hosts import apply_or_stage
from tests.support.specs import get_codes, make_spec

CONFIG = "/efi/loader/loader.conf"


@pytest.fixture
def host(tmp_path):
    return SystemdBootHost(tmp_path)


@pytest.mark.parametrize(
    ("default", "edited"), [("debian-*", False), ("debian-*.conf", False), ("debian-{}.conf", True)]
)
def test_trial_then_host_default_boot_for_any_default_pattern(host, default, edited):
    host.put_file(CONFIG, f"timeout 3\ndefault {default.format(host.release)}")
    host.put_file(f"{ENTRIES}/another.conf", "sort-key another\nversion 1\nlinux /absent\noptions other")
    before = host.read_loader_files()
    apply_or_stage(host, make_spec())
    assert (host.read_loader_files()["loader.conf"] != before["loader.conf"]) == edited
    host.reboot()
    assert "rtpart.generation=1" in host.cmdline
    host.reboot()
    assert host.cmdline[1:] == ["ro", "quiet"]
    undo_plan(host)
    assert host.read_loader_files() == before


def test_entries_are_written_to_partition_that_contains_kernels(host):
    host.resolve_path("/boot/loader").mkdir()
    host.resolve_path(ENTRIES).rename(host.resolve_path("/boot/loader/entries"))
    apply_or_stage(host, make_spec())
    assert host.list_directory("/boot/loader/entries")[-1] == "rtpart-1-trial+1.conf"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (CONFIG, "default @saved"),
        ("/sys/firmware/efi/efivars/LoaderEntryDefault-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f", ""),
    ],
)
def test_default_stored_in_efi_variable_is_unsupported(host, path, text):
    host.put_file(path, text)
    before = host.read_loader_files()
    with pytest.raises(RebootPending) as pending:
        apply_plan(host, make_spec(), "spec.toml")
    assert get_codes(pending.value) == ["reboot-pending", "bootloader-unsupported"]
    assert host.read_loader_files() == before
