"""A real-time guest's tuning, as its agent reports it. Nothing here can be set from the host."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from partitioner.agent.messages import Hello
from partitioner.machine.facts import Kernel
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.resources.common.kind import CheckResult, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.vm.settings import GuestKernelTuning

# The others are emulated devices or the tick: each read causes a VM exit, or has millisecond resolution.
_FAST_CLOCKS = ("tsc", "kvm-clock")


def check_tuning(scope: Scope, name: str, tuning: GuestKernelTuning, hello: Hello) -> CheckResult:
    expected = to_builtins(tuning)
    remedy = f"install `rtpart guest-kit --vm {name}` in the guest, and restart it"
    if scope.plan.vms[name].builtin:
        remedy = f"rtpart guest-image && rtpart down {name} && rtpart up"
    found = {part: value for part, value in _get_reported_tuning(hello).items() if part in expected}
    findings = [
        make_mismatch_error(
            "guest-cmdline-not-active", f"{name}'s kernel differs in its {part}", expected[part], value, remedy
        )
        for part, value in found.items()
        if value != expected[part]
    ]
    return evaluate_findings(found, [*findings, *_check_runtime_tuning(name, hello, remedy)])


def _get_reported_tuning(hello: Hello) -> dict[str, Any]:
    """Return the effective kernel arguments in `hello`. A guest's CPU lists are compared as text, never expanded."""
    loop = hello.loop
    return {
        "isolated CPUs": hello.isolated or None,
        "tickless CPUs": hello.nohz_full or None,
        "IRQ mask": re.sub("^[0,]+", "", hello.irq_mask) or None,
        "loop CPUs": format_cpus(thread.cpu for thread in hello.threads) or None,
        "loop": loop and {key: getattr(loop, key) for key in ("period_ns", "deadline_ns", "working_set_bytes", "wake")},
    }


def _check_runtime_tuning(name: str, hello: Hello, remedy: str) -> Iterator[Finding]:
    budgets = {thread.fair_runtime_ns for thread in hello.threads}
    if hello.rt_runtime_us not in ("-1", "") or budgets - {"0", ""}:
        message = f"the kernel in {name} can preempt a busy loop through RT throttling or its fair server"
        yield make_error("guest-rt-throttled", message, remedy)
    elif not hello.rt_runtime_us or ("" in budgets and Kernel(hello.kernel).at_least(6, 12)):
        message = f"the agent in {name} cannot read its kernel's RT throttling or fair server settings"
        yield make_warning("guest-throttling-unknown", message, "boot the guest with debugfs and without lockdown")
    if hello.idle_driver == "haltpoll":
        message = f"{name} uses the haltpoll idle driver, so at short periods it never yields the host CPU"
        yield make_error("guest-halt-polling", message, remedy)
    if hello.clocksource not in _FAST_CLOCKS:
        clock_remedy = (
            "remove `clocksource=` from the guest's kernel arguments, and see its `dmesg` for an unstable TSC"
        )
        yield make_mismatch_error(
            "guest-clocksource", f"{name}'s clock", " or ".join(_FAST_CLOCKS), hello.clocksource, clock_remedy
        )
