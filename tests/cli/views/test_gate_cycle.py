from tests.support.data import PROJECT
from tests.support.ports import PASSTHROUGH, make_port_arguments, make_shaped_stream
from tests.support.specs import write_spec

MACHINE = ("--machine", "core-i7-13800hre")


def extract_diagram(output):
    return output[output.index("nic.field on") : output.index("\nSettings")]


def test_plan_draws_gates_release_and_deadline_as_in_manual(rtpart):
    diagram = extract_diagram(rtpart("plan", PROJECT / "examples/tsn.toml", *MACHINE).out)
    assert f"```\n{diagram}```" in (PROJECT / "docs/tsn.md").read_text()
    bars = {line[2:21].strip(): line[23:73] for line in diagram.splitlines()}
    # A column is 5 us. The loop is released its deadline of 150 us, and 50 us for the host, before its window.
    assert bars["queue 1 plc"] == "#" * 9 + "." * 41
    assert bars["loop of plc"] == " " * 10 + "R" + "=" * 28 + "D" + " " * 10


def test_loop_without_ptp_is_drawn_without_release_time(rtpart, tmp_path):
    assert "released at any point" in extract_diagram(
        rtpart("plan", write_spec(tmp_path, **make_port_arguments()), *MACHINE).out
    )


def test_port_without_gates_lists_its_queues(rtpart, tmp_path):
    diagram = extract_diagram(
        rtpart("plan", write_spec(tmp_path, **make_port_arguments(streams=[make_shaped_stream()])), *MACHINE).out
    )
    assert diagram.splitlines()[1].split() == ["queue", "0", "plc", "shaped", "to", "20", "Mb/s"]


def test_out_writes_guest_queue_script_for_passthrough_port(rtpart, tmp_path):
    rtpart("plan", write_spec(tmp_path, **make_port_arguments(**PASSTHROUGH)), *MACHINE, "--out", tmp_path / "out")
    assert " taprio " in (tmp_path / "out/guest-plc.80-queues-field.sh").read_text()
