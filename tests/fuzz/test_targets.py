"""Runs the fuzz targets on seeded mutations of their seed inputs."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS, list_seeds

TOKENS = [
    b"",
    b"0",
    b"-",
    b".",
    b",",
    b" ",
    b"\n",
    b'"',
    b"\xff",
    b"\xc2\xa0",
    b"9" * 25,
    b"1e999",
    b"nan",
    b"[",
    b"\0",
]


def mutate_bytes(data, random):
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(data))
        token = random.choice([random.choice(TOKENS), random.randbytes(4), data[at // 2 :][:20]])
        data = data[:at] + token + data[at + random.randint(0, 2) :]
    return data


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("rounds", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_mutated_input_violates_no_invariant(name, rounds):
    target, random = TARGETS[name], Random(rounds)
    seeds = list_seeds(target)
    for _ in range(rounds):
        target(mutate_bytes(random.choice(seeds), random))
