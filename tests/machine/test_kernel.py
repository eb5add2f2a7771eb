import gzip

import pytest

from partitioner.machine.facts import Kernel
from partitioner.machine.kernel import read_kernel
from partitioner.system.host import System


@pytest.mark.parametrize(
    ("release", "build", "realtime"),
    [
        ("6.12.9-amd64", "#1 SMP PREEMPT_RT Debian 6.12.9-1", True),
        ("4.19.0-rt", "#1 SMP PREEMPT RT Debian 4.19.2", True),
        ("6.12.9-rt-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.12.9-1", False),
        ("6.12.9-PREEMPT_RT", "#1 SMP PREEMPT", False),
    ],
)
def test_only_the_build_string_makes_a_kernel_real_time(tmp_path, release, build, realtime):
    System(tmp_path).save_file("/proc/version", f"Linux version {release} (user@host) (gcc 14) {build}\n".encode())
    assert read_kernel(System(tmp_path)) == Kernel(release, realtime)


def test_proc_config_takes_precedence_over_boot_config(tmp_path):
    system = System(tmp_path)
    system.save_file("/proc/sys/kernel/osrelease", b"6.12.0\n")
    system.save_file("/boot/config-6.12.0", b"CONFIG_VFIO=y\n")
    system.save_file("/proc/config.gz", gzip.compress(b"CONFIG_KVM=m\nCONFIG_PREEMPT_RT=y\n# CONFIG_VFIO is not set\n"))
    kernel = read_kernel(system)
    assert {name for name, built in kernel.features.items() if built} == {"KVM", "PREEMPT_RT"}
    assert (kernel.features["VFIO"], kernel.preempt_rt) == (False, True)
    system.save_file("/proc/config.gz", b"cut short")
    assert read_kernel(system).features["VFIO"] is True


def test_kernel_facts_are_unknown_without_files(tmp_path):
    assert read_kernel(System(tmp_path)) == Kernel()
