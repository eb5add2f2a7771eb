"""The inputs, versions and domain definitions that are saved in a scenario's results directory."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from partitioner.lab.repeat import write_repeat_script
from partitioner.lab.results import Versions
from partitioner.lab.scenario.types import Scenario
from partitioner.lab.vm.host import Host
from partitioner.model.finding import Failure

_STAGING_DIRECTORY = "/var/tmp/lab-evidence"
KEEP_DOMAINS = f"install -Dm644 -t {_STAGING_DIRECTORY}/domains /etc/libvirt/qemu/*.xml 2>/dev/null"
_AUDIT = f"rtpart audit --json >{_STAGING_DIRECTORY}/audit.json"
_PACKAGES = {"libvirt": "libvirt0", "qemu": "qemu-system-x86", "linuxptp": "linuxptp"}
# Uses only programs that start quickly under emulation.
_GATHER = f"""
mkdir -p {_STAGING_DIRECTORY}; {KEEP_DOMAINS}
uname -r; grep -E '^(Package|Version):' /var/lib/dpkg/status >{_STAGING_DIRECTORY}/packages.txt
"""


def save_inputs(scenario: Scenario, repeat: str, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for name, source in (("scenario", scenario.source), ("spec", scenario.spec)):
        if source:
            shutil.copyfile(source, directory / f"{name}{source.suffix}")
    write_repeat_script(directory / "repeat.sh", repeat, scenario.source or scenario.spec)


def collect_artifacts(host: Host, versions: Versions, with_audit: bool) -> Versions:
    """Copy the artifacts from `host`, and return `versions` with the values that it can still report."""
    with suppress(Failure):
        versions = replace(versions, kernel=host.check_command(_GATHER, 30).strip())
        with suppress(Failure):
            if with_audit:
                host.run(_AUDIT, 60)
        host.get_directory(_STAGING_DIRECTORY, host.results)
        package_list = (host.results / "packages.txt").read_text(errors="replace")
        installed = dict(re.findall(r"^Package: (.*)\nVersion: (.*)", package_list, re.MULTILINE))
        versions = replace(versions, **{name: installed.get(package) for name, package in _PACKAGES.items()})
    return versions
