"""The machine that an audit or a run belongs to, and its components at that time."""

from typing import Literal

from msgspec import Struct

from partitioner.model.cpus import Cpus
from partitioner.model.plan import FailedAudit, Loop, Role


class Share(Struct, frozen=True):
    """A VM's allocation in the plan, without machine-specific values."""

    role: Role
    cpus: Cpus
    realtime_cpus: Cpus
    memory_bytes: int
    loop: Loop | None
    definition: str | None
    """A digest of its domain XML, without its UUID and MAC addresses."""


class Inventory(Struct, frozen=True, kw_only=True):
    """None means unknown."""

    version: Literal[1] = 1
    identity: str | None
    hostname: str | None
    serial: str | None
    product: str | None
    processor: str | None
    representative: bool
    plan_name: str
    plan_hash: str
    host_cpus: Cpus
    failed_audit: FailedAudit | None = None
    vms: dict[str, Share]
    definitions: dict[str, str] = {}
    """A digest of each service and network, by its setting's key, without machine-specific values."""
    platform: dict[str, str | None]
    """The versions on which timing depends. A change in any makes earlier runs stale."""
    tools: dict[str, str | None]
