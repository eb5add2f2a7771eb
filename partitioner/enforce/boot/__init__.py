"""Boot loaders, configured only through files: a PREEMPT_RT kernel has no access to EFI variables."""

from partitioner.enforce.boot.base import Loader, UnsupportedLoader
from partitioner.enforce.boot.grub import Grub
from partitioner.enforce.boot.systemd_boot import SystemdBoot
from partitioner.system.host import System


def list_installed_loaders(system: System) -> list[Loader]:
    return [*Grub.find_installations(system), *SystemdBoot.find_installations(system)]


def find_active_loader(system: System) -> Loader:
    """Return the boot loader that started the running kernel, or raise UnsupportedLoader."""
    for loader in list_installed_loaders(system):
        if loader.has_booted_running_kernel():
            return loader
    raise UnsupportedLoader("neither GRUB nor systemd-boot started this kernel")
