"""An Ansible connection to the target that a test serves on a socket. It runs nothing on this machine."""

from multiprocessing.connection import Client
from pathlib import Path

from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: bridge
short_description: Hands commands and files to a test
description: The test decides what they do.
author: rtpart
extends_documentation_fragment: [connection_pipelining]
"""


class Connection(ConnectionBase):
    transport = "bridge"
    has_pipelining = True

    def _connect(self):
        self._connected = True
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        return self._send_request("execute_command", cmd, in_data or b"")

    def put_file(self, in_path, out_path):
        self._send_request("put_file", out_path, Path(in_path).read_bytes())

    def fetch_file(self, in_path, out_path):
        raise AssertionError("the role fetches no file")

    def close(self):
        self._connected = False

    def _send_request(self, *request):
        # Ansible uses str subclasses that the other end cannot import.
        plain = [part if isinstance(part, bytes) else part.encode().decode() for part in request]
        with Client(self._play_context.remote_addr.encode().decode(), "AF_UNIX") as test:
            test.send(plain)
            return test.recv()
