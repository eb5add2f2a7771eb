"""Results as JUnit XML: a suite for each scenario, and another for its timing limits."""

import os
import re
from collections import Counter
from pathlib import Path

from lxml import etree

from partitioner.lab.results import Outcome, Results, ScenarioResult
from partitioner.model.units import KIB
from partitioner.model.xml import Element, add_element, make_element

_LOG_BYTES = 64 * KIB
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NOT_XML = re.compile("[^\t\n\r -~\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render_junit(results: Results, directory: Path) -> bytes:
    """Return `results` as JUnit XML, with the logs of the steps from `directory`."""
    root = make_element("testsuites", name="rtpart lab")
    for scenario in results.scenarios:
        suite = _add_suite(root, scenario.name, scenario, results.started)
        for index, outcome in enumerate((scenario.boot, *scenario.steps)):
            _add_step(suite, index, outcome, directory / scenario.name)
        if scenario.timing != "no-limits":
            _add_timing(_add_suite(root, f"{scenario.name}.timing", scenario, results.started), scenario)
    for element in (root, *root):
        tag_counts = Counter(child.tag for child in element.iter())
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(tag_counts[tag]))
        element.set("time", f"{sum(float(case.get('time', 0)) for case in element.iter('testcase')):.2f}")
    return etree.tostring(root, encoding="UTF-8", xml_declaration=True, pretty_print=True)


def _add_suite(root: Element, name: str, scenario: ScenarioResult, started: str) -> Element:
    suite = add_element(root, "testsuite", name=_sanitise_text(name), timestamp=started[:19])
    properties, versions = add_element(suite, "properties"), scenario.versions
    facts = {key: getattr(versions, key) for key in versions.__struct_fields__}
    for key, value in (facts | {"accelerator": scenario.accelerator, "repeat": scenario.repeat}).items():
        if value:
            add_element(properties, "property", name=key, value=_sanitise_text(value))
    return suite


def _add_case(suite: Element, name: str, seconds: float = 0) -> Element:
    return add_element(suite, "testcase", classname=suite.get("name"), name=_sanitise_text(name), time=f"{seconds:.2f}")


def _add_step(suite: Element, index: int, outcome: Outcome, directory: Path) -> None:
    seconds = outcome.ended_s - (outcome.started_s or 0) if outcome.ended_s else 0
    case = _add_case(suite, f"{index:02} {outcome.title}", seconds)
    if outcome.verdict == "skipped":
        add_element(case, "skipped", message="not reached")
    elif outcome.verdict != "passed":
        failed = [str(check) for check in outcome.checks if check.verdict == "failed"]
        message = "; ".join(failed or (finding.message.partition("\n")[0] for finding in outcome.findings))
        details = "\n".join(f"{finding.message}\nfix: {finding.remedy}" for finding in outcome.findings)
        tag = "failure" if outcome.verdict == "failed" else "error"
        add_element(case, tag, _sanitise_text(details), message=_sanitise_text(message), type=outcome.findings[0].code)
    if outcome.log and (outcome.do != "boot" or outcome.verdict != "passed") and (directory / outcome.log).is_file():
        with (directory / outcome.log).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
            add_element(case, "system-out", _sanitise_text(log.read().decode(errors="replace")))


def _add_timing(suite: Element, scenario: ScenarioResult) -> None:
    reason = "emulation" if scenario.accelerator == "emulation" else "nesting"
    for index, outcome in enumerate(scenario.steps, 1):
        for check in outcome.checks:
            if check.kind == "timing":
                message = f"not judged under {reason}: wanted {check.expected}, found {check.found}"
                add_element(_add_case(suite, f"{index:02} {check.what}"), "skipped", message=message)


def _sanitise_text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", _COLOURS.sub("", text))
