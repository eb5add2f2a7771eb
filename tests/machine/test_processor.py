from partitioner.machine.facts import Processor
from partitioner.machine.processor import is_virtual
from partitioner.system.host import System


def test_qemu_is_virtual_even_with_the_hypervisor_flag_hidden(tmp_path):
    system, plain = System(tmp_path), Processor(flags=frozenset({"svm"}))
    assert is_virtual(system, plain) is False
    assert is_virtual(system, Processor(brand="QEMU TCG CPU version 2.5+", flags=plain.flags)) is True
    system.save_file("/sys/class/dmi/id/sys_vendor", b"QEMU\n")
    assert is_virtual(system, plain) is True
