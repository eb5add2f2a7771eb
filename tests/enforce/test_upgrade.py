"""`reconcile --units`, which the Debian package runs when it is installed."""

import sys

import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.boot.kinds import LAUNCHER
from partitioner.enforce.journal import read_journal
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import RebootPending
from partitioner.system import installation
from tests.support.hosts import make_partitioned_host
from tests.support.kernel import ModelHost
from tests.support.specs import make_spec

PACKAGE_LAUNCHER = '#!/bin/sh\nexec /usr/lib/rtpart/python -I -m partitioner "$@"\n'


@pytest.fixture
def install_package(monkeypatch):
    def install_release():
        monkeypatch.setattr(installation, "is_packaged", lambda: True)
        monkeypatch.setattr("partitioner.enforce.boot.kinds.find_current_shipped_path", installation.get_shipped_path)

    return install_release


def test_units_option_rewrites_launcher_and_no_other_setting(tmp_path, rtpart, install_package):
    host, _ = make_partitioned_host(tmp_path)
    journal = read_journal(host)
    host.put_file("/proc/sys/vm/stat_interval", "7")
    install_package()
    assert rtpart("reconcile", "--units", system=host).code == 0
    assert host.read_bytes(LAUNCHER).decode() == PACKAGE_LAUNCHER
    states = {row.key: row.state for row in audit_host(host).settings}
    assert (states["unit:rtpart.service"], states["/proc/sys/vm/stat_interval"]) == ("ok", "drift")
    assert read_journal(host) == journal
    undo_plan(host)
    assert not host.exists(LAUNCHER)


def test_units_option_keeps_staged_generation(tmp_path, rtpart, install_package):
    host = ModelHost(tmp_path / "host")
    with pytest.raises(RebootPending):
        apply_plan(host, make_spec(), "spec.toml")
    journal = read_journal(host)
    install_package()
    assert rtpart("reconcile", "--units", system=host).code == 0
    assert (host.read_bytes(LAUNCHER).decode(), read_journal(host)) == (PACKAGE_LAUNCHER, journal)


def test_units_option_is_refused_without_plan(tmp_path, rtpart):
    result = rtpart("reconcile", "--units", "--json", system=ModelHost(tmp_path / "host"))
    assert (result.code, result.codes) == (2, ["not-applied"])


def test_superseded_process_reads_shipped_files_of_current_release(tmp_path, monkeypatch):
    for release in ("old", "new"):
        (tmp_path / release / "bin").mkdir(parents=True)
        (tmp_path / release / "unit").write_text(release)
    (tmp_path / "old/removed").write_text("old")
    (tmp_path / "python").symlink_to("new/bin/python3.15")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "old"))
    monkeypatch.setattr(installation, "PACKAGE_RELEASES", str(tmp_path))
    monkeypatch.setattr(installation, "PACKAGE_PYTHON", str(tmp_path / "python"))
    monkeypatch.setattr(installation, "get_shipped_path", lambda name: tmp_path / "old" / name)
    assert [installation.find_current_shipped_path(name).read_text() for name in ("unit", "removed")] == ["new", "old"]
