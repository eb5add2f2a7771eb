"""The agent and the collector on a real virtio-serial channel, under systemd, while VMs and services restart."""

import json

import pytest

pytestmark = pytest.mark.lab

UNIT = "rtpart-collector-plc"


@pytest.fixture(scope="module")
def host(demo_host):
    demo_host.check_command("rtpart apply spec.toml")
    demo_host.check_command("rtpart up")
    return demo_host


def run_measure(host, out, options=""):
    code, text, err = host.run(
        f"rtpart measure --duration 1s --max-missed any --out {out} {options} --json", timeout=180
    )
    assert code == 0, text + err
    return json.loads(text)["runs"][0]


def start_long_run(host, out):
    host.check_command(
        f"systemd-run --quiet --unit={out} $(command -v rtpart) measure --duration 1h --period 50ms --out /root/{out}"
    )
    host.check_command(f"until [ -e {out}/run.json ]; do sleep 0.2; done")


def test_killed_measure_restores_planned_loop(host):
    start_long_run(host, "killed")
    host.check_command("systemctl kill --signal=KILL killed")
    run = run_measure(host, "after-kill", "--load memory --wake spin")
    assert run["loops"][0]["cycles"] + run["loops"][0]["skipped"] == 100
    assert run["conditions"]["load_proof"][0]["cpu_ns"] > 0
    assert run["conditions"]["agent"]["preempt_rt"]
    assert not run["representative"]


def test_killed_collector_ends_run_and_reconnects_to_same_agent(host):
    start_long_run(host, "cut")
    host.check_command(f"systemctl kill --signal=KILL {UNIT}")
    host.check_command("while systemctl -q is-active cut; do sleep 0.2; done")
    host.check_command("rtpart up")
    cut = json.loads(host.get("/root/cut/run.json"))
    assert cut["state"] == "incomplete"
    assert run_measure(host, "after-cut", "--load cache")["conditions"]["agent"]["boot_id"] == cut["agent"]["boot_id"]


def test_collector_reconnects_after_vm_restart(host):
    pid = host.check_command(f"systemctl show -P MainPID {UNIT}")
    host.check_command("virsh destroy plc")
    host.check_command("rtpart up")
    assert run_measure(host, "after-restart")["loops"][0]["cycles"] > 0
    assert host.check_command(f"systemctl show -P MainPID {UNIT}") == pid


def test_bare_metal_uses_plc_cpu_only_after_plc_stops(host):
    code, out, _ = host.run("rtpart measure --bare-metal --cpu 2 --out refused --json", timeout=120)
    assert (code, json.loads(out)["findings"][0]["code"]) == (2, "cpu-in-use")
    host.check_command("rtpart down")
    assert host.run(f"systemctl is-active {UNIT}", timeout=60)[1].strip() == "inactive"
    run = run_measure(host, "bare", "--bare-metal --cpu 2 --period 10ms")
    assert run["loops"][0]["cycles"] + run["loops"][0]["skipped"] == 100
