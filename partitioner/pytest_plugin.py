"""The fixture `rtpart_host`. pytest loads this module wherever rtpart is installed, so it imports the lab on use.

`lazy import` cannot do that, because pytest reads every attribute of a plugin when it searches for hooks.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from partitioner.lab.fixture import PartitionedHost

_HOSTS = pytest.StashKey[list["PartitionedHost"]]()
_UNJUDGED_PROPERTY = "rtpart-timing"
_USAGE = 'pytestmark = pytest.mark.rtpart(spec="box.toml"), or scenario="smoke.toml"'


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("rtpart", "partitioned hosts in rtpart's lab").addoption
    add("--rtpart-out", default="lab-results", metavar="DIR", help="Write each host's artifacts to a subdirectory.")
    add("--rtpart-require", choices=("auto", "kvm", "emulation"), default="auto", help="Require this accelerator.")
    add("--rtpart-flavour", choices=("debian-13", "debian-12"), help="Override the scenario's flavour.")
    add("--rtpart-kernel", metavar="rt|generic|DEB", help="Override the scenario's kernel.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rtpart(spec=PATH | scenario=PATH): what the module's rtpart_host runs")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for report in (report for reports in terminalreporter.stats.values() for report in reports):
        for name, value in report.user_properties if getattr(report, "when", None) == "teardown" else ():
            if name == _UNJUDGED_PROPERTY:
                terminalreporter.write_line(f"{report.nodeid}: {value}")
    for host in config.stash.get(_HOSTS, []):
        terminalreporter.write_line(f"rtpart's evidence is in {host.evidence}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Add failed audits to the test's failure message, and unjudged timing limits to its JUnit properties."""
    for host in item.config.stash.get(_HOSTS, []):
        if call.excinfo and host.failed_audits:
            _add_to_message(call.excinfo.value, host.failed_audits[-1])
        item.user_properties.extend((_UNJUDGED_PROPERTY, limit) for limit in host.unjudged_limits)
        host.failed_audits.clear()
        host.unjudged_limits.clear()


def _add_to_message(exception: BaseException, text: str) -> None:
    """pytest truncates the repr of an Audit, and JUnit's `message` keeps only the first lines of an assertion's."""
    if isinstance(exception, AssertionError):
        exception.args = (f"{text}\n{exception}",)
    else:
        exception.add_note(text)


@pytest.fixture(scope="module")
def rtpart_host(request: pytest.FixtureRequest) -> Iterator[PartitionedHost]:
    """A partitioned lab host with its VMs running, for the spec or scenario of the module's `rtpart` mark."""
    from partitioner.cli.root import rtpart as root_command
    from partitioner.cli.scenarios import load_scenarios, override_software
    from partitioner.lab.fixture import open_partitioned_host
    from partitioner.lab.repeat import format_repeat_command
    from partitioner.lab.scenario.load import make_spec_scenario
    from partitioner.model.finding import Failure

    mark, config = request.node.get_closest_marker("rtpart"), request.config
    if not mark or mark.args or list(mark.kwargs) not in (["spec"], ["scenario"]):
        pytest.fail(f"rtpart_host needs this at the top of the module: {_USAGE}", pytrace=False)
    ((kind, name),) = mark.kwargs.items()
    path, invocation, option = request.path.parent / name, config.invocation_params, config.option
    overrides = option.rtpart_flavour, option.rtpart_kernel
    repeat = format_repeat_command(["pytest", *map(str, invocation.args)], invocation.dir)
    with ExitStack() as stack:
        try:
            scenario = (
                override_software(make_spec_scenario(path), *overrides)
                if kind == "spec"
                else load_scenarios([path], *overrides, root_command)[0]
            )
            out = invocation.dir / option.rtpart_out
            host = stack.enter_context(
                open_partitioned_host(scenario, request.path, out, option.rtpart_require, repeat)
            )
        except Failure as failure:
            message = "\n".join(
                f"{finding.code}  {finding.message}\nfix: {finding.remedy}" for finding in failure.findings
            )
            raise pytest.fail.Exception(message, pytrace=False) from None
        config.stash.setdefault(_HOSTS, []).append(host)
        yield host
