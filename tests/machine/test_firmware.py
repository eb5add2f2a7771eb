import pytest
from msgspec.structs import replace

from partitioner.machine.firmware import build_firmware_checklist
from partitioner.machine.probe import probe_machine
from partitioner.system.host import System
from tests.support.data import needs_data
from tests.support.machines import build_example_machines, make_machine, unpack_capture, write_tree
from tests.support.processor import make_tcc_machine, make_tuned_host
from tests.support.specs import make_spec


def get_states(machine):
    return {line.setting: line.state for line in build_firmware_checklist(machine)}


def probe_board_states(root, port, aspm, ptm, slots, bus="00"):
    system = System(write_tree(make_tcc_machine(idle={"C1_ACPI": 1}), root))
    config = bytearray(4096)
    config[0x34], config[0x40:0x42], config[0xA0], config[0xB0] = 0x40, b"\x01\xa0", 0x10, aspm
    config[0x100:0x104], config[0x1F0:0x1F4], config[0x1F8] = b"\x01\x00\x02\x1f", b"\x1f\x00\x01\x00", ptm
    device = f"devices/pci0000:{bus}/0000:{bus}:{port}.0/0000:03:00.0/net/enp3s0"
    system.save_file(f"/sys/{device}/device/config", bytes(config))
    system.resolve_path("/sys/class/net").mkdir(parents=True)
    system.resolve_path("/sys/class/net/enp3s0").symlink_to(f"../../{device}")
    for number, (locator, size) in enumerate(slots.items()):
        entry = bytes([17, 0x12, *[0] * 10, 0, size, 0, 0, 1, 2]) + f"{locator}\0BANK 0\0\0".encode()
        system.save_file(f"/sys/firmware/dmi/entries/17-{number}/raw", entry)
    return get_states(probe_machine(system))


VISIBLE_SETTINGS = ("PCIe ASPM and L1 substates", "PCIe PTM", "Memory channels", "NIC slot")


def test_checklist_passes_board_in_tcc_mode(tmp_path):
    slots = {"Controller0-ChannelA-DIMM0": 32, "Controller0-ChannelA-DIMM1": 0, "Controller1-ChannelA-DIMM0": 32}
    found = probe_board_states(tmp_path, "06", 0, 1, slots)
    assert {
        found[name] for name in (*VISIBLE_SETTINGS, "C-states", "Hyper-Threading (SMT)", "Speed Shift (HWP)", "Turbo")
    } == {"seen-right"}
    assert found["HWP Autonomous EPP Grouping"] == "not-visible"


def test_checklist_fails_board_with_default_firmware_settings(tmp_path):
    found = probe_board_states(tmp_path, "1c", 2, 0, {"DIMM_A1": 32, "DIMM_A2": 32, "DIMM_B1": 0})
    assert {found[name] for name in VISIBLE_SETTINGS} == {"seen-wrong"}


def test_memory_channels_are_not_visible_without_channel_names(tmp_path):
    assert probe_board_states(tmp_path, "1c", 0, 0, {"DIMM 0": 32, "DIMM 1": 0})["Memory channels"] == "not-visible"


def test_checklist_lines_depend_on_family():
    old, atom = get_states(make_tcc_machine("i7-1185GRE")), get_states(build_example_machines()["atom-x7425e"])
    assert (old["Speed Shift (HWP)"], atom["Speed Shift (HWP)"]) == ("seen-wrong", "seen-right")
    assert "WRC" in old
    assert not {"WRC", "Hyper-Threading (SMT)", "PCIe clock gating"} & atom.keys()


def test_checklist_is_not_visible_in_virtual_machine():
    assert set(get_states(replace(make_tcc_machine(), virtual=True)).values()) == {"not-visible"}


@needs_data
@pytest.mark.parametrize("name", ["tigerlake-i7-1165g7", "pm-raptorlake-i5-1340p"])
def test_real_laptops_have_smt_and_deep_idle_states(name):
    found = get_states(probe_machine(System(unpack_capture(name))))
    assert (found["C-states"], found["Hyper-Threading (SMT)"], found["PCIe PTM"]) == (
        "seen-wrong",
        "seen-wrong",
        "not-visible",
    )


def test_checklist_is_shown_and_does_not_fail_audit(rtpart, tmp_path):
    host, _ = make_tuned_host(tmp_path, make_spec(), make_tcc_machine(machine=make_machine(4, smt=True)))
    for command in ("inspect", "audit"):
        text, data = rtpart(command, system=host), rtpart(command, "--json", system=host).json
        assert (text.code, "seen-wrong   Hyper-Threading (SMT): expected off; found on" in text.out) == (0, True)
        assert {line["state"] for line in data["firmware"]} == {"seen-right", "seen-wrong", "not-visible"}


@pytest.mark.parametrize(
    ("bus", "device", "expected_state"),
    [("00", "01", "seen-right"), ("00", "0f", "seen-wrong"), ("16", "08", "seen-right"), ("80", "1c", "seen-wrong")],
)
def test_nic_slot_distinguishes_server_chipset_ports_from_cpu_ports(tmp_path, bus, device, expected_state):
    assert probe_board_states(tmp_path, device, 0, 0, {}, bus)["NIC slot"] == expected_state


@pytest.mark.parametrize(
    ("default_status", "disable", "is_usable", "expected_state", "expected_text"),
    [
        ("disabled", 1, False, "seen-right", "none deeper than C1"),
        ("disabled", 0, True, "seen-right", "off in the firmware, but enabled in sysfs: C6"),
        ("enabled", 1, False, "seen-wrong", "on: C6"),
        ("enabled", 0, True, "seen-wrong", "on: C6"),
    ],
)
def test_c_state_line_follows_firmware_default_and_idle_states_follow_sysfs(
    tmp_path, default_status, disable, is_usable, expected_state, expected_text
):
    state = (
        write_tree(make_tcc_machine(idle={"C1": 1, "C6": 170}), tmp_path) / "sys/devices/system/cpu/cpu0/cpuidle/state2"
    )
    (state / "default_status").write_text(default_status)
    (state / "disable").write_text(str(disable))
    probed = probe_machine(System(tmp_path))
    line = build_firmware_checklist(probed)[0]
    assert ("C6" in probed.board.idle_states, line.state, line.found) == (is_usable, expected_state, expected_text)
