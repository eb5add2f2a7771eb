"""The disk space that an experiment's runs need."""

from collections.abc import Iterable
from pathlib import Path

from partitioner.experiment import directory
from partitioner.experiment.design import Arm, Experiment, Slot
from partitioner.measure.request import BARE_METAL_LOOP, get_raw_size
from partitioner.model.plan import Plan
from partitioner.model.units import KIB, SECOND
from partitioner.system.outputs import check_disk_capacity

_DOCUMENT_BYTES = 256 * KIB  # the JSON files of one run
_SERIES_BYTES_PER_SECOND = 104  # a row of series-N.npy and three of frequency.npy


def estimate_size(slots: Iterable[Slot], plans: dict[str, Plan]) -> int:
    """Return the total size in bytes of the run directories for `slots`."""
    return sum(_estimate_run_size(slot.arm, plans.get(slot.arm.name)) for slot in slots)


def check_disk_space(experiment: Experiment, plans: dict[str, Plan], output_directory: Path) -> None:
    """Raise Refused unless the runs that `output_directory` does not contain yet fit on its file system."""
    remaining = (slot for slot in experiment.order if not directory.get_run_path(output_directory, slot).exists())
    remedy = "set --out to a directory on another disk, lower `duration` or `repeats`, or remove `raw`"
    check_disk_capacity(output_directory, estimate_size(remaining, plans), remedy)


def _estimate_run_size(arm: Arm, plan: Plan | None) -> int:
    request = arm.request
    vm = plan.vms[arm.vm] if plan and arm.vm else None
    # A user task sets its own period, which only the spec can state in advance.
    period_ns = request.period_ns or (vm.loop if vm and vm.loop else BARE_METAL_LOOP).period_ns
    has_pmu = request.pmu or bool(vm and not request.bare_metal and "rtpart.pmu=1" in vm.kernel_args)
    loop_size = request.duration_ns // SECOND * _SERIES_BYTES_PER_SECOND
    if request.raw:
        loop_size += get_raw_size(request.duration_ns, period_ns, has_pmu)
    return _DOCUMENT_BYTES + loop_size * (len(vm.realtime_cpus) if vm else 1)
