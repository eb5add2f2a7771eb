"""Specs with a `[nic.field]`, and a machine for them."""

from tests.support.machines import make_i226, make_machine
from tests.support.specs import get_plan_errors, make_best_effort_vm, make_realtime_vm, plan_spec


def make_stream(**keys):
    """A key whose value is None is omitted."""
    keys = {"vm": "plc", "period": "250us", "frame": "128B", "vlan": 100, "priority": 5} | keys
    return {key: value for key, value in keys.items() if value is not None}


def make_shaped_stream(**keys):
    return make_stream(**{"period": None, "bandwidth": "20Mb/s", "frame": None, "priority": 3} | keys)


def make_port_arguments(plc=None, **keys):
    """The `vms` and `nic` arguments of a spec. `plc` contains additional keys of that VM."""
    vms = {
        "plc": make_realtime_vm(loop={"period": "250us", "deadline": "200us"}, **plc or {}),
        "hmi": make_best_effort_vm(),
    }
    return {"vms": vms, "nic": {"field": {"device": "enp3s0", "streams": [make_stream()]} | keys}}


PASSTHROUGH = {"mode": "passthrough", "vm": "plc"}
# igc provides all four queues only to a guest with three or more vCPUs.
FOUR_QUEUE_PASSTHROUGH = PASSTHROUGH | {"plc": {"cores": 2}}


def make_port_machine(*nics, **facts):
    return make_machine(6, nics=nics or [make_i226()], **facts)


def plan_port(on=None, **keys):
    return plan_spec(on or make_port_machine(), **make_port_arguments(**keys))


def get_port_errors(on=None, **keys):
    return get_plan_errors(on or make_port_machine(), **make_port_arguments(**keys))
