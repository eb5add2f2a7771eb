"""Model hosts that boot through a loader, with its files as Debian writes them and its entry selection rules."""

import re
import shlex
from fnmatch import fnmatch

from tests.support.kernel import ModelHost
from tests.support.machines import make_machine

CUSTOM, GRUB_ENVIRONMENT, ENTRIES = "/boot/grub/custom.cfg", "/boot/grub/rtpart.env", "/efi/loader/entries"


class LoaderHost(ModelHost):
    """`reboot` selects an entry as the loader does, and stores the kernel's path in `image`."""

    def __init__(self, root, arguments="ro quiet"):
        super().__init__(root, make_machine(6))
        self.arguments, self.kernels, self.release = arguments, [], self.machine.kernel.release
        self.install_kernel(self.release)
        self.reboot()

    def install_kernel(self, release, realtime=True):
        self.put_file(f"/boot/vmlinuz-{release}", "")
        self.put_file(f"/boot/config-{release}", f"#\nCONFIG_PREEMPT_RT={'y' if realtime else 'n'}")
        self.kernels.insert(0, release)
        self.write_host_entries()

    def remove_kernel(self, release):
        self.remove_file(f"/boot/vmlinuz-{release}")
        self.remove_file(f"{ENTRIES}/debian-{release}.conf")
        self.kernels.remove(release)
        self.write_host_entries()

    def read_loader_files(self):
        files = (
            path
            for directory in ("/boot/grub", "/efi")
            for path in self.resolve_path(directory).rglob("*")
            if path.is_file()
        )
        return {path.name: path.read_bytes() for path in files}

    @property
    def cmdline(self):
        return self.read_text("/proc/cmdline").split()


class GrubHost(LoaderHost):
    can_save = True

    def write_host_entries(self):
        def format_entry(release, extra_arguments=""):
            lines = ("savedefault", "insmod ext2", f"linux\t/boot/vmlinuz-{release} {self.arguments} {extra_arguments}")
            body = "".join(f"\t\t{line}\n" for line in (*lines, f"initrd\t/boot/initrd.img-{release}"))
            return (
                f"\tmenuentry 'Debian, with Linux {release}' --unrestricted $menuentry_id_option 'x' {{\n{body}\t}}\n"
            )

        entries = "".join(format_entry(release) + format_entry(release, "single") for release in self.kernels)
        custom = "if [ -f $prefix/custom.cfg ]; then\n  source $prefix/custom.cfg\nfi"
        self.put_file("/boot/grub/grub.cfg", f"submenu 'Advanced' {{\n{entries}}}\n{custom}")

    def reboot(self):
        custom, environment = self.read_text(CUSTOM) or "", self.read_text(GRUB_ENVIRONMENT) or ""
        defaults = re.findall(r"^  set default=(\S+)", custom, re.MULTILINE)
        trial = re.search(r'"\$\{rtpart_try\}" = (\S+)', custom)
        if trial and f"rtpart_try={trial[1]}\n" in environment and self.can_save:
            self.put_file(GRUB_ENVIRONMENT, "rtpart_try=done")
            defaults.append(trial[1])
        text = custom.partition(f"--id {defaults[-1]} {{")[2] if defaults else self.read_text("/boot/grub/grub.cfg")
        self.image, *arguments = shlex.split(re.search(r"\tlinux\t(.*)", text)[1])
        assert self.exists(self.image)
        self.boot_kernel([f"BOOT_IMAGE={self.image}", *arguments])


class SystemdBootHost(LoaderHost):
    def write_host_entries(self):
        self.put_file("/efi/EFI/systemd/systemd-bootx64.efi", "")
        for release in self.kernels:
            lines = ("title Debian", "sort-key debian", f"version {release}", f"linux /boot/vmlinuz-{release}")
            self.put_file(f"{ENTRIES}/debian-{release}.conf", "\n".join((*lines, f"options {self.arguments}")))

    def reboot(self):
        entries = {
            name: dict(re.findall(r"(?m)^(\S+) (.*)", self.read_text(f"{ENTRIES}/{name}")))
            for name in self.list_directory(ENTRIES)
        }
        order = sorted(
            entries, key=lambda name: [*map(int, re.findall(r"\d+", entries[name]["version"]))], reverse=True
        )
        order.sort(key=lambda name: ("+0" in name, entries[name]["sort-key"]))
        pattern = ["*", *re.findall(r"(?m)^default (.*)", self.read_text("/efi/loader/loader.conf") or "")][-1]
        name = next((name for name in order if fnmatch(re.sub(r"\+[01]\S*(?=.conf)", "", name), pattern)), order[0])
        self.resolve_path(f"{ENTRIES}/{name}").rename(self.resolve_path(f"{ENTRIES}/{name.replace('+1.', '+0-1.')}"))
        self.image = entries[name]["linux"]
        assert self.exists(self.image)
        self.boot_kernel(entries[name]["options"].split())
        self.put_file("/sys/firmware/efi/fw_platform_size", 64)


def write_grub_config(host, arguments="ro", preamble="", kernel_path=None):
    """Replace grub.cfg with `preamble` and one entry, whose id is `main`."""
    kernel_path = kernel_path or f"/boot/vmlinuz-{host.release}"
    entry = f"menuentry 'Press' --id main {{\n\tlinux\t{kernel_path} {arguments}\n\tinitrd\t/boot/initrd.img\n}}"
    host.put_file("/boot/grub/grub.cfg", f"{preamble}\n{entry}\nsource $prefix/custom.cfg")
