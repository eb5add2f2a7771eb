import pytest

from partitioner.collector import unit
from partitioner.model.finding import CannotRun, CheckFailed
from partitioner.system.host import System

UNIT = "rtpart-collector-plc.service"


class Systemd(System):
    def __init__(self, root, shown):
        super().__init__(root)
        self.shown, self.commands = shown, []

    def run_command(self, *argv, timeout=60):
        if self.shown is None:
            raise OSError("System has not been booted with systemd")
        if argv[0] == "systemd-run" and "ActiveState=activ" in self.shown:
            raise OSError(f"Unit {UNIT} was already loaded")
        if argv[1] == "stop":
            self.shown = "ActiveState=inactive\n"
        if argv[1] != "show":
            self.commands.append(argv)
        return self.shown


def start_and_list_commands(root, shown):
    system = Systemd(root, shown)
    if "ActiveState=active" in (shown or ""):
        system.save_file(f"/run/systemd/units/invocation:{UNIT}", b"")
    unit.start_collector(system, "plc", frozenset({0, 1, 8}))
    return system.commands


def test_collector_is_pinned_and_always_restarted(tmp_path):
    (command,) = start_and_list_commands(tmp_path, "CPUAffinity=\nActiveState=inactive\n")
    assert {f"--unit={UNIT}", "--property=CPUAffinity=0-1,8", "--property=Restart=always"} <= set(command)
    assert command[-4:] == ("-m", "partitioner", "collect", "plc")


def test_running_collector_is_left_alone_unless_its_cpus_change(tmp_path):
    assert start_and_list_commands(tmp_path, "CPUAffinity=0-1 8\nActiveState=active\n") == []
    stop, start = start_and_list_commands(tmp_path, "CPUAffinity=0\nActiveState=active\n")
    assert (stop, start[0]) == (("systemctl", "stop", UNIT), "systemd-run")


def test_collector_that_systemd_is_about_to_restart_is_left_alone(tmp_path):
    assert start_and_list_commands(tmp_path, "CPUAffinity=0-1 8\nActiveState=activating\n") == []


def test_without_systemd_a_collector_cannot_start(tmp_path):
    with pytest.raises(CannotRun, match="not been booted"):
        start_and_list_commands(tmp_path, None)


@pytest.mark.parametrize(("state", "commands"), [("inactive", []), ("active", [("systemctl", "stop", UNIT)])])
def test_only_a_running_collector_is_stopped(tmp_path, state, commands):
    system = Systemd(tmp_path, f"ActiveState={state}\n")
    unit.stop_collector(system, "plc")
    assert system.commands == commands


def test_unit_name_escapes_the_vm_name():
    assert unit.format_unit_name("a-b c@é") == r"rtpart-collector-a-b\x20c\x40\xc3\xa9.service"


def test_wait_for_agent_fails_with_no_data_after_the_timeout(tmp_path):
    with pytest.raises(CheckFailed) as failure:
        unit.wait_for_agent(System(tmp_path), "plc", 0)
    assert failure.value.findings[0].code == "no-data"
