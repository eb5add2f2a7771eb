import pytest

from partitioner.measure.causes.classify import classify_evidence, compute_baseline
from partitioner.model.units import MS, US
from partitioner.runs.format import Evidence

STORM = {"LOC": 200, "IRQ 131 (enp3s0)": 5000}


def make_evidence(**counts):
    """Return the evidence of 50 ms of a loop with a period of 250 us."""
    return Evidence(
        **{"window_ns": 50 * MS, "waited_ns": 400 * US, "interrupts": {"LOC": 200}, "vm_exits": 600} | counts
    )


def classify_cycle(evidence, response_ns, history=None):
    return classify_evidence(
        evidence, response_ns, compute_baseline(history or [make_evidence()] * 9, 10 * US, 20 * US, 250 * US)
    )


@pytest.mark.parametrize(
    ("counts", "response", "kind", "expected_text"),
    [
        (
            {"waited_ns": 5 * MS, "tasks": {"hog (7, FIFO 60)": 4 * MS, "ktimers/3 (9)": US}},
            4 * MS,
            "preemption",
            "hog",
        ),
        ({"waited_ns": 5 * MS, "tasks": {"kworker/3:1 (8)": 9 * US}}, 4 * MS, "preemption", "has ended"),
        ({"waited_ns": 5 * MS, "tasks": {"irq/131-enp3s0 (8)": 4 * MS}}, 4 * MS, "interrupts", "irq/131-enp3s0"),
        ({"interrupts": STORM}, MS, "interrupts", "IRQ 131 (enp3s0)"),
        ({"smis": 1}, 300 * US, "smi", "1 SMIs"),
        ({"throttlings": 2}, 90 * US, "throttling", "2 times"),
        ({"vm_exits": 9000}, MS, "unexplained", "9,000 exits"),
    ],
)
def test_classify_names_cause_for_every_evidence_kind(counts, response, kind, expected_text):
    cause = classify_cycle(make_evidence(**counts), response)
    assert cause.kind == kind
    assert expected_text in cause.detail


@pytest.mark.parametrize(
    ("counts", "response"),
    [
        ({}, 100 * US),
        ({"waited_ns": 500 * US}, 100 * US),
        ({"waited_ns": 2 * MS, "tasks": {"kworker": 2 * MS}}, 40 * MS),
        ({"interrupts": {"LOC": 700}, "smis": 1, "throttlings": 1}, 900 * MS),
    ],
)
def test_classify_ignores_baseline_and_small_evidence(counts, response):
    assert classify_cycle(make_evidence(**counts), response).kind == "unexplained"


def test_classify_names_disturbance_that_lasts_entire_run():
    storm, hog = make_evidence(interrupts=STORM), make_evidence(waited_ns=25 * MS, tasks={"hog": 25 * MS})
    assert classify_cycle(storm, MS, [storm] * 9).kind == "interrupts"
    assert classify_cycle(hog, 20 * MS, [hog] * 9).kind == "preemption"


def test_classify_excludes_wait_claimed_by_worse_cycle():
    baseline, evidence = (
        compute_baseline([make_evidence()] * 9, 10 * US, 20 * US, 250 * US),
        make_evidence(waited_ns=30 * MS),
    )
    assert [classify_evidence(evidence, MS, baseline, claimed).kind for claimed in (0, 30 * MS)] == [
        "preemption",
        "unexplained",
    ]
