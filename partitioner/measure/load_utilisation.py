"""Reporting a load whose CPU time is too small to stress the machine."""

from collections.abc import Iterator

from partitioner.model.finding import Finding, make_warning
from partitioner.model.units import format_time
from partitioner.runs.format import Run

MIN_UTILISATION = 0.5
# The other loads sleep by design, or are I/O-bound.
_CPU_BOUND_LOADS = ("cpu", "cache", "memory", "command", "guest-command")


def check_load_utilisation(run: Run) -> Iterator[Finding]:
    """Yield a warning for each load that used less than MIN_UTILISATION of one CPU."""
    for proof in run.load_proof if run.load in _CPU_BOUND_LOADS else ():
        if proof.cpu_ns < MIN_UTILISATION * proof.elapsed_ns:
            message = (
                f"{proof.where}: the load's utilisation was only {proof.cpu_ns * 100 // proof.elapsed_ns} % of one CPU"
                f" ({format_time(proof.cpu_ns)} of CPU time in {format_time(proof.elapsed_ns)}),"
                " so the latency may be that of an idle machine"
            )
            remedy = "run the load manually and read its errors; a load that mainly waits for I/O needs no change"
            yield make_warning("load-low", message, remedy)
