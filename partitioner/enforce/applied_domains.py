"""The applied domain XML, for the kinds that need it and cannot import the journal."""

from partitioner.enforce.journal import read_journal
from partitioner.resources.common.settings import DOMAIN
from partitioner.resources.common.values import find_scalar_settings
from partitioner.system.host import System


def read_applied_domain(system: System, name: str) -> str | None:
    """Return the planned XML that VM `name` was last defined from. None if the journal does not list it."""
    settings = (entry.setting for entry in read_journal(system).originals)
    return next((xml for setting, xml in find_scalar_settings(settings, DOMAIN) if setting.vm == name), None)
