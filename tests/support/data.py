"""Captures of real machines. They keep their own licences, so they live outside the project and are optional."""

import os
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("RTPART_TEST_DATA", PROJECT.parent / "shared" / "data"))

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="no captures of real machines: set RTPART_TEST_DATA")
