"""Files that the code must reproduce byte for byte."""

import os
lazy from difflib import unified_diff

import pytest


def assert_golden(path, data: bytes):
    if os.environ.get("RTPART_UPDATE_GOLDEN") == "1":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    hint = "run the test with RTPART_UPDATE_GOLDEN=1 and review the difference"
    if not path.exists():
        pytest.fail(f"{path} is missing: {hint}")
    if (stored := path.read_bytes()) != data:
        old, new = (text.decode(errors="replace").splitlines(keepends=True) for text in (stored, data))
        difference = list(unified_diff(old, new, "stored", "produced"))[:60]
        pytest.fail(f"{path} differs: {hint}\n{''.join(difference)}")
