import pytest
from msgspec.structs import replace

from partitioner.machine.facts import PciDevice
from partitioner.model.domain_devices import find_usb_devices, list_pci_addresses
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, write_template
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)

CLASSES = {"00:02.0": "0300", "00:02.1": "0300", "01:00.0": "0300", "01:00.1": "0403", "01:00.3": "0c03"}
CARDS = replace(
    DOMAIN_MACHINE, pci=tuple(PciDevice(f"0000:{address}", "8086:0001", code) for address, code in CLASSES.items())
)
HOSTDEV = "<hostdev mode='subsystem' type='pci'><source><address bus='{}' slot='0' function='3'/></source></hostdev>"


@pytest.mark.parametrize(
    ("keys", "passed"),
    [
        ({"gpu": "01:00.0"}, ["0000:01:00.0", "0000:01:00.1"]),
        ({"gpu": "0000:00:02.0"}, ["0000:00:02.0"]),
        ({"pci": "01:00.3"}, ["0000:01:00.3"]),
        ({"pci": ["01:00.3", "0000:01:00.3"]}, ["0000:01:00.3"]),
    ],
)
def test_vm_gets_listed_pci_functions_and_gpu_audio(keys, passed):
    assert list_pci_addresses(define_planned_domain(make_best_effort_vm(**keys), CARDS)) == passed


def test_gpu_enables_iommu_and_warns_of_interference():
    result = plan_spec(CARDS, {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(gpu="01:00.0")})
    assert ("intel_iommu=on" in result.kernel_args, get_codes(result)) == (True, ["gpu-interference"])


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        ({"gpu": "01:00.3"}, {}, "device-not-gpu"),
        ({"pci": ["09:00.0"]}, {}, "device-unknown"),
        ({"gpu": "01:00.0"}, {"pci": ["01:00.1"]}, "device-assigned-twice"),
        ({"usb": ["0EEF:0001"]}, {"usb": "0eef:0001"}, "device-assigned-twice"),
    ],
)
def test_unavailable_device_is_refused(first, second, code):
    assert list(get_plan_errors(CARDS, {"a": make_best_effort_vm(**first), "b": make_best_effort_vm(**second)})) == [
        code
    ]


def test_template_pci_device_is_guarded_like_spec_device(tmp_path):
    vm = make_best_effort_vm(template=write_template(tmp_path, HOSTDEV.format(1)))
    assert "pci:0000:01:00.3" in get_expected_values(plan_spec(CARDS, {"vm": vm}))
    assert list_pci_addresses(define_planned_domain(vm, CARDS)) == ["0000:01:00.3"]
    write_template(tmp_path, HOSTDEV.format("0x9"))
    assert get_codes(plan_spec(CARDS, {"vm": vm})) == ["device-unknown"]


def test_usb_device_enables_controller():
    domain = define_planned_domain(make_realtime_vm(usb=["0529:0001"]))
    assert list(find_usb_devices(domain)) == ["0529:0001"]
    assert domain.xpath("devices/controller[@type='usb']/@model") == ["qemu-xhci"]
