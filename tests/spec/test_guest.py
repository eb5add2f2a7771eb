import pytest

from partitioner.model.finding import Refused
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec


@pytest.mark.parametrize(
    ("vm", "expected_text"),
    [
        (make_best_effort_vm(disk="a.VMDK"), "qemu-img convert"),
        (make_best_effort_vm(disk="a.img.xz"), "unpack it"),
        (make_best_effort_vm(disk="a.iso"), "write `iso`"),
        (make_best_effort_vm(disk_bus="sata"), "there is no `disk`"),
        (make_best_effort_vm(iso="a\0b"), "vm.vm.iso"),
        (make_best_effort_vm(iso=[""]), "vm.vm.iso"),
        (make_best_effort_vm(os="windows"), "add `disk`"),
        (make_best_effort_vm(os="windows", disk="a", firmware="bios"), "needs UEFI"),
        (make_best_effort_vm(os="windows", disk="a", agent=True), "Linux only"),
        (make_realtime_vm(os="windows", disk="a"), "change `role`"),
        (make_best_effort_vm(identity="box"), "derived from the machine"),
        (make_best_effort_vm(display="vnc"), "`display = true`"),
        (make_best_effort_vm(display={"listen": "example"}), "vm.vm.display.listen"),
        (make_best_effort_vm(display={"listen": "socket", "port": 5900}), "no port"),
        (make_best_effort_vm(gpu="00:02"), "lspci"),
        (make_best_effort_vm(pci=["00:20.0"]), "lspci"),
        (make_best_effort_vm(usb=["Bus 001"]), "lsusb"),
    ],
)
def test_invalid_hardware_combination_is_refused_with_remedy(vm, expected_text):
    with pytest.raises(Refused) as caught:
        make_spec({"vm": vm})
    (finding,) = caught.value.findings
    assert expected_text in f"{finding.message} {finding.remedy}"
