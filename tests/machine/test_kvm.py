import errno
import os

import pytest

from partitioner.machine.facts import Processor
from partitioner.machine.kvm import read_kvm
from partitioner.system.host import System

CAPABLE = Processor(flags=frozenset({"svm"}))
INCAPABLE = Processor(flags=frozenset({"hypervisor"}))


class PosingAsLive(System):
    is_live = True


@pytest.mark.parametrize(
    ("device", "processor", "state"),
    [
        ("/dev/kvm", CAPABLE, "usable"),
        ("/dev/kvm", INCAPABLE, "unusable"),
        ("/dev/kvm", Processor(), "unknown"),
        ("/dev/null", CAPABLE, "absent"),
        (None, INCAPABLE, "absent"),
        (None, CAPABLE, "unknown"),
    ],
)
def test_kvm_state_of_capture_opens_no_device(tmp_path, monkeypatch, device, processor, state):
    if device:
        System(tmp_path).save_file(device, b"")
    with monkeypatch.context() as patch:
        patch.delattr(os, "open")
        kvm = read_kvm(System(tmp_path), processor)
    assert kvm.state == state
    assert kvm.reason


@pytest.mark.parametrize(("number", "state"), [(errno.EACCES, "denied"), (errno.ENODEV, "unusable")])
def test_kvm_state_reports_open_failure_on_live_machine(tmp_path, monkeypatch, number, state):
    def raise_error(*_):
        raise OSError(number, os.strerror(number))

    system = PosingAsLive(tmp_path)
    system.save_file("/dev/kvm", b"")
    assert read_kvm(system, CAPABLE).state == "usable"
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", raise_error)
        assert read_kvm(system, CAPABLE).state == state
