"""Tests a cache partition: a pointer chase alone, beside a memory load, and beside it with the partition."""

from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Literal

import numpy as np
from msgspec import Struct

from partitioner.agent.messages import LoopConfig
from partitioner.machine.facts import Machine
from partitioner.model.finding import Finding, make_error, make_note
from partitioner.model.plan import Plan
from partitioner.model.units import MIB, MS
from partitioner.prove.harness import Harness, is_tuning
from partitioner.runs.arrays import Records
from partitioner.spec.types import Spec

ALONE, NEIGHBOUR, PARTITIONED = "alone", "neighbour", "partitioned"
_MARGIN = 1.05
_READS = 4096
Verdict = Literal["helped", "hurt", "did-nothing", "not-enforced"]


class Statistics(Struct, frozen=True):
    p50: int
    p99: int
    max: int


class Arm(Struct, frozen=True):
    execution_ns: Statistics
    """The median repeat's percentiles, and the maximum of all."""
    repeats: tuple[Statistics, ...]


class CacheProof(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    representative: bool
    vm: str
    cpu: int
    working_set_bytes: int
    arms: dict[str, Arm]
    findings: tuple[Finding, ...]


def prove_cache(
    harness: Harness, spec: Spec | None, vm: str | None, duration_ns: int, repeats: int, working_set: int | None
) -> CacheProof:
    plan, vm = harness.select_plan_and_vm(spec, vm, "cache", _has_cache_allocation)
    cpu, machine = min(plan.vms[vm].realtime_cpus), harness.machine
    sharing = next((group for group in machine.l3_groups if cpu in group), machine.cpus)
    loop = LoopConfig(MS, MS, working_set or _select_working_set(machine, plan, vm), _READS, "sleep")
    tuning = [setting for setting in plan.settings if is_tuning(setting)]
    without_cache = [setting for setting in tuning if setting.resource != "cache"]
    with harness.apply_tuning(plan, tuning):
        is_enforced = harness.is_enforced(
            plan, (setting for setting in tuning if setting.key.startswith(("cache:", "resctrl")))
        )
    arms = [(ALONE, without_cache, None), (NEIGHBOUR, without_cache, "memory"), (PARTITIONED, tuning, "memory")][
        : 2 + is_enforced
    ]
    runs: dict[str, list[Statistics]] = {name: [] for name, _, _ in arms}
    for repeat in range(repeats):
        # The order alternates, so that thermal drift favours no arm.
        for name, settings, load in arms[:: -1 if repeat % 2 else 1]:
            harness.progress(f"repeat {repeat + 1} of {repeats}: {name}")
            with harness.apply_tuning(plan, settings):
                runs[name].append(
                    _compute_statistics(harness.run_chase(cpu, loop, duration_ns, sharing - plan.isolated, load))
                )
    verdict = compare_arms(runs[NEIGHBOUR], runs[PARTITIONED]) if is_enforced else "not-enforced"
    return CacheProof(
        verdict=verdict,
        representative=harness.representative,
        vm=vm,
        cpu=cpu,
        working_set_bytes=loop.working_set_bytes,
        arms={name: Arm(_combine_repeats(results), tuple(results)) for name, results in runs.items()},
        findings=(*_make_findings(verdict, runs), *harness.list_warnings()),
    )


def compare_arms(before: Sequence[Statistics], after: Sequence[Statistics]) -> Verdict:
    """Return the verdict. Arms differ if all repeats of one exceed all of the other by 5 % at p50 or p99."""

    def is_slower(first: Sequence[Statistics], second: Sequence[Statistics]) -> bool:
        return any(
            min(getattr(run, percentile) for run in first) > _MARGIN * max(getattr(run, percentile) for run in second)
            for percentile in ("p50", "p99")
        )

    return "hurt" if is_slower(after, before) else "helped" if is_slower(before, after) else "did-nothing"


def _has_cache_allocation(plan: Plan, name: str) -> bool:
    return any(
        setting.resource == "cache" and (setting.vm == name or setting.key == f"cache:{name}")
        for setting in plan.settings
    )


def _select_working_set(machine: Machine, plan: Plan, name: str) -> int:
    """Return half of the size of the VM's ways, which fits into them and on most processors exceeds the L2."""
    vm = plan.vms[name]
    caches = [cache for cache in machine.caches if cache.cpus & vm.realtime_cpus and cache.size_bytes]
    last = max(caches, key=lambda cache: cache.level, default=None)
    if not (last and last.size_bytes):
        return 4 * MIB
    if not (vm.l3_mask and last.ways):
        return last.size_bytes // 4
    return last.size_bytes * min(int(vm.l3_mask, 16).bit_count(), last.ways) // last.ways // 2


def _compute_statistics(cycles: Records) -> Statistics:
    # The first quarter fills the cache, because a mask change evicts no line.
    settled = cycles["execution_ns"][len(cycles) // 4 :]
    return Statistics(*(int(value) for value in np.percentile(settled, (50, 99, 100), method="inverted_cdf")))


def _combine_repeats(runs: Sequence[Statistics]) -> Statistics:
    return Statistics(
        median_low(run.p50 for run in runs), median_low(run.p99 for run in runs), max(run.max for run in runs)
    )


def _make_findings(verdict: Verdict, runs: dict[str, list[Statistics]]) -> Iterator[Finding]:
    is_slowed = compare_arms(runs[ALONE], runs[NEIGHBOUR]) == "hurt"
    if verdict == "not-enforced":
        message = "this machine does not enforce the partition, so only the neighbour's effect was measured"
        yield make_error(
            "cat-unavailable", message, "read the reason in the output of `rtpart plan` and `rtpart audit`"
        )
    elif verdict == "hurt":
        message = "the loop is slower with the partition than without"
        yield make_error("partition-hurt", message, "set `cache` above the VM's working set, or remove `cache`")
    elif verdict == "did-nothing" and is_slowed:
        message = "the neighbour slows the loop, both with and without the partition"
        remedy = "this processor may store the masks without enforcing them; repeat the proof with a larger `cache`"
        yield make_error("partition-ineffective", message, remedy)
    if not is_slowed:
        message = "the neighbour did not slow the loop measurably, so there was little to protect it from"
        yield make_note(
            "neighbour-harmless", message, "try a --working-set between the size of the L2 and the VM's `cache`"
        )
