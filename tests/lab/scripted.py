"""A fake lab host, for tests of the scenario runner."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace

from partitioner.lab.vm import session
from partitioner.lab.vm.channel import Completed

SPEC = 'version = 1\n[vm.plc]\nrole = "realtime"\nmemory = "256MiB"\n'
HEAD = 'version = 1\nspec = "spec.toml"\n'
_PACKAGES = "Package: libvirt0\nVersion: 11.3.0-3\nPackage: linuxptp\nVersion: 4.2-1\n"


class ScriptedHost:
    """Each command consumes the next of `answers`: an exit code, a code and output, or an exception to raise."""

    hardware = SimpleNamespace(accelerator="emulation")

    def __init__(self, monkeypatch):
        self.answers, self.commands, self.boots, self.boot_failures, self.run_directory = [], [], [], [], None
        monkeypatch.setattr(session, "boot_host", self._boot)
        monkeypatch.setattr(session, "compute_image_key", repr)

    @contextmanager
    def _boot(self, spec, results, machine_config, **options):
        self.results = results
        self.boots.append(options)
        if self.boot_failures:
            (results / "host-console.log").write_bytes(b"\x1b[1mKernel panic\x00\xff ]]> <&\n")
            raise self.boot_failures.pop(0)
        yield self

    def run(self, command, timeout=None, on_out=None, on_err=None):
        self.commands.append(command)
        if not on_out:
            return Completed(0, "", "")
        if isinstance(answer := self.answers.pop(0), BaseException):
            on_out(b"half way\n")
            raise answer
        code, out = answer if isinstance(answer, tuple) else (answer, b"")
        on_out(out)
        return Completed(code, out.decode(errors="replace"), "")

    def check_command(self, command, timeout):
        return "6.12.0-rt\n"

    def get_directory(self, path, target):
        if path.startswith("/root"):
            shutil.copytree(self.run_directory, target)
        else:
            (target / "packages.txt").write_text(_PACKAGES)
