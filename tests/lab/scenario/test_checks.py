from types import SimpleNamespace

import pytest

from partitioner.lab.scenario.checks import check_command, check_limits
from partitioner.lab.scenario.types import Expectation
from partitioner.lab.vm.channel import Completed
from partitioner.model.codec import encode_json
from partitioner.model.finding import make_error

DRIFT = encode_json({"ok": False, "findings": [make_error("drift", "moved", "apply")]}).decode()


@pytest.mark.parametrize(
    ("expects", "code", "out", "message"),
    [
        ({}, 0, "", None),
        ({"exit": 4}, 0, "", "exit code: wanted 4, found 0"),
        ({"exit": None, "finding": ("drift",), "no_finding": ("other",)}, 1, DRIFT, None),
        ({"finding": ("other",)}, 0, DRIFT, "findings: wanted other, found drift"),
        ({"no_finding": ("drift",)}, 0, DRIFT, "findings: wanted no drift, found drift"),
        ({"finding": ("drift",)}, 0, '{"findings": []}', "findings: wanted drift, found none"),
        ({"no_finding": ("drift",)}, 0, "ok", "output: wanted a JSON object with findings, found 'ok'"),
        ({"output": ("b",), "no_output": ("c",), "output_matches": "^b$"}, 0, "a\nb\n", None),
        ({"output": ("b",)}, 0, "", "output: wanted 'b', found nothing"),
        ({"no_output": ("Oops",)}, 0, "a\nOops: 2\nb", "output: wanted no 'Oops', found 'Oops: 2'"),
        ({"output_matches": "^2$"}, 0, "2-3\n", "output: wanted a match of ^2$, found '2-3'"),
    ],
)
def test_failed_check_reports_expected_and_found(expects, code, out, message):
    checks = check_command(Expectation(**expects), Completed(code, out, ""))
    assert [str(check) for check in checks if check.verdict != "passed"] == [message] * bool(message)


def test_limits_apply_to_the_worst_loop_and_timing_is_not_evaluated():
    loops = [
        SimpleNamespace(cycles=cycles, lost_samples=lost, missed=lost, wakeup_ns=SimpleNamespace(max=late, p99=p99))
        for cycles, lost, late, p99 in ((90, 0, 1000, None), (100, 3, 9000, 800))
    ]
    limits = {"min_cycles": 90, "max_lost_samples": 2, "max_missed": 0, "max_wakeup": 10_000, "max_wakeup_p99": 1}
    assert [(check.verdict, str(check)) for check in check_limits(limits, loops)] == [
        ("passed", "cycles: wanted at least 90, found 90"),
        ("failed", "lost samples: wanted at most 2, found 3"),
        ("not-judged", "missed deadlines: wanted at most 0, found 3"),
        ("not-judged", "latest wake-up: wanted at most 10 us, found 9 us"),
        ("not-judged", "p99 wake-up: wanted at most 1 ns, found too few samples"),
    ]


def test_without_a_run_no_functional_limit_is_met():
    assert [check.verdict for check in check_limits({"max_lost_samples": 0}, [])] == ["failed"]
