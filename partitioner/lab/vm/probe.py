"""The cached inspection of a lab host, so that later hosts boot only once and start with libvirt's caches filled."""

from pathlib import Path

from msgspec import Struct

from partitioner.images import cache
from partitioner.images.package_files import PACKAGE
from partitioner.lab.image.root import Image
from partitioner.lab.vm.boot import BootConfig, start_host
from partitioner.lab.vm.qemu import Accelerator, MachineConfig
from partitioner.model.progress import Progress
from partitioner.system.host import System

# libvirt's probe of QEMU, and AppArmor's compiled profiles. Under emulation each takes a third of a boot.
_CACHE_DIRECTORIES = ("var/cache/libvirt/qemu/capabilities", "var/cache/apparmor")
_PROBING_CODE = ("machine/*.py", "system/**/*.py", "cli/commands/inspect.py", "lab/vm/qemu.py", "lab/vm/probe.py")


class ProbeResult(Struct, frozen=True):
    directory: Path

    @property
    def machine(self) -> Path:
        """The output of `rtpart inspect --json`."""
        return self.directory / "machine.json"

    def read_cache_files(self) -> dict[str, bytes]:
        """The files of `_CACHE_DIRECTORIES`, by path in the host. Their programs check that they are still valid."""
        root = self.directory / "root"
        return {str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def obtain_probe_result(
    image: Image, accelerator: Accelerator, machine_config: MachineConfig, results: Path, progress: Progress
) -> ProbeResult:
    def build_entry(directory: Path) -> None:
        progress("inspecting a lab host of this configuration (once; the result is then cached)")
        with start_host(BootConfig(image, accelerator, machine_config), results / "survey", progress) as host:
            inspect = "virsh domcapabilities >/dev/null & rtpart inspect --json && wait $!"
            ProbeResult(directory).machine.write_text(host.check_command(inspect))
            for path in _CACHE_DIRECTORIES:
                host.get_directory(f"/{path}", directory / "root" / path)

    code = cache.hash_files(sorted(path for pattern in _PROBING_CODE for path in PACKAGE.glob(pattern)))
    # Under KVM the lab host reports this machine's CPU, and a CI cache can be restored on another machine.
    boot_id = System().read_boot_id() if accelerator == "kvm" else None
    return ProbeResult(
        cache.obtain_entry(
            cache.locate_entry("survey", [image.key, accelerator, machine_config, code, boot_id]), build_entry, progress
        )
    )
