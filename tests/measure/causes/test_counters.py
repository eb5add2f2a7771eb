from msgspec.structs import replace

from partitioner.measure.causes.counters import HostCounters, LoopLocation
from partitioner.runs.format import Evidence
from tests.support.kernel import ModelHost

INTERRUPTS = """\
           CPU0       CPU2       CPU3
131:          9         {irq}         1   IR-PCI-MSIX-0000:03:00.0    2-edge      enp3s0-TxRx-2
LOC:        100         {timer}       5   Local timer interrupts
ERR:          4
"""


def test_intervals_contain_increase_of_every_counter(tmp_path):
    host = ModelHost(tmp_path)
    host.add_thread(11, "CPU 1/KVM", {2})
    host.add_thread(12, "hog\x1b", {2}, fifo=60)
    host.add_thread(13, "elsewhere", {0})

    def write_counters(n):
        host.put_file("/proc/interrupts", INTERRUPTS.format(irq=70 * n, timer=5 * n))
        for tid in (11, 12, 13):
            host.put_file(f"/proc/{tid}/task/{tid}/schedstat", f"{n * 3000000} {n * 2000000} 1")
        host.put_file("/sys/kernel/debug/kvm/10-14/exits", 1000 * n)
        host.put_file("/sys/kernel/debug/kvm/100-14/exits", 1)
        host.put_file("/sys/devices/system/cpu/cpu2/thermal_throttle/package_throttle_count", 3 * n)
        host.read_msr = lambda cpu, register: {(0, 0x34): 2 * n}[cpu, register]

    write_counters(1)
    counters = HostCounters(host, [LoopLocation(2, 11)], 10, 0)
    write_counters(2)
    (interval,) = counters.read_intervals()
    assert replace(interval.evidence, window_ns=0) == Evidence(
        window_ns=0,
        waited_ns=2000000,
        tasks={"hog? (12, FIFO 60)": 3000000},
        interrupts={"IRQ 131 (enp3s0-TxRx-2)": 70, "LOC": 5},
        vm_exits=1000,
        smis=2,
        throttlings=3,
    )


def test_missing_counter_is_none_instead_of_zero(tmp_path):
    (interval,) = HostCounters(ModelHost(tmp_path), [LoopLocation(2, None)], None, None).read_intervals()
    assert replace(interval.evidence, window_ns=0) == Evidence(window_ns=0)
