"""The state of systemd units, without a process or a bus call."""

from partitioner.system.host import System


def is_active(system: System, unit: str) -> bool:
    """A name without a suffix is a service. systemd keeps this link from a unit's start to its stop."""
    return system.exists(f"/run/systemd/units/invocation:{unit if '.' in unit else f'{unit}.service'}")


def is_enabled(system: System, unit: str) -> bool:
    return system.exists(f"/etc/systemd/system/multi-user.target.wants/{unit}")


SERVICE_OOM_SCORE = -900
"""The OOM score adjustment of libvirt and the collectors. host/hooks/libvirt-daemon has the same value."""
