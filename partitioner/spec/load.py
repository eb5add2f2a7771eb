"""Reading a spec file, and the files that it names."""

from pathlib import Path
from typing import Any

from partitioner.model.finding import Finding, Refused
from partitioner.spec.networks import read_networks, read_shared_memory
from partitioner.spec.table import CODE, Table, normalise_label
from partitioner.spec.tuning import read_host_tuning
from partitioner.spec.types import HostSpec, Spec
from partitioner.spec.vm import read_vm
from partitioner.system.documents import check_document, read_document
lazy from partitioner.spec.monitor import read_monitor
lazy from partitioner.spec.nic import read_nic


def load_spec(path: Path, draft: Path | None = None) -> Spec:
    """Load the spec at `path`. If `draft` is set, its content is read as though it were saved as `path`."""
    return parse_spec(read_document(draft or path, CODE, always_json=path.suffix.lower() == ".json"), path)


def parse_spec(data: Any, source: Path) -> Spec:
    """Convert `data` to a Spec. Raises Refused with all schema errors, or else with all errors in the values."""
    findings: list[Finding] = check_document(data, "spec", source, CODE)
    if findings:
        raise Refused(*findings)
    top = Table(data, source, findings)
    host = top.get_table("host")
    spec = Spec(
        name=normalise_label(data.get("name", "rtpart")),
        optional=frozenset(data.get("optional", ())),
        host=HostSpec(
            cpus=host.get_cpu_list(),
            tuning=read_host_tuning(host),
            kernel_args=tuple(host.data.get("kernel_args", ())),
            **host.select_keys("cores", "split_lock", "mitigations", "failed_audit"),
        ),
        vms={name: read_vm(table) for name, table in top.get_tables("vm").items()},
        networks=read_networks(top),
        shared_memory=read_shared_memory(top),
        nics={name: read_nic(table, data["vm"]) for name, table in top.get_tables("nic").items()},
        monitor=read_monitor(top.get_table("monitor")) if "monitor" in data else None,
    )
    if findings:
        raise Refused(*findings)
    return spec
