"""What the support matrix names as proof exists, and is of the kind that it claims."""

import re

from tests.support.data import PROJECT

ROW = re.compile(r"^\| (.+) \| (.+) \|(.*)\|$", re.MULTILINE)
LINK = re.compile(r"\[([^]]+)\]\(\.\./([^)]+)\)")
IN_THE_LAB = re.compile(r"pytest\.mark\.(lab|scenario)\b|^\[\[step\]\]", re.MULTILINE)
# These use the kernel that runs the tests.
ON_THIS_KERNEL = {
    "tests/cli/test_measure_failures.py",
    "tests/measure/test_cpu_locks.py",
    "tests/measure/test_fieldbus.py",
    "tests/planning/test_linuxptp.py",
    "tests/report/foreign/test_cyclictest.py",
    "tests/test_own_loop.py",
}


def rows():
    found = ROW.findall((PROJECT / "docs/support.md").read_text().partition("\n## ")[2])
    return [(feature, level, LINK.findall(by)) for feature, level, by in found if feature != "Feature"]


def test_each_test_that_is_named_exists():
    def exists(name, path):
        return name == path.name or re.search(rf"^def test_\w*{name}", path.read_text(), re.MULTILINE)

    named = [(name, PROJECT / path) for *_, proofs in rows() for name, path in proofs]
    assert named
    assert [(name, path) for name, path in named if not (path.is_file() and exists(name, path))] == []


def test_a_real_kernel_is_claimed_only_by_tests_that_meet_one_and_no_claim_lacks_a_test():
    def level_of(path):
        return "Real kernel" if path in ON_THIS_KERNEL or IN_THE_LAB.search((PROJECT / path).read_text()) else "Model"

    shown = {feature: {level_of(path) for _, path in proofs} or {"**Nothing**"} for feature, _, proofs in rows()}
    assert shown == {feature: {level} for feature, level, _ in rows()}
