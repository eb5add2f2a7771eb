from pathlib import Path

import pytest

from partitioner.experiment.design import load_experiment, parse_experiment
from partitioner.experiment.preflight import plan_arms
from partitioner.measure.request import LOADS
from partitioner.model.finding import Refused
from partitioner.model.units import KIB, MIB, MS, US
from tests.support.machines import make_machine
from tests.support.specs import make_best_effort_vm, make_document, make_realtime_vm

PLACEMENTS = ["bare-metal", "unpartitioned-vm", "partitioned-vm"]
SPEC = make_document({"plc": make_realtime_vm(loop={"period": "2ms", "deadline": "1ms"}), "hmi": make_best_effort_vm()})


def make_experiment(spec=SPEC, **keys):
    data = {"version": 1, "name": "test", "duration": "1s"} | ({"spec": spec} if spec else {})
    return parse_experiment(data | keys, Path("experiment.toml"))


def get_error_text(**keys):
    with pytest.raises(Refused) as raised:
        plan_arms(make_experiment(**keys), make_machine(8), None)
    return " ".join(f"{finding.message} {finding.remedy}" for finding in raised.value.findings)


def test_unpartitioned_vm_disables_every_feature_and_has_one_arm():
    arms = make_experiment(matrix={"placement": PLACEMENTS, "irq": ["on", "off"]}).arms
    assert [arm.name for arm in arms] == [
        "bare-metal, irq=on",
        "bare-metal, irq=off",
        "unpartitioned-vm, irq=off",
        "partitioned-vm, irq=on",
        "partitioned-vm, irq=off",
    ]
    assert set(arms[2].factors.values()) == {"unpartitioned-vm", "off"}
    assert [name for name, value in arms[4].factors.items() if value == "off"] == ["irq"]


def test_bare_metal_arm_uses_loop_of_spec():
    bare, _, vm = (arm.request for arm in make_experiment(matrix={"placement": PLACEMENTS}).arms)
    for request in (bare, vm):
        assert (request.period_ns, request.deadline_ns, request.working_set_bytes) == (2 * MS, MS, 0)


def test_period_factor_changes_spec_and_deadline():
    short, _ = make_experiment(matrix={"period": ["0.125 ms", "1ms"]}).arms
    assert (short.name, short.spec.vms["plc"].loop.period_ns, short.request.deadline_ns) == (
        "period=125us",
        125 * US,
        125 * US,
    )


def test_reads_all_covers_every_cache_line_of_working_set():
    (arm,) = make_experiment(None, matrix={"working_set": "256K", "span": "8MiB", "reads": "all"}).arms
    assert (arm.request.working_set_bytes, arm.request.span_bytes, arm.request.reads) == (256 * KIB, 8 * MIB, 4096)


def test_matrix_accepts_every_load_and_command():
    loads = ["none", *LOADS, {"name": "backup", "command": "tar c /srv"}]
    arms = make_experiment(matrix={"load": loads}).arms
    assert [arm.request.load for arm in arms] == [None, *LOADS, "command"]
    assert (arms[-1].name, arms[-1].request.load_command) == ("load=backup", "tar c /srv")


def test_order_has_every_arm_per_repeat_and_depends_only_on_seed():
    def list_order(**keys):
        return [(slot.repeat, slot.arm.name) for slot in make_experiment(None, **keys).order]

    loads = ["none", "cpu", "cache", "memory", "disk"]
    first = list_order(matrix={"load": loads}, seed=7)
    assert first == list_order(matrix={"load": loads[::-1]}, seed=7) != list_order(matrix={"load": loads}, seed=8)
    assert first == list_order(matrix={"load": loads}, seed=7, repeats=5)[:15]
    assert [repeat for repeat, _ in first] == [1] * 5 + [2] * 5 + [3] * 5
    assert len(set(first)) == 15
    assert [name for _, name in first[:5]] != [name for _, name in first[5:10]]


def test_variants_merge_into_spec_and_exclude_removes_combinations():
    variants = {"halt": {}, "poll": {"vm": {"plc": {"guest_idle": "poll"}}}}
    arms = make_experiment(
        variant=variants, matrix={"wake": ["sleep", "spin"]}, exclude=[{"variant": "poll", "wake": "spin"}]
    ).arms
    assert [(arm.name, arm.spec.vms["plc"].guest_idle) for arm in arms] == [
        ("halt, wake=sleep", "halt"),
        ("halt, wake=spin", "halt"),
        ("poll, wake=sleep", "poll"),
    ]


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ({"matrix": {"perod": "1ms"}}, "did you mean `period`"),
        ({"matrix": {"load": ["cpuu"]}}, "did you mean `cpu`"),
        ({"matrix": {"period": ["1ms", "1000us"]}}, "1ms is listed twice"),
        ({"matrix": {"period": "250"}}, "no unit"),
        ({"matrix": {"working_set": "1MiB", "span": "4KiB"}}, "`span` 4 KiB"),
        ({"duration": "1us"}, "`duration`"),
        ({"matrix": {"placement": PLACEMENTS, "load": "hmi-reboot"}}, "exclude"),
        ({"exclude": [{"placement": "bare-metal"}]}, "the matrix has no placement"),
        ({"spec": None, "matrix": {"placement": PLACEMENTS}}, "a VM needs a spec"),
        ({"matrix": {"cache": ["on", "off"]}}, "on and off are the same"),
        ({"variant": {name: {"vm": {"plc": {"cpus": name}}} for name in "56"}}, "CPU 5 in 5 and CPU 6 in 6"),
        (
            {"spec": make_document({"plc": make_realtime_vm()}), "matrix": {"load": "cpu"}},
            "nothing can run the cpu load",
        ),
        ({"matrix": {"wake": "own", "reads": 5}}, "only observed"),
        ({"matrix": {"wake": "own", "placement": PLACEMENTS}}, "add `task`"),
        ({"task": "./press"}, "no arm runs it"),
    ],
)
def test_invalid_or_misleading_experiment_is_refused(keys, expected_text):
    assert expected_text in get_error_text(**keys)


def test_load_accepts_bom_and_crlf(tmp_path):
    text = 'version = 1\nname = "a"\nduration = "1 s"\n[matrix]\nperiod = ["250 µs", "1MS"]\n'
    path = tmp_path / "a.toml"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [arm.name for arm in load_experiment(path).arms] == ["period=250us", "period=1ms"]
