"""Runs the shipped playbook against a machine that a test provides. Ansible is fetched into the cache."""

import os
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket

import msgspec

from partitioner.agent.client import open_socket_address
from partitioner.images import cache
from partitioner.images.tools import run_tool
from partitioner.system.paths import get_shipped_path
from tests.support.data import PROJECT

_PLAYBOOK_TIMEOUT_S = 900


def fetch_ansible():
    requirements = tomllib.loads((PROJECT / "pyproject.toml").read_text())["dependency-groups"]["ansible"]

    def install_ansible(directory):
        run_tool("fetching Ansible", [sys.executable, "-m", "pip", "install", f"--target={directory}", *requirements])

    return cache.obtain_entry(
        cache.locate_entry("ansible", [requirements, sys.version_info[:2]]), install_ansible, print
    )


@dataclass
class PlaybookResult:
    code: int
    out: str

    @property
    def changed(self):
        """The names of the tasks that reported a change."""
        tasks = re.findall(r"^TASK \[rtpart : (.*?)\] \*+\n(.*?)(?=^TASK|^PLAY RECAP)", self.out, re.M | re.S)
        return [name for name, output in tasks if re.search(r"^changed:", output, re.M)]


def run_playbook(ansible, directory, target, *options, **variables):
    """Run the playbook against `target`.

    It has `put_file(path, data)`, and `execute_command(command, stdin)`, which returns the exit code and both outputs.
    """
    (directory / "ansible.cfg").write_text("[defaults]\nnocows = true\n[connection]\npipelining = true\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")} | {
        "PYTHONPATH": str(ansible),
        "LC_ALL": "C.UTF-8",
        "ANSIBLE_HOME": str(directory / "home"),
        "ANSIBLE_CONFIG": str(directory / "ansible.cfg"),
        "ANSIBLE_CONNECTION_PLUGINS": str(Path(__file__).parent / "ansible_plugins"),
    }
    (directory / "bridge").unlink(missing_ok=True)
    with (
        socket(AF_UNIX) as listener,
        open_socket_address(directory / "bridge") as address,
        open(directory / "log", "w+") as log,
    ):
        listener.bind(address)
        listener.listen()
        listener.settimeout(0.1)
        # Ansible must never fall back to another connection, which could reach this machine.
        fixed = {
            "ansible_connection": "bridge",
            "ansible_host": address.replace("self", str(os.getpid())),
            "ansible_user": "root",
            "ansible_become": False,
            "ansible_remote_tmp": "/root/.ansible/tmp",
            "ansible_python_interpreter": "/usr/bin/python3",
        }
        extra = msgspec.json.encode(variables | fixed, enc_hook=str).decode()
        arguments = ["-i", "target,", "-e", extra, *options, get_shipped_path("host/ansible/playbook.yml")]
        command = ["timeout", str(_PLAYBOOK_TIMEOUT_S), sys.executable, "-m", "ansible", "playbook", *arguments]
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                while process.poll() is None:
                    _serve_one(listener, target)
            finally:
                process.terminate()
        log.seek(0)
        print(out := log.read())
    return PlaybookResult(process.returncode, out)


def _serve_one(listener, target):
    try:
        accepted = listener.accept()[0]
    except TimeoutError:
        return
    with Connection(accepted.detach()) as plugin:
        verb, *arguments = plugin.recv()
        plugin.send(getattr(target, verb)(*arguments))
