import subprocess
import sys

import msgspec

from partitioner.agent.client import Unpacker, pack_message, read_agent_status
from partitioner.agent.messages import AgentStatus, Event
from partitioner.system.host import System
from tests.support.agents import HELLO


def test_status_is_none_without_a_collector(tmp_path):
    assert read_agent_status(System(tmp_path), "plc") is None


def test_unpacker_decodes_messages_at_any_chunk_boundary():
    sent = [AgentStatus(connected=True, hello=HELLO), HELLO]
    unpacker = Unpacker(msgspec.msgpack.Decoder(Event))
    assert [event for byte in b"".join(map(pack_message, sent)) for event in unpacker.feed(bytes([byte]))] == sent


def test_collector_and_its_client_do_not_import_numpy():
    code = "import sys, partitioner.collector.daemon, partitioner.collector.unit; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
