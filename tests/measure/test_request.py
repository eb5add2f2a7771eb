from pathlib import Path

import pytest

from partitioner.agent.messages import LoopConfig
from partitioner.measure.request import Request, configure_loop
from partitioner.model.finding import Refused
from partitioner.model.units import GIB, MS, SECOND, US

CURRENT_LOOP = LoopConfig(250 * US, 200 * US, 4096, 7, "spin")


def configure_with(**options):
    return configure_loop(Request(out=Path(), **options), CURRENT_LOOP)


def test_configure_keeps_unspecified_parameters():
    assert configure_with() == configure_with(period_ns=250 * US) == CURRENT_LOOP


def test_configure_resets_deadline_with_period_and_accepts_zero_working_set():
    assert configure_with(period_ns=MS, working_set_bytes=0) == LoopConfig(MS, MS, 0, 7, "spin")


@pytest.mark.parametrize(
    ("options", "option"),
    [
        ({"period_ns": 0}, "--period"),
        ({"period_ns": 11 * SECOND}, "--period"),
        ({"deadline_ns": MS}, "--deadline"),
        ({"deadline_ns": 0}, "--deadline"),
        ({"duration_ns": US}, "--duration"),
        ({"stall_ns": 3 * SECOND}, "--inject-stall"),
        ({"working_set_bytes": 65 * GIB}, "--working-set"),
    ],
)
def test_configure_names_option_with_out_of_range_value(options, option):
    with pytest.raises(Refused, match=option):
        configure_with(**options)
