import json
import os
import shlex
import signal
import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from lxml import etree

from partitioner.images import cache
from partitioner.lab import doctor, runner
from partitioner.lab.image import root as image_root
from partitioner.lab.scenario.script import LINE_FILE
from partitioner.lab.vm import accelerator, guests
from partitioner.lab.vm.channel import Completed
from partitioner.machine.facts import Kvm
from partitioner.measure.session import _format_progress_line
from partitioner.model.finding import CannotRun, CheckFailed, make_error
from partitioner.system.host import System
from tests.lab.scripted import HEAD, SPEC, ScriptedHost
from tests.support.reports import write_repeat


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.toml").write_text(SPEC)


@pytest.fixture
def host(monkeypatch):
    return ScriptedHost(monkeypatch)


def fake_kvm_state(monkeypatch, state):
    for module in (accelerator, doctor):
        monkeypatch.setattr(module, "probe_machine", lambda _: SimpleNamespace(kvm=Kvm(state, "reason")))


def write_scenario(name, *steps):
    with open(name, "w") as file:
        file.write(HEAD + "".join(f"[[step]]\n{step}\n" for step in steps))
    return name


def read_junit_cases(path="out/junit.xml"):
    """Return the child elements of each test case, by its suite and name."""
    test_cases = etree.parse(path).iter("testcase")
    return {f"{case.get('classname')} {case.get('name')}": {child.tag: child for child in case} for case in test_cases}


def test_invalid_scenarios_are_all_refused_before_build(rtpart, tmp_path):
    valid, invalid_keys = write_scenario("good.toml", 'do = "up"'), write_scenario("keys.toml", 'do = "upp"')
    arguments = write_scenario(
        "arguments.toml", 'do = "up"\nargs = ["--timeout 5s"]', 'do = "up"\nargs = ["-x"]\nexit = 2'
    )
    (tmp_path / "spec.json").write_text('{"version": 7}')
    (tmp_path / "its-spec.toml").write_text(HEAD.replace(".toml", ".json") + '[[step]]\ndo = "up"')
    result = rtpart("lab", "run", valid, invalid_keys, arguments, "its-spec.toml", "--json")
    assert (result.code, result.codes[:3]) == (2, ["scenario-invalid", "scenario-invalid", "spec-invalid"])
    assert "--timeout 5s" in result.json["findings"][1]["message"]
    assert not cache.get_cache_directory().exists() and not (tmp_path / "lab-results").exists()


def test_failed_step_skips_rest_of_scenario_and_next_scenario_runs(rtpart, host, tmp_path):
    host.answers = [4, (1, b"\x1b[31mdrift\x1b[0m \x00\xff ]]> <&\n"), 0]
    first = write_scenario("a&b.toml", 'do = "apply"\nexit = 4', 'do = "audit"\nname = "<ü\\u0001>"', 'do = "up"')
    result = rtpart("lab", "run", first, write_scenario("next.toml", 'do = "up"'), "--out", "out", "--json")
    failed, passed = result.json["scenarios"]
    assert (result.code, result.json["ok"], failed["functional"], passed["functional"]) == (
        1,
        False,
        "failed",
        "passed",
    )
    assert [(step["verdict"], step["exit"]) for step in failed["steps"]] == [
        ("passed", 4),
        ("failed", 1),
        ("skipped", None),
    ]
    times = [step[key] for step in (failed["boot"], *failed["steps"][:2]) for key in ("started_s", "ended_s")]
    assert times[0] > 0 and times == sorted(times)
    assert (failed["versions"]["kernel"], failed["versions"]["libvirt"]) == ("6.12.0-rt", "11.3.0-3")
    assert json.loads((tmp_path / "out/result.json").read_bytes()) == result.json
    audit = read_junit_cases()["a&b 02 <ü\ufffd>"]
    assert audit["failure"].get("message") == "exit code: wanted 0, found 1"
    assert audit["system-out"].text == "drift \ufffd\ufffd ]]> <&\n"
    assert "skipped" in read_junit_cases()["a&b 03 up"]
    counts = etree.parse("out/junit.xml").getroot().attrib
    assert [counts[key] for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "0", "1"]
    assert sum("rtpart audit --json" in command for command in host.commands) == 1


def test_repeat_script_includes_overrides(rtpart, host, tmp_path):
    host.answers = [0, 0]
    name = write_scenario("it's.toml", 'do = "up"\nargs = ["a b", "$(id); \'x\'"]')
    result = rtpart("lab", "run", name, name, "--flavour", "debian-12", "--kernel", "generic", "--out", "out")
    assert (result.code, host.boots[0]["software"]) == (0, image_root.Software("debian-12", "generic"))
    assert shlex.split(host.commands[0]) == ["rtpart", "up", "a b", "$(id); 'x'"]
    directory = tmp_path / "out/it's-2"
    assert ((directory / "spec.toml").read_text(), (directory / "scenario.toml").read_text()[: len(HEAD)]) == (
        SPEC,
        HEAD,
    )
    arguments = shlex.split((directory / "repeat.sh").read_text().splitlines()[-1])
    assert arguments == ["rtpart", "lab", "run", name, "--flavour=debian-12", "--kernel=generic"]
    key = rtpart("lab", "key", name, "--flavour", "debian-12", "--kernel", "generic").out
    assert f"cache key {key}" in result.err and key != rtpart("lab", "key", name).out
    assert not cache.get_cache_directory().exists()


def test_failed_boot_is_error_with_console_log(rtpart, host):
    host.boot_failures = [CannotRun(make_error("lab-boot-failed", "it did not come up", "see the logs"))]
    assert rtpart("lab", "run", write_scenario("a.toml", 'do = "up"'), "--out", "out").code == 3
    assert read_junit_cases()["a 00 boot"]["error"].get("type") == "lab-boot-failed"
    assert "Kernel panic" in read_junit_cases()["a 00 boot"]["system-out"].text
    assert "skipped" in read_junit_cases()["a 01 up"]


def test_cancelled_job_writes_results(rtpart, host, monkeypatch):
    def send_sigterm(*arguments):
        monkeypatch.setattr(host, "run", original_run)
        arguments[2](b"half way\n")
        os.kill(os.getpid(), signal.SIGTERM)

    original_run = host.run
    monkeypatch.setattr(host, "run", send_sigterm)
    result = rtpart(
        "lab", "run", write_scenario("a.toml", 'do = "up"', 'do = "down"'), "a.toml", "--out", "out", "--json"
    )
    assert (result.code, [scenario["functional"] for scenario in result.json["scenarios"]]) == (
        130,
        ["interrupted", "skipped"],
    )
    assert (read_junit_cases()["a 01 up"]["error"].get("type"), read_junit_cases()["a 01 up"]["system-out"].text) == (
        "interrupted",
        "half way\n",
    )
    assert result.json["scenarios"][0]["versions"]["kernel"] and result.json["scenarios"][0]["steps"][0]["ended_s"]


def test_timed_out_step_fails_even_when_finding_is_expected(rtpart, host, tmp_path):
    host.answers = [CheckFailed(make_error("lab-timeout", "too long", "see the logs"))]
    result = rtpart(
        "lab", "run", write_scenario("a.toml", 'do = "up"\nfinding = "lab-timeout"'), "--out", "out", "--json"
    )
    assert (result.code, result.codes, result.json["scenarios"][0]["steps"][0]["exit"]) == (1, ["lab-timeout"], None)
    assert (tmp_path / "out/a/01-up.log").read_text() == "half way\n"


def test_implicit_json_output_goes_only_to_log(rtpart, host, tmp_path):
    host.answers = [(0, b'{"findings": []}')]
    result = rtpart("lab", "run", write_scenario("a.toml", 'do = "audit"\nno_finding = "drift"'), "--out", "out")
    assert (result.code, host.commands[0], "findings" in result.out) == (0, "rtpart audit --json", False)
    assert (tmp_path / "out/a/01-audit.log").read_text() == '{"findings": []}'


def test_step_is_retried_only_with_within(rtpart, host, monkeypatch):
    monkeypatch.setattr("partitioner.lab.runner._AGAIN_S", 0)
    host.answers = [1, 1, 0, 1, 0]
    result = rtpart("lab", "run", write_scenario("a.toml", 'do = "audit"\nwithin = "1h"', 'do = "audit"'), "--json")
    assert ([step["verdict"] for step in result.json["scenarios"][0]["steps"]], host.answers) == (
        ["passed", "failed"],
        [0],
    )


def test_timing_limit_is_reported_separately_under_emulation(rtpart, host, tmp_path):
    write_repeat(tmp_path, "run", 1, 9000)
    host.run_directory = tmp_path / "run-1"
    # After a million cycles, the first sample must lie long before the end of the step.
    line = _format_progress_line(SimpleNamespace(loops=[SimpleNamespace(cycles=1_000_001, missed=0)]), 1, 2)
    host.answers = [(0, line.encode())]
    name = write_scenario("a.toml", 'do = "measure"\nlimits = { min_cycles = 200, max_wakeup = "1us" }')
    result = rtpart("lab", "run", name, "--out", "out", "--json")
    (scenario,) = result.json["scenarios"]
    assert (result.code, scenario["functional"], scenario["timing"]) == (0, "passed", "not-judged")
    assert host.commands[0] == "rtpart measure --out /root/01-measure --max-missed any"
    message = read_junit_cases()["a.timing 01 latest wake-up"]["skipped"].get("message")
    assert message == "not judged under emulation: wanted at most 1 us, found 90 us"
    (step,) = scenario["steps"]
    periods_s = json.loads((host.run_directory / "run.json").read_bytes())["loop"]["period_ns"] / 1000
    assert step["started_s"] - 0.01 <= step["first_sample_s"] + periods_s <= step["ended_s"] + 0.01


def test_require_kvm_fails_before_build_when_kvm_is_absent(rtpart, tmp_path, monkeypatch):
    fake_kvm_state(monkeypatch, "absent")
    result = rtpart("lab", "run", "demo", "--require", "kvm", "--json")
    assert (result.code, result.codes) == (3, ["kvm-absent"])
    assert not cache.get_cache_directory().exists() and not (tmp_path / "lab-results").exists()


def test_shell_is_refused_without_terminal(rtpart):
    assert rtpart("lab", "shell", "--json").codes == ["no-terminal"]


def test_doctor_names_each_missing_package(rtpart, monkeypatch):
    fake_kvm_state(monkeypatch, "absent")
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    result = rtpart("lab", "doctor", "--json")
    assert (result.code, result.json["image_built"]) == (3, False)
    missing = {
        finding["remedy"].split()[-1] for finding in result.json["findings"] if finding["code"] == "tool-missing"
    }
    assert missing >= {"mmdebstrap", "tar", "util-linux", "uidmap"}


@pytest.mark.parametrize(
    ("state", "remedy"), [("absent", "load kvm_"), ("denied", "usermod"), ("unusable", "nested=1")]
)
def test_doctor_explains_unavailable_kvm(rtpart, monkeypatch, state, remedy):
    fake_kvm_state(monkeypatch, state)
    default, required = (rtpart("lab", "doctor", "--json", *options) for options in ([], ["--require", "kvm"]))
    finding = default.json["findings"][-1]
    assert (default.json["kvm"], finding["code"], finding["severity"]) == (state, f"kvm-{state}", "note")
    assert remedy in finding["remedy"]
    assert (required.code, required.json["findings"][-1]["severity"]) == (3, "error")


def test_kvm_is_unusable_after_failed_probe(rtpart, monkeypatch, tmp_path):
    fake_kvm_state(monkeypatch, "usable")
    monkeypatch.setattr(accelerator, "run_trial", lambda *_: "it hung")
    assert rtpart("lab", "doctor", "--json").json["kvm"] == "usable"
    accelerator.select_accelerator("auto", System(tmp_path / "empty-root"), image_root.locate_image(), tmp_path, print)
    assert rtpart("lab", "run", "demo", "--require", "kvm", "--json").codes == ["kvm-unusable"]


def test_clean_removes_killed_job_directory_and_images_only_on_request(rtpart):
    cached_image = cache.obtain_entry(cache.locate_entry("host", 1), lambda _: None, print)
    with cache.open_scratch_directory() as running:
        (killed := running.with_name("killed")).mkdir()
        assert rtpart("lab", "clean", "--json").json == {"removed": [str(killed)]}
        assert rtpart("lab", "clean", "--images", "--json").codes == ["lab-in-use"]
        assert running.is_dir() and cached_image.is_dir()
    assert rtpart("lab", "clean", "--images", "--json").json == {"removed": [str(cached_image)]}
    assert not cached_image.exists()


def test_script_fails_at_first_failing_command(rtpart, host, monkeypatch):
    def run_locally(command, timeout=None, on_out=None, on_err=None):
        command = command.replace(LINE_FILE, "line")
        process = subprocess.run(["sh", "-c", command if on_out else "true"], capture_output=True, text=True)
        return Completed(process.returncode, process.stdout, process.stderr)

    monkeypatch.setattr(host, "run", run_locally)
    step = 'do = "run"\ncommand = "# a check\\ntest -e /nonexistent\\necho done"\nexit = 1\nno_output = "done"'
    assert rtpart("lab", "run", write_scenario("case.toml", step)).code == 0


@pytest.mark.parametrize(("within", "code"), [("", 1), ('within = "1min"', 0)])
def test_within_retries_until_guest_is_running(rtpart, host, monkeypatch, within, code):
    answers = [CheckFailed(make_error("guest-not-running", "plc is off", "wait")), Completed(0, "", "")]
    monkeypatch.setattr(guests, "run_command", Mock(side_effect=answers))
    monkeypatch.setattr(runner, "_AGAIN_S", 0)
    assert (
        rtpart("lab", "run", write_scenario("case.toml", f'do = "run"\nvm = "plc"\ncommand = "true"\n{within}')).code
        == code
    )


def test_host_kernel_arguments_persist_across_reboot_and_change_cache_key(rtpart, host, tmp_path):
    host.shut_down, host.power_on = Mock(), Mock()
    name = write_scenario("case.toml", 'do = "reboot"\nplanned = false\nkernel_args = ["b"]')
    before = rtpart("lab", "key", name).out
    (tmp_path / name).write_text((tmp_path / name).read_text() + '[host]\nkernel_args = ["a"]\n')
    assert rtpart("lab", "run", name).code == 0
    host.power_on.assert_called_once_with(["a", "b"])
    assert rtpart("lab", "key", name).out != before


def test_failure_names_failing_line_of_script_in_junit_and_log(rtpart, host, tmp_path, monkeypatch):
    def run_locally(command, timeout=None, on_out=None, on_err=None):
        is_script = on_out or LINE_FILE in command
        command = command.replace(LINE_FILE, str(tmp_path / "line")) if is_script else "true"
        process = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
        return Completed(process.returncode, process.stdout, process.stderr)

    monkeypatch.setattr(host, "run", run_locally)
    step = 'do = "run"\nname = "x"\ncommand = "mkdir logs\\n\\ntouch logs/a\\ntest -e logs/b\\ntouch logs/c"'
    assert rtpart("lab", "run", write_scenario("a.toml", step), "--out", "out").code == 1
    assert (
        read_junit_cases()["a 01 x"]["failure"].get("message") == "exit code: wanted 0, found 1; line 4: test -e logs/b"
    )
    assert "line 4: test -e logs/b" in (tmp_path / "out/a/01-run.log").read_text()


def test_guest_script_that_times_out_logs_its_output(rtpart, host, tmp_path, monkeypatch):
    answers = [guests._Response(("lab-timeout", "too long"), out=b"started\n"), guests._Response(out=b"2\n")]
    monkeypatch.setattr(guests, "_send_request", Mock(side_effect=answers))
    step = 'do = "run"\nvm = "plc"\ncommand = "echo started\\nsleep 600"\ntimeout = "2s"'
    result = rtpart("lab", "run", write_scenario("a.toml", step), "--out", "out", "--json")
    assert "did not end within 2 s; line 2: sleep 600" in result.json["findings"][0]["message"]
    assert (tmp_path / "out/a/01-run.log").read_text().startswith("started\n")


def test_get_collects_file_after_failed_step(rtpart, host, tmp_path, monkeypatch):
    host.answers = [1]
    monkeypatch.setattr(guests, "get_file", lambda _, vm, path, timeout: f"{vm}:{path}".encode())
    name = write_scenario("a.toml", 'do = "up"', 'do = "audit"', 'do = "get"\nvm = "plc"\nfrom = "/var/log/a b.log"')
    result = rtpart("lab", "run", name, "--out", "out", "--json")
    (scenario,) = result.json["scenarios"]
    assert (result.code, scenario["functional"]) == (1, "failed")
    assert [step["verdict"] for step in scenario["steps"]] == ["failed", "skipped", "passed"]
    assert (tmp_path / "out/a/03-get/a b.log").read_text() == "plc:/var/log/a b.log"


EXPERIMENT = 'version = 1\nname = "loads"\nspec = "./spec.toml"\nduration = "2s"\n'
EXPERIMENT_STEP = 'do = "experiment"\nfile = "loads.toml"'


@pytest.mark.parametrize(("answer", "code"), [(0, 0), (CheckFailed(make_error("lab-timeout", "too long", "wait")), 1)])
def test_experiment_step_uses_hosts_spec_and_collects_directory(rtpart, host, tmp_path, answer, code):
    (tmp_path / "loads.toml").write_text(EXPERIMENT)
    host.put, host.answers, host.run_directory = Mock(), [answer], tmp_path / "remote"
    write_repeat(tmp_path / "remote", "run", 1, 9000)
    assert rtpart("lab", "run", write_scenario("a.toml", EXPERIMENT_STEP), "--out", "out").code == code
    path, document = host.put.call_args.args
    assert json.loads(document)["spec"] == "/root/spec.toml"
    assert host.commands[0] == f"rtpart experiment {path} --out /root/experiment-loads"
    assert (tmp_path / "out/a/01-experiment/run-1/run.json").is_file()


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (EXPERIMENT.replace("./spec", "other"), "its spec is other.toml"),
        (EXPERIMENT.replace("2s", "1h"), "the runs alone last 3 h"),
        (EXPERIMENT + "repeat = 2", "repeat: unknown key"),
        (EXPERIMENT + 'matrix.period = "1ns"', "out of range"),
    ],
)
def test_invalid_experiment_is_refused_before_boot(rtpart, host, tmp_path, experiment, message):
    (tmp_path / "loads.toml").write_text(experiment)
    result = rtpart("lab", "run", write_scenario("a.toml", EXPERIMENT_STEP))
    assert (result.code, host.boots) == (2, [])
    assert message in result.err


@pytest.mark.parametrize(
    ("spec", "code", "host_key"),
    [
        (SPEC + "cores = 4", "not-enough-cores", "cpus = 8"),
        (SPEC + "cpus = 7", "cpulist-invalid", "cpus = 8"),
        (SPEC.replace("256MiB", "4GiB"), "host-memory-starved", 'memory = "8GiB"'),
    ],
)
def test_spec_that_exceeds_lab_host_is_refused_before_boot(rtpart, host, tmp_path, spec, code, host_key):
    (tmp_path / "spec.toml").write_text(spec)
    result = rtpart("lab", "run", write_scenario("a.toml", 'do = "up"'), "--json")
    assert (result.code, set(result.codes), host.boots) == (2, {code}, [])
    for key in (host_key, "planned = false"):
        assert rtpart("lab", "key", write_scenario("a.toml", f'do = "up"\n[host]\n{key}')).code == 0
