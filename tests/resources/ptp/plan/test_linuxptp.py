"""The slow tests run this machine's linuxptp on a veth pair. It runs free, and lacks the right to touch a clock."""

import subprocess
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from partitioner.resources.ptp.kinds.ptp import query_ptp4l
from partitioner.resources.ptp.plan import linuxptp
from partitioner.resources.ptp.settings import PtpPort
from partitioner.system.host import System
from tests.support.agents import wait_for_value
from tests.support.namespaces import create_veth_pair, needs_namespaces, run_in_background
from tests.support.ports import make_port_arguments, make_stream, plan_port
from tests.support.specs import make_spec


def parse_ptp(**keys):
    return make_spec(**make_port_arguments(ptp=keys)).nics["field"].ptp


def render_options(ptp, **keys):
    text = linuxptp.render_configuration("field", ptp, plan_port(**keys).nics["field"].schedule)
    return dict(line.split(" ", 1) for line in text.splitlines()[1:])


class Beside(System):
    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix

    def exists(self, path):
        return subprocess.run([*self.prefix, "test", "-e", path]).returncode == 0

    def run_command(self, *argv, timeout=60):
        return super().run_command(*self.prefix, *argv, timeout=timeout)


def test_ptp_has_a_dedicated_queue_and_a_timestamp_timeout_above_the_longest_closed_gate():
    rendered = render_options(parse_ptp(), streams=[make_stream(period="100ms", window="60ms")])
    assert rendered["socket_priority"] == "10"
    assert int(rendered["tx_timestamp_timeout"]) > 60


def test_users_option_replaces_the_profiles():
    assert render_options(parse_ptp(options={"logSyncInterval": -5}))["logSyncInterval"] == "-5"


@pytest.mark.parametrize(
    "keys",
    [
        {"profile": "iec61850-9-3"},
        {"profile": "default", "options": {"delay_mechanism": "P2P"}},
        {
            "profile": "default",
            "options": {"delay_mechanism": "P2P", "transportSpecific": 0, "network_transport": "L2"},
        },
    ],
)
def test_ieee_1588_runs_with_peer_delay_on_layer_2(keys):
    configuration = render_options(parse_ptp(**keys))
    assert (configuration["delay_mechanism"], configuration["network_transport"]) == ("P2P", "L2")
    assert int(configuration.get("transportSpecific", "0"), 0) == 0
    assert not {"ptp_dst_mac", "follow_up_info"} & set(configuration)


@pytest.mark.slow
def test_lock_wait_script_executes_its_arguments_only_in_the_slave_state(tmp_path):
    (tmp_path / "pmc").write_text(
        '#!/bin/sh\n[ -e polled ] && state=SLAVE || state=UNCALIBRATED\necho $state >>polled; echo "portState $state"\n'
    )
    (tmp_path / "pmc").chmod(0o755)
    command = ["sh", "-c", linuxptp.make_lock_wait_script("field", parse_ptp()), "sh", "cat", "polled"]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, timeout=30)
    assert output.split() == [b"UNCALIBRATED", b"SLAVE"]


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize("profile", ["gptp", "default", "iec61850-9-3"])
def test_client_finds_the_grandmaster_and_receives_its_timescale(tmp_path, profile):
    quick = {"logAnnounceInterval": -2, "announceReceiptTimeout": 8, "logMinPdelayReqInterval": -2}
    schedule = plan_port().nics["field"].schedule
    ports = {}
    with create_veth_pair() as prefix, ExitStack() as daemons:
        for name, role in (("far", "grandmaster"), ("near", "client")):
            ptp = parse_ptp(
                profile=profile, role=role, timestamps="software", domain=3, tolerance="400ms", options=quick
            )
            (tmp_path / name).write_text(linuxptp.render_configuration(name, ptp, schedule))
            command = ["ptp4l", "-f", tmp_path / name, "-i", name, "--first_step_threshold=0", "--free_running=1", "-q"]
            daemons.enter_context(run_in_background(*prefix, *command))
            ports[name] = PtpPort(name, name, ptp)
        system = Beside(prefix)

        def wait_for_fields(name, **fields):
            return wait_for_value(lambda: fields.items() <= (query_ptp4l(system, ports[name]) or {}).items())

        assert wait_for_fields("far", portState="MASTER")
        announcement = linuxptp.make_grandmaster_request(
            replace(ports["far"].ptp, timestamps="hardware", utc_offset_s=38)
        )
        wait_for_value(
            lambda: "RESPONSE" in system.run_command(*linuxptp.make_pmc_command("far", ports["far"].ptp), announcement)
        )
        assert wait_for_fields("near", portState="UNCALIBRATED", asCapable="1", gmPresent="true")
        assert wait_for_fields(
            "near", currentUtcOffset="38", currentUtcOffsetValid="1", timeTraceable="1", ptpTimescale="1"
        )


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize("role", ["client", "grandmaster"])
def test_phc2sys_takes_every_argument_and_stops_only_at_the_missing_clock(role):
    command = [
        *linuxptp.make_phc2sys_command("near", parse_ptp(role=role)),
        "-u",
        "64",
        "--first_step_threshold=0",
        "-m",
        "-q",
    ]
    with create_veth_pair() as prefix:
        done = subprocess.run([*prefix, *command], capture_output=True, text=True, timeout=30)
    assert "does not have a PHC" in done.stdout + done.stderr
