import subprocess
import sys
from pathlib import Path

from partitioner import __version__
from partitioner.enforce.audit import audit_host
from partitioner.enforce.boot import kinds as boot_kinds
from tests.support.hosts import make_partitioned_host


def test_launcher_runs_this_installation_with_empty_environment(tmp_path):
    host, _ = make_partitioned_host(tmp_path)
    done = subprocess.run(
        [host.resolve_path(boot_kinds.LAUNCHER), "--version"], env={}, capture_output=True, text=True, cwd="/"
    )
    assert __version__ in done.stdout


def test_audit_passes_under_another_name_of_same_interpreter(tmp_path, monkeypatch):
    host, _ = make_partitioned_host(tmp_path)
    for name in ("python", "python3"):
        monkeypatch.setattr(sys, "executable", str(Path(sys.executable).with_name(name)))
        assert audit_host(host).ok
