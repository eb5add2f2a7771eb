import pytest

from partitioner.lab.image.root import Image
from partitioner.lab.vm import accelerator
from partitioner.model.finding import CannotRun
from partitioner.system.host import System


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    system = System(tmp_path / "root")

    def run(requested_accelerator="auto", kvm_error=None, trial=None, boot="first"):
        system.save_file("/proc/sys/kernel/random/boot_id", boot.encode())
        monkeypatch.setattr(accelerator, "find_kvm_error", lambda _: kvm_error)
        monkeypatch.setattr(accelerator, "run_trial", lambda *_: trial)
        choice = accelerator.select_accelerator(requested_accelerator, system, Image(tmp_path), tmp_path, print)
        return choice.accelerator, choice.reason

    return run


def test_kvm_is_taken_only_after_its_trial(choose):
    assert choose(kvm_error="no vmx") == ("emulation", "no vmx")
    assert choose() == ("kvm", "a nested guest ran on it")
    assert choose("emulation") == ("emulation", "as requested")


def test_failed_trial_is_cached_until_this_machine_reboots(choose):
    assert choose(trial="it hung") == choose() == ("emulation", "it hung")
    assert choose(boot="second")[0] == "kvm"


def test_requested_kvm_never_falls_back_to_emulation(choose):
    with pytest.raises(CannotRun, match="it hung"):
        choose("kvm", trial="it hung")
