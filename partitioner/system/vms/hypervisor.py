"""The connection to libvirt. No other module imports libvirt."""

import atexit
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

lazy import libvirt
lazy from lxml import etree

from partitioner.model.finding import CannotRun, make_error
from partitioner.system.host import System
lazy from partitioner.model.xml import Element

_RUNNING = "/run/libvirt/qemu"
_CAPABILITIES_TTL_S = 30
_HUGE_PAGE_PROBE = """<domain type="kvm"><name>rtpart-probe</name><memory unit="GiB">1</memory>
<memoryBacking><hugepages><page size="{}" unit="B"/></hugepages></memoryBacking>
<os><type arch="x86_64" machine="q35">hvm</type></os></domain>"""


class Hypervisor:
    """Domains by name. libvirt's errors are raised as OSError."""

    def __init__(self, uri: str) -> None:
        try:
            # This first use loads the module. Without the handler, libvirt prints each error as well as raising it.
            libvirt.registerErrorHandler(lambda *_: None, None)
        except ImportError:
            remedy = "install rtpart's Debian package, or its `host` extra with pip"
            raise CannotRun(
                make_error("libvirt-missing", "libvirt's Python binding is not installed", remedy)
            ) from None
        self._cached_capabilities: tuple[float, Element] | None = None
        try:
            self._connection = libvirt.open(uri)
        except libvirt.libvirtError as exception:
            remedy = "install libvirt-daemon-system and qemu-system-x86, and start libvirtd"
            raise CannotRun(make_error("libvirt-unreachable", f"cannot reach {uri}: {exception}", remedy)) from None

    @property
    def is_alive(self) -> bool:
        """Only a call shows that the daemon has restarted since the last one."""
        try:
            return bool(self._connection.getLibVersion())
        except libvirt.libvirtError:
            return False

    def get_versions(self) -> tuple[str, str]:
        """Return the versions of QEMU and libvirt."""
        with self._convert_errors():
            numbers = self._connection.getVersion(), self._connection.getLibVersion()
        qemu_version, libvirt_version = map(_format_version, numbers)
        return qemu_version, libvirt_version

    def get_version(self) -> str:
        """Return libvirt's version, as in 11.3.0."""
        return _format_version(self._get_version_number())

    def is_at_least(self, major: int, minor: int) -> bool:
        return self._get_version_number() >= major * 10**6 + minor * 1000

    def get_definition(self, name: str) -> str | None:
        """Return the XML that domain `name` will next start with. None if it does not exist."""
        with self._convert_errors():
            domain = self._find_domain(name)
            flags = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
            return None if domain is None else str(domain.XMLDesc(flags))

    def get_live_xml(self, name: str) -> str | None:
        """Return the XML of the running domain `name`. None if it is not running."""
        with self._convert_errors():
            domain = self._find_domain(name)
            return str(domain.XMLDesc()) if domain is not None and domain.isActive() else None

    def get_state(self, name: str) -> str:
        states = ("unknown", "running", "running", "paused", "stopping", "off", "crashed", "suspended")
        with self._convert_errors():
            domain = self._find_domain(name)
            return "undefined" if domain is None else states[domain.state()[0]]

    def define_domain(self, xml: str) -> None:
        with self._convert_errors():
            self._connection.defineXML(xml)

    def has_autostart(self, name: str) -> bool:
        with self._convert_errors():
            domain = self._find_domain(name)
            return domain is not None and bool(domain.autostart())

    def set_autostart(self, name: str, enabled: bool) -> None:
        with self._convert_errors():
            self._connection.lookupByName(name).setAutostart(enabled)

    def undefine_domain(self, name: str) -> None:
        """Undefine domain `name`, and keep its NVRAM and TPM state."""
        keep = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | libvirt.VIR_DOMAIN_UNDEFINE_KEEP_TPM
        with self._convert_errors():
            if (domain := self._find_domain(name)) is not None:
                # The test driver has neither, and refuses the flags.
                domain.undefineFlags(keep if self._connection.getType() == "QEMU" else 0)

    def list_snapshots(self, name: str, with_memory: bool = False) -> list[str]:
        """`with_memory` selects those that resume a running guest."""
        flags = libvirt.VIR_DOMAIN_SNAPSHOT_LIST_ACTIVE if with_memory else 0
        with self._convert_errors():
            domain = self._find_domain(name)
            return [] if domain is None else sorted(domain.snapshotListNames(flags))

    def list_checkpoints(self, name: str) -> list[str]:
        with self._convert_errors():
            domain = self._find_domain(name)
            return [] if domain is None else sorted(checkpoint.getName() for checkpoint in domain.listAllCheckpoints())

    def has_managed_save(self, name: str) -> bool:
        with self._convert_errors():
            domain = self._find_domain(name)
            return domain is not None and bool(domain.hasManagedSaveImage())

    def is_resumed_from_snapshot(self, name: str) -> bool:
        resumed = [libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_FROM_SNAPSHOT]
        with self._convert_errors():
            domain = self._find_domain(name)
            return domain is not None and list(domain.state()) == resumed

    def get_volume_path(self, pool_name: str, volume_name: str) -> str | None:
        """None if the volume does not exist, or its pool is not active."""
        with self._convert_errors(libvirt.VIR_ERR_NO_STORAGE_POOL):
            pool = self._connection.storagePoolLookupByName(pool_name)
            with self._convert_errors(libvirt.VIR_ERR_NO_STORAGE_VOL):
                return str(pool.storageVolLookupByName(volume_name).path()) if pool.isActive() else None
        return None

    def has_hugetlbfs(self, page_bytes: int) -> bool | None:
        """False if libvirt finds no mount for a QEMU command line with that page size. None for other drivers."""
        with self._convert_errors():
            if self._connection.getType() != "QEMU":
                return None
            try:
                self._connection.domainXMLToNative("qemu-argv", _HUGE_PAGE_PROBE.format(page_bytes))
            except libvirt.libvirtError as failure:
                return "hugetlbfs" not in str(failure)
        return True

    def has_apparmor(self) -> bool:
        return self._get_capabilities().find("host/secmodel[model='apparmor']") is not None

    def list_forwarding_networks(self) -> list[str]:
        """The XML of each active network for which libvirt enables IP forwarding."""
        with self._convert_errors():
            networks = self._connection.listAllNetworks(libvirt.VIR_CONNECT_LIST_NETWORKS_ACTIVE)
            documents = [str(network.XMLDesc()) for network in networks]
        return [xml for xml in documents if re.search("<forward [^>]*mode='(nat|route|open)'", xml)]

    def start_domain(self, name: str) -> None:
        """Boot domain `name`. A managed save image is discarded, because a PLC must not resume from one."""
        with self._convert_errors():
            domain = self._connection.lookupByName(name)
            if domain.hasManagedSaveImage():
                domain.managedSaveRemove()
            domain.create()

    def shut_down_domain(self, name: str) -> None:
        with self._convert_errors(libvirt.VIR_ERR_OPERATION_INVALID):
            self._connection.lookupByName(name).shutdown()

    def reboot_domain(self, name: str) -> None:
        with self._convert_errors():
            self._connection.lookupByName(name).reboot()

    def destroy_domain(self, name: str) -> None:
        with self._convert_errors(libvirt.VIR_ERR_OPERATION_INVALID):
            self._connection.lookupByName(name).destroy()

    def find_domain_name(self, uuid: str) -> str | None:
        with self._convert_errors(libvirt.VIR_ERR_NO_DOMAIN):
            return str(self._connection.lookupByUUIDString(uuid).name())
        return None

    def attach_device(self, name: str, device: str) -> None:
        """Attach the XML `device` to the running domain `name`, without changing its definition."""
        with self._convert_errors():
            self._connection.lookupByName(name).attachDevice(device)

    def detach_device(self, name: str, device: str) -> None:
        with self._convert_errors():
            self._connection.lookupByName(name).detachDevice(device)

    def get_network(self, name: str) -> tuple[str | None, bool]:
        """Return the XML of network `name`, or None if it does not exist, and whether it is active."""
        with self._convert_errors(libvirt.VIR_ERR_NO_NETWORK):
            network = self._connection.networkLookupByName(name)
            return str(network.XMLDesc()), bool(network.isActive())
        return None, False

    def provide_network(self, name: str, xml: str, active: bool) -> None:
        """Define network `name` from `xml` unless it exists, and start or stop it according to `active`."""
        current, running = self.get_network(name)
        with self._convert_errors():
            network = self._connection.networkLookupByName(name) if current else self._connection.networkDefineXML(xml)
            if active != running:
                (network.create if active else network.destroy)()

    def remove_network(self, name: str) -> None:
        with self._convert_errors(libvirt.VIR_ERR_NO_NETWORK):
            network = self._connection.networkLookupByName(name)
            if network.isActive():
                network.destroy()
            self._connection.networkLookupByName(name).undefine()

    def list_machine_types(self) -> frozenset[str]:
        """Return the x86-64 machine types and their aliases. Empty if the driver lists none."""
        machines = self._get_capabilities().findall("guest/arch[@name='x86_64']//machine")
        return frozenset(machine.text or "" for machine in machines)

    def get_canonical_machine(self, alias: str) -> str | None:
        """The machine type that `alias` stands for now. None if it is not an alias."""
        machines = self._get_capabilities().findall("guest/arch[@name='x86_64']//machine[@canonical]")
        return next((machine.get("canonical") for machine in machines if machine.text == alias), None)

    def get_qemu_user(self) -> tuple[int, int]:
        """Return the user and group that QEMU runs as."""
        label = self._get_capabilities().findtext("host/secmodel[model='dac']/baselabel")
        user, group = map(int, label.split(":")) if label else (os.geteuid(), os.getegid())
        return user, group

    def has_capability(self, path: str) -> bool | None:
        """Return whether the domain capabilities of q35 contain `path`. None if the driver has none."""
        if self._connection.getType() != "QEMU":
            return None
        with self._convert_errors():
            xml = self._connection.getDomainCapabilities(None, "x86_64", "q35", "kvm")
        return etree.fromstring(xml).find(path) is not None

    def _get_capabilities(self) -> Element:
        # libvirt scans the host and each emulator for every call, and one audit needs the result many times.
        if self._cached_capabilities is None or time.monotonic() > self._cached_capabilities[0]:
            with self._convert_errors():
                root = etree.fromstring(self._connection.getCapabilities())
            self._cached_capabilities = time.monotonic() + _CAPABILITIES_TTL_S, root
        return self._cached_capabilities[1]

    def _get_version_number(self) -> int:
        with self._convert_errors():
            return int(self._connection.getLibVersion())

    def _find_domain(self, name: str) -> Any:
        with self._convert_errors(libvirt.VIR_ERR_NO_DOMAIN):
            return self._connection.lookupByName(name)

    @contextmanager
    def _convert_errors(self, ignored_code: int | None = None) -> Iterator[None]:
        try:
            yield
        except libvirt.libvirtError as exception:
            if exception.get_error_code() != ignored_code:
                raise OSError(f"libvirt: {exception}") from None


def _format_version(number: int) -> str:
    return f"{number // 10**6}.{number // 1000 % 1000}.{number % 1000}"


_connect = cache(Hypervisor)
# A connection that outlives libvirt's module prints a traceback as it closes.
atexit.register(_connect.cache_clear)


def connect_hypervisor(system: System) -> Hypervisor:
    uri = system.get_libvirt_uri()
    if not _connect(uri).is_alive:
        _connect.cache_clear()
    return _connect(uri)


def read_qemu_pid(system: System, name: str) -> int | None:
    """Return QEMU's PID from libvirt's PID file. This avoids the daemon, which may be busy starting a VM."""
    pid = system.read_int(f"{_RUNNING}/{name}.pid")
    return pid if pid and system.exists(f"/proc/{pid}") else None


def list_running_domains(system: System) -> frozenset[str]:
    names = (name.removesuffix(".xml") for name in system.list_directory(_RUNNING) if name.endswith(".xml"))
    return frozenset(name for name in names if read_qemu_pid(system, name))
