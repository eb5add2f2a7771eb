"""The real role and the real rtpart on the kernel model. Ansible's modules are modelled, and none of them runs."""

import ast
import hashlib
import json
import re

import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.journal import read_latest_plan
from tests.support import ansible
from tests.support.clocks import make_timed_host
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec, write_spec

pytestmark = pytest.mark.slow

ASK, APPLY, SPEC = "Ask what the spec would change", "Apply the spec", "/etc/rtpart/spec.json"
COPY, COMPARE, INSTALL = "Copy the package", "Compare the package with the installed one", "Install the package"
PACKAGE, PIP_COMMAND = "/var/cache/rtpart.deb", "/usr/local/bin/rtpart"


class ModelTarget:
    def __init__(self, host, rtpart):
        self.host, self.rtpart = host, rtpart
        self.installed_package, self.uploads, self.takes_arguments = None, {}, True

    def put_file(self, path, data):
        self.uploads[path] = data

    def execute_command(self, command, stdin):
        if stdin:
            name, parameters = re.search(
                r"^ansible_module='.*?(\w+)',$.*^params=(.*?),$", stdin.decode(), re.M | re.S
            ).groups()
            arguments = json.loads(ast.literal_eval(parameters))["ANSIBLE_MODULE_ARGS"]
            return (
                0,
                json.dumps(getattr(self, f"_run_{name}")(arguments, arguments["_ansible_check_mode"])).encode(),
                b"",
            )
        if "shutdown" in command:
            self.host.boot_kernel(read_latest_plan(self.host).kernel_args if self.takes_arguments else ())
        directory = re.search(r"echo (ansible-tmp-[\d.-]+)=", command)
        return (
            0,
            f"{directory[1]}=/tmp/{directory[1]}".encode() if directory else self.host.read_boot_id().encode(),
            b"",
        )

    def _run_stat(self, arguments, check):
        data = self.host.read_bytes(arguments["path"])
        return {"stat": {"exists": data is not None, "isdir": False, "checksum": hashlib.sha1(data or b"").hexdigest()}}

    def _run_copy(self, arguments, check):
        self.host.save_file(arguments["dest"], self.uploads[arguments["src"]])
        return {"changed": True}

    def _run_file(self, arguments, check):
        if arguments["state"] == "absent" and self.host.exists(arguments["path"]):
            if not check:
                self.host.remove_file(arguments["path"])
            return {"changed": True}
        if arguments["state"] != "directory" or self.host.exists(arguments["path"]):
            return {"changed": False}
        if not check:
            self.host.resolve_path(arguments["path"]).mkdir(parents=True)
        return {"changed": True}

    def _run_setup(self, arguments, check):
        facts = {"distribution": "Debian", "distribution_version": "13", "os_family": "Debian"}
        return {"ansible_facts": {f"ansible_{name}": value for name, value in facts.items()}}

    def _run_find(self, arguments, check):
        return {"files": [{"path": "/sbin/shutdown"}]}

    def _run_command(self, arguments, check):
        if check:
            return {"skipped": True}
        if not arguments.get("argv"):
            # The comparison of the packages. tests/integration/test_fleet.py runs it with dpkg.
            return {"rc": int(not self.installed_package or self.installed_package != self.host.read_bytes(PACKAGE))}
        if arguments["argv"][0] == "apt-get":
            self.installed_package = self.host.read_bytes(arguments["argv"][-1])
            return {"rc": 0}
        self.host.put_file("/dev/stdin", arguments.get("stdin") or "")
        argv = (
            self.host.resolve_path(argument) if argument.startswith("/") else argument
            for argument in arguments["argv"][1:]
        )
        done = self.rtpart(*argv, system=self.host)
        return {"rc": done.code, "stdout": done.out, "failed": done.code != 0, "changed": True}


@pytest.fixture(scope="module")
def tools():
    return ansible.fetch_ansible()


@pytest.fixture
def target(tmp_path, rtpart):
    return ModelTarget(ModelHost(tmp_path / "host"), rtpart)


@pytest.fixture
def run_role(tools, tmp_path, target):
    (tmp_path / "rtpart [1].deb").write_text("first build")

    def run_playbook(*options, vms=None, nic=None, **variables):
        saved = write_spec(tmp_path, vms, name="{{ µ }}", nic=nic or {})
        paths = {"rtpart_package": tmp_path / "rtpart [1].deb", "rtpart_spec": saved}
        return ansible.run_playbook(tools, tmp_path, target, *options, **paths | variables)

    return run_playbook


def test_role_reboots_new_machine_only_if_allowed_and_is_then_idempotent(run_role, target):
    before = target.host.capture_state()
    checked = run_role("--check")
    assert (checked.code, checked.changed) == (0, [COPY, COMPARE])
    assert (target.installed_package, target.host.capture_state()) == (None, before)
    staged = run_role()
    assert (staged.code, staged.changed[-1], target.host.boots) == (2, APPLY, 1)
    assert "set rtpart_reboot to true" in staged.out
    checked = run_role("--check", rtpart_reboot=True)
    assert (checked.code, checked.changed, target.host.boots) == (0, ["Reboot"], 1)
    done = run_role(rtpart_reboot=True)
    assert (done.code, done.changed, target.host.boots) == (0, ["Reboot", "Apply the spec after the reboot"], 2)
    again = run_role(rtpart_reboot=True)
    assert (again.code, again.changed, target.host.boots) == (0, [], 2)


def test_role_fails_after_one_reboot_if_kernel_arguments_are_unchanged(run_role, target):
    target.takes_arguments = False
    assert (run_role(rtpart_reboot=True).code, target.host.boots) == (2, 2)


def test_role_repairs_drift_keeps_spec_on_refusal_and_fails_with_audit(run_role, target, tmp_path):
    host = boot_for_spec(target.host, make_spec())
    host.put_file(PIP_COMMAND, "")
    assert (run_role().changed[:2], host.exists(PIP_COMMAND)) == ([COPY, INSTALL], False)
    host.add_irq(131, "eth", {3})
    assert (run_role("--check").changed, host.read_text("/proc/irq/131/smp_affinity_list")) == ([ASK], "3")
    assert (run_role().changed, host.read_text("/proc/irq/131/smp_affinity_list")) == ([APPLY], "0")
    good, refused = host.read_text(SPEC), run_role(vms={"plc": make_realtime_vm(cores=9), "hmi": make_best_effort_vm()})
    assert (refused.code, "not-enough-cores" in refused.out, host.read_text(SPEC)) == (2, True, good)
    (tmp_path / "rtpart [1].deb").write_text("built again")
    host.start_vm(read_latest_plan(host), "plc")
    silent = run_role()
    assert (silent.code, silent.changed, "no-data" in silent.out) == (2, [COPY, INSTALL], True)


def test_role_changes_guest_identity_only_if_accepted(run_role, target):
    boot_for_spec(target.host, make_spec())
    small, large = (
        {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(disk="/dev/sdb", memory=size)} for size in ("512M", "1G")
    )
    apply_plan(target.host, make_spec(small), "spec.toml")
    refused = run_role(vms=large)
    assert (refused.code, "guest-identity-change" in refused.out) == (2, True)
    for names, last in ((["hmi"], [APPLY]), ("plc, hmi", [])):
        accepted = run_role(vms=large, rtpart_accept_guest_change=names)
        assert (accepted.code, accepted.changed[-1:]) == (0, last)


def test_role_retries_audit_until_clock_locks(run_role, target, tmp_path):
    target.host, _ = make_timed_host(tmp_path / "timed")
    target.host.fields["portState"], run = "LISTENING", target.rtpart

    def run_and_lock_clock(*argv, system):
        done = run(*argv, system=system)
        if argv[0] == "audit":
            system.fields["portState"] = "SLAVE"
        return done

    target.rtpart = run_and_lock_clock
    result = run_role(nic={"field": {"device": "enp3s0", "ptp": {}}}, rtpart_reboot=True)
    assert (result.code, result.out.count("RETRYING")) == (0, 1)


def test_missing_package_is_refused_before_any_upload(run_role, target, tmp_path):
    result = run_role(rtpart_package=tmp_path / "absent.deb")
    assert (result.code, "is not a .deb file" in result.out, target.uploads) == (2, True, {})
