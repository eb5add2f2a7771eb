"""Pointing the installed units and hooks at this installation of rtpart, after an upgrade or a move."""

from msgspec.structs import replace

from partitioner.enforce.journal import NOT_APPLIED, lock_host, read_generation, read_journal
from partitioner.enforce.transaction import recover_journal, stage_generation
from partitioner.model.finding import Finding, Refused
from partitioner.resources.common.values import (
    find_scalar_settings,
)
from partitioner.resources.services.settings import START_UP
from partitioner.system.host import System


def update_units(system: System) -> list[Finding]:
    """Write only the start-up setting of the applied or staged plan. No VM, port or clock daemon is touched."""
    system.require_root("update rtpart's units")
    with lock_host(system):
        findings = recover_journal(system)
        before = read_journal(system)
        if not (number := before.staged.generation if before.staged else before.current):
            raise Refused(NOT_APPLIED)
        generation = read_generation(system, number)
        settings = [setting for setting, _ in find_scalar_settings(generation.plan.settings, START_UP)]
        with stage_generation(system, generation, settings, lambda journal: replace(journal, staged=before.staged)):
            return findings
