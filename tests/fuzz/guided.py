"""Runs one target under atheris: python -m tests.fuzz.guided TARGET CORPUS [libFuzzer's options]."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["partitioner"]):
    from tests.fuzz.targets import TARGETS, list_seeds

target, corpus = TARGETS[sys.argv.pop(1)], Path(sys.argv[1])
for number, seed in enumerate(list_seeds(target)):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, target)
atheris.Fuzz()
