"""Checks that reject a failing or misleading experiment before anything is changed."""

from collections.abc import Iterator

from partitioner.experiment.design import CODE, Arm, Experiment
from partitioner.experiment.field_access import check_field_access
from partitioner.machine.facts import Machine
from partitioner.model.codec import compute_digest
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, Refused, make_error
from partitioner.model.plan import Plan
from partitioner.planning.ablation import FEATURES
from partitioner.planning.planner import make_plan

_LOAD_REMEDY = "add a best-effort VM with an agent to the spec"


def plan_arms(experiment: Experiment, machine: Machine, previous: Plan | None) -> dict[str, Plan]:
    """Plan and check every arm, and return the plans by arm name. The result is empty if there is no spec."""
    by_spec: dict[str, Plan] = {}
    plans = {}
    for arm in experiment.arms:
        if arm.spec:
            if (key := compute_digest(arm.spec)) not in by_spec:
                by_spec[key] = make_plan(arm.spec, machine, previous)
            plans[arm.name] = by_spec[key]
    if plans:
        errors = [*_check_cores(experiment, plans), *_check_differences(experiment, plans)]
        errors += (error for arm in experiment.arms for error in _check_arm(arm, plans[arm.name]))
        if not experiment.allow_field_ports:
            errors += (finding for arm in experiment.arms for finding in check_field_access(arm, plans[arm.name]))
        if errors:
            raise Refused(*dict.fromkeys(errors))
    return plans


def _check_cores(experiment: Experiment, plans: dict[str, Plan]) -> Iterator[Finding]:
    cores = {plans[arm.name].vms[arm.vm].realtime_cpus: arm.name for arm in experiment.arms if arm.vm}
    if len(cores) > 1:
        placements = " and ".join(f"CPU {format_cpus(cpus)} in {name}" for cpus, name in cores.items())
        yield make_error(CODE, f"the loop would run on {placements}", "set the same `cpus` for the VM in every variant")


def _check_differences(experiment: Experiment, plans: dict[str, Plan]) -> Iterator[Finding]:
    """Reject arms with identical settings, which would appear to prove that a feature has no effect."""
    distinct_plans = {id(plan): plan for plan in plans.values()}
    digests = {
        key: compute_digest([setting for setting in plan.settings if setting.enforced])
        for key, plan in distinct_plans.items()
    }
    for feature in FEATURES:
        arm_by_digest: dict[str, str] = {}
        for arm in experiment.arms:
            digest = compute_digest([arm.factors | {feature: ""}, digests[id(plans[arm.name])]])
            if arm_by_digest.setdefault(digest, arm.name) != arm.name:
                message = (
                    f"matrix.{feature}: on this machine the spec enforces nothing there, so on and off are the same"
                )
                yield make_error(CODE, message, f"configure it in the spec, or remove `{feature}` from the matrix")


def _check_arm(arm: Arm, plan: Plan) -> Iterator[Finding]:
    assert arm.vm
    vm, request = plan.vms[arm.vm], arm.request
    if request.bare_metal and len(vm.realtime_cpus) > 1:
        yield make_error(CODE, f"{arm.vm} has several loops, and bare metal has one", "set `cores = 1` for the VM")
    if request.bare_metal and vm.fieldbus:
        message = f"the loop of {arm.vm} has a fieldbus, and the bare-metal one would not"
        yield make_error(CODE, message, "remove the fieldbus from the spec, or bare metal from the matrix")
    if not request.bare_metal and not vm.agent:
        yield make_error(CODE, f"{arm.vm} has no agent, so its latency cannot be measured", "set `agent = true`")
    has_load_agent = any(other.role == "best-effort" and other.agent for other in plan.vms.values())
    if not request.bare_metal and request.load not in (None, "command") and not has_load_agent:
        yield make_error("load-impossible", f"nothing can run the {request.load} load", _LOAD_REMEDY)
