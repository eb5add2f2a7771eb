"""Specs written in code."""

import json
from pathlib import Path

import pytest

from partitioner.model.finding import Refused
from partitioner.planning.planner import make_plan
from partitioner.spec.load import parse_spec


def make_realtime_vm(**keys):
    return {"role": "realtime", "memory": "512MiB"} | keys


def make_best_effort_vm(**keys):
    return {"role": "best-effort", "memory": "512MiB"} | keys


def make_document(vms=None, **top):
    """Return a spec document with `vms`, by default a PLC and an HMI."""
    return {"version": 1, "vm": vms or {"plc": make_realtime_vm(), "hmi": make_best_effort_vm()}} | top


def make_spec(vms=None, **top):
    return parse_spec(make_document(vms, **top), Path("spec.toml"))


def make_agentless_vms(plc=None, hmi=None, **top):
    """Return a spec whose VMs need neither the built-in guest nor a collector."""
    vms = {
        "plc": make_realtime_vm(agent=False, disk="/dev/sdb", **plc or {}),
        "hmi": make_best_effort_vm(disk="/dev/sdc", **hmi or {}),
    }
    return make_spec(vms, **top)


def write_spec(directory, vms=None, **top):
    path = directory / "spec.json"
    path.write_text(json.dumps(make_document(vms, **top)))
    return path


def plan_spec(machine, vms=None, previous=None, **top):
    return make_plan(make_spec(vms, **top), machine, previous)


def get_plan_errors(machine, vms=None, **top):
    """Return the errors of the refused plan, by code."""
    with pytest.raises(Refused) as caught:
        plan_spec(machine, vms, **top)
    return {finding.code: finding for finding in caught.value.findings if finding.severity == "error"}


def get_expected_values(result):
    """Return each setting's expected value, by key."""
    return {setting.key: setting.wanted for setting in result.settings}


def get_codes(result):
    """Return the finding codes of a plan, an audit or a failure."""
    return [finding.code for finding in result.findings]


def get_failure_codes(kind, action, *arguments):
    """Return the finding codes of the exception of type `kind` that `action` raises."""
    with pytest.raises(kind) as caught:
        action(*arguments)
    return get_codes(caught.value)
