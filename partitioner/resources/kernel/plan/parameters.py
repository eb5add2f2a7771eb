"""The table of known kernel parameters. `cmdline_rules` evaluates it.

Parameter names use underscores. The source is Documentation/admin-guide/kernel-parameters.txt of Linux 6.12.
"""

from typing import Literal

from msgspec import Struct

Effect = Literal["defeats-plan", "disables-driver", "disables-mitigation", "disables-split-lock-detection"]
Impact = Literal["fatal", "degraded", "uncertain"]
"""`fatal` is an error, and the others are warnings. `uncertain` depends on the hardware: it is not reported once the
kernel runs with the argument, because the machine's description then includes its effect."""

_COMMAND_LINE_SIZE = 2048  # of the x86 kernel
_LOADER_RESERVE = 192  # BOOT_IMAGE, panic, rtpart.generation and rtpart.kernel
_HOST_ENTRY_RESERVE = 64  # the root device and the other arguments of a typical entry
MAX_ENTRY_LENGTH = _COMMAND_LINE_SIZE - _LOADER_RESERVE
"""The limit for the plan's arguments together with those of the host's boot entry."""
MAX_PLANNED_LENGTH = MAX_ENTRY_LENGTH - _HOST_ENTRY_RESERVE

FALSE = r"(?i:[nf0].*|of.*)"  # the spellings that `kstrtobool` accepts
TRUE = r"(?i:[yt1].*|on.*)"
ANY = r".*"
_NONZERO = r"0*[1-9][0-9]*"


class Rule(Struct, frozen=True):
    parameter: str
    value_pattern: str
    """Matches the complete value, or one comma-separated option of a repeatable parameter. A flag's value is empty."""
    feature: str | None
    """The rule applies only to a plan that requires this feature; None means every plan. See `get_requirements`."""
    reason: str
    effect: Effect = "defeats-plan"
    impact: Impact = "fatal"
    cancel_pattern: str | None = None
    """A later option of the same repeatable parameter that cancels this one."""


_REPEATABLE = frozenset(
    """
    acpi acpi_irq_isa acpi_irq_pci acpi_mask_gpe acpi_osi acpi_sleep amd_iommu apic bond bridge cgroup.memory
    cgroup_disable cgroup_no_v1 clearcpuid console crashkernel dyndbg earlycon earlyprintk efi efi_fake_mem
    ftrace_filter ftrace_notrace hugepages hugepagesz hugetlb_cma idle ifname ima_policy initcall_blacklist intel_iommu
    intel_pstate intremap iommu ip ivrs_acpihid ivrs_hpet ivrs_ioapic lapic lp mce md memmap modprobe.blacklist
    module_blacklist modules_load mtdparts nameserver netconsole netdev numa parport pci pcie_acs_override
    pnp_reserve_dma pnp_reserve_io pnp_reserve_irq pnp_reserve_mem rdt reboot reserve reserve_mem setcpuid
    thp_anon thp_shmem trace_instance tsc video virtio_mmio.device vlan
    systemd.mask systemd.wants systemd.setenv systemd.run systemd.set_credential systemd.set_credential_binary
    systemd.mount_extra systemd.swap_extra luks.uuid luks.name luks.key luks.data luks.options cryptopts
    """.split()  # noqa: SIM905
)
_REPEATABLE_PREFIXES = ("rd.",)  # the initrd's programs read every occurrence


def is_repeatable(name: str) -> bool:
    """Whether every occurrence of parameter `name` takes effect, and not only the last."""
    return name in _REPEATABLE or name.startswith(_REPEATABLE_PREFIXES) or name.endswith(".dyndbg")


def _make_driver_rule(
    parameter: str, pattern: str, feature: str, driver: str, impact: Impact = "fatal", cancel: str | None = None
) -> Rule:
    return Rule(
        parameter, pattern, feature, f"disables {driver}, which the plan uses", "disables-driver", impact, cancel
    )


def _make_mitigation_rule(parameter: str, pattern: str, mitigation: str) -> Rule:
    reason = f"disables {mitigation}, so a guest may be able to read the host's and other guests' memory"
    return Rule(parameter, pattern, None, reason, "disables-mitigation", "degraded")


_SMT_OFF = "takes the SMT siblings offline, and the plan assigns them"
_SMT_MAYBE_OFF = "takes the SMT siblings offline if this CPU is vulnerable, and the plan assigns them"
_NO_TSC = "replaces the TSC clocksource, so guests lose the stable kvm-clock and every clock read is slow"
_NO_START = "boots a target that does not start rtpart.service"
_SHADOW_PAGING = "makes KVM use shadow page tables, so a guest's page faults cause VM exits"

_CPU_RULES = (
    Rule("nosmt", ANY, "smt", _SMT_OFF),
    Rule("l1tf", "full(,force)?", "smt", _SMT_MAYBE_OFF, impact="uncertain"),
    *(
        Rule(parameter, r".*\bnosmt\b.*", "smt", _SMT_MAYBE_OFF, impact="uncertain")
        for parameter in ("mitigations", "l1tf", "mds", "tsx_async_abort", "mmio_stale_data", "retbleed")
    ),
    Rule("nosmp", ANY, "smp", "leaves only the boot CPU online"),
    Rule("nolapic", ANY, "smp", "disables the local APIC, which leaves only the boot CPU online"),
    Rule("disableapic", ANY, "smp", "disables the local APIC, which leaves only the boot CPU online"),
    Rule("acpi", "off", "smp", "disables ACPI, which enumerates the CPUs and the IOMMU", cancel_pattern="force"),
    Rule("noapic", ANY, "realtime", "disables the I/O APIC, so legacy interrupts cannot be assigned to a CPU"),
    Rule(
        "idle", "poll", "realtime-smt", "makes the idle SMT sibling of each real-time vCPU spin, which slows the vCPU"
    ),
    Rule("numa", "off", "numa", "hides the NUMA nodes that the plan binds memory to"),
    Rule("numa", "fake=.*", "hugepages", "renumbers the NUMA nodes that the plan binds memory to", impact="uncertain"),
    Rule("clearcpuid", "vmx|svm", None, "hides the virtualisation extension from KVM"),
    Rule("clearcpuid", "tsc|constant_tsc|nonstop_tsc", "realtime", _NO_TSC),
    Rule("clearcpuid", "[0-9]+", "realtime", "hides a CPU feature that the plan may use", impact="uncertain"),
)

_TIMER_RULES = (
    Rule("nohz", FALSE, "nohz_full", "keeps the periodic tick running on the real-time CPUs despite nohz_full"),
    Rule("highres", FALSE, "realtime", "disables high-resolution timers, so a vCPU wakes only at a tick"),
    Rule(
        "nolapic_timer", ANY, "realtime", "disables the per-CPU timer, so a vCPU's timer is broadcast from another CPU"
    ),
    Rule("noapictimer", ANY, "realtime", "disables the per-CPU timer, so a vCPU's timer is broadcast from another CPU"),
    Rule("lapic", "notscdeadline", "realtime", "disables the TSC-deadline timer", impact="degraded"),
    Rule("notsc", ANY, "realtime", _NO_TSC),
    Rule("tsc", "unstable", "realtime", _NO_TSC),
    Rule("clocksource", "hpet|acpi_pm|pit|jiffies|refined-jiffies", "realtime", _NO_TSC),
    Rule("clock", "hpet|pmtmr|pit|jiffies", "realtime", _NO_TSC),
)

_LATENCY_RULES = (
    Rule("ftrace", "hwlat|osnoise|timerlat", "realtime", "starts a tracer whose threads run on the real-time CPUs"),
    Rule("ftrace", "function.*|.*off|wakeup.*", "realtime", "traces the kernel on every CPU", impact="degraded"),
    Rule("rcupdate.rcu_expedited", _NONZERO, "realtime", "makes RCU interrupt every busy CPU", impact="degraded"),
    Rule("efi", "runtime", "realtime", "enables EFI runtime calls, which cannot be preempted", impact="degraded"),
    Rule("kvm_intel.ept", FALSE, "realtime", _SHADOW_PAGING, impact="degraded"),
    Rule("kvm_amd.npt", FALSE, "realtime", _SHADOW_PAGING, impact="degraded"),
    Rule("intremap", "nopost", "iommu", "makes each interrupt of a passed-through device a VM exit", impact="degraded"),
    Rule("iommu", "nopt", "iommu", "cancels the planned iommu=pt", impact="degraded", cancel_pattern="pt"),
    Rule("pcie_aspm.policy", "power(super)?save", "aspm", "enables ASPM on the links of the ports", impact="degraded"),
)

_START_UP_RULES = (
    *(Rule(flag, "", None, _NO_START) for flag in ("single", "rescue", "emergency", "1", "s", "S", "_s", "_b")),
    Rule("systemd.unit", r"(rescue|emergency|basic|sysinit)\.target", None, _NO_START),
    Rule("systemd.mask", r"rtpart.*", None, "masks a unit that starts or maintains the partition"),
    Rule("systemd.mask", r"(libvirtd|virtqemud)(\..*)?", None, "masks a libvirt daemon", impact="uncertain"),
    Rule("cgroup_disable", "cpuset|cpu", "realtime", "disables a cgroup controller of libvirt's", impact="degraded"),
    Rule(
        "systemd.unified_cgroup_hierarchy",
        FALSE,
        "realtime",
        "selects cgroup v1, and the audit reads the limits of cgroup v2",
        impact="degraded",
    ),
)

_DRIVER_RULES = (
    _make_driver_rule("idle", "poll|halt", "cpuidle", "cpuidle", "degraded"),
    _make_driver_rule("idle", "nomwait", "intel_idle", "intel_idle", "degraded"),
    _make_driver_rule("cpuidle.off", _NONZERO, "cpuidle", "cpuidle", "degraded"),
    _make_driver_rule("intel_idle.max_cstate", "0+", "intel_idle", "intel_idle", "degraded"),
    _make_driver_rule("cpufreq.off", _NONZERO, "cpufreq", "cpufreq"),
    _make_driver_rule("intel_pstate", "disable|passive", "intel_pstate", "the active mode of intel_pstate"),
    _make_driver_rule("intel_pstate", "disable|active", "intel_cpufreq", "the passive mode of intel_pstate"),
    _make_driver_rule("intel_pstate", "no_hwp", "hwp", "HWP"),
    _make_driver_rule("amd_pstate", "disable|passive|guided", "amd_pstate_epp", "the active mode of amd-pstate"),
    _make_driver_rule("amd_pstate", "disable|active", "amd_pstate", "the passive mode of amd-pstate"),
    _make_driver_rule("clearcpuid", "hwp|hwp_epp", "hwp", "HWP"),
    _make_driver_rule("rdt", "!l3cat", "resctrl:L3", "L3 cache allocation", cancel="l3cat"),
    _make_driver_rule("rdt", "!l2cat", "resctrl:L2", "L2 cache allocation", cancel="l2cat"),
    _make_driver_rule("rdt", "!mba", "resctrl:MB", "memory bandwidth allocation", cancel="mba"),
    _make_driver_rule("clearcpuid", "cat_l3|rdt_a", "resctrl:L3", "L3 cache allocation"),
    _make_driver_rule("clearcpuid", "cat_l2|rdt_a", "resctrl:L2", "L2 cache allocation"),
    _make_driver_rule("clearcpuid", "mba", "resctrl:MB", "memory bandwidth allocation"),
    _make_driver_rule("clearcpuid", "pdpe1gb", "hugepages:1GiB", "1 GiB huge pages"),
    _make_driver_rule("msr.allow_writes", "off", "msr-write", "writes through the msr driver"),
    _make_driver_rule("lockdown", "integrity|confidentiality", "msr-write", "writes through the msr driver"),
    _make_driver_rule("lockdown", "integrity|confidentiality", "debugfs", "writes to debugfs"),
    _make_driver_rule("debugfs", "off|no-mount", "debugfs", "debugfs"),
    _make_driver_rule("iommu", "off", "iommu", "the IOMMU"),
    _make_driver_rule("iommu", "soft", "iommu", "the IOMMU", "uncertain"),
    _make_driver_rule("intel_iommu", "off", "intel_iommu", "the IOMMU", cancel="on"),
    _make_driver_rule("amd_iommu", "off", "amd_iommu", "the IOMMU"),
    _make_driver_rule("intremap", "off", "iommu", "interrupt remapping", cancel="on"),
    _make_driver_rule("nointremap", ANY, "iommu", "interrupt remapping"),
    _make_driver_rule("pci", "nomsi", "msi", "MSI-X"),
    _make_driver_rule("pci", "off", "msi", "PCI"),
    _make_driver_rule("pcie_aspm", "off", "aspm", "the kernel's control of ASPM", "degraded"),
    _make_driver_rule("nomodeset", ANY, "gpu", "the GPU driver"),
    _make_driver_rule("i915.modeset", "0+", "gpu", "the GPU driver", "uncertain"),
    _make_driver_rule("usbcore.nousb", f"|{TRUE}", "usb", "USB"),
    _make_driver_rule("kvm.enable_pmu", FALSE, "pmu", "KVM's virtual PMU"),
    _make_driver_rule("mce", "off", "mce", "machine-check reporting", "degraded"),
    _make_driver_rule("nomce", ANY, "mce", "machine-check reporting", "degraded"),
    _make_driver_rule("nomodule", ANY, "module:kvm", "every loadable module", "uncertain"),
    _make_driver_rule("modprobe.blacklist", "i915|xe", "gpu", "a GPU driver", "uncertain"),
    _make_driver_rule("module_blacklist", "i915|xe", "gpu", "a GPU driver", "uncertain"),
    _make_driver_rule("initcall_blacklist", "intel_idle_init", "intel_idle", "intel_idle", "degraded"),
    _make_driver_rule("initcall_blacklist", "cpuidle_init", "cpuidle", "cpuidle", "degraded"),
    *(
        _make_driver_rule("initcall_blacklist", initcall, feature, driver)
        for initcall, feature, driver in (
            ("cpufreq_core_init", "cpufreq", "cpufreq"),
            ("intel_pstate_init", "intel_pstate", "intel_pstate"),
            ("intel_pstate_init", "intel_cpufreq", "intel_pstate"),
            ("amd_pstate_init", "amd_pstate", "amd-pstate"),
            ("amd_pstate_init", "amd_pstate_epp", "amd-pstate"),
            ("acpi_cpufreq_init", "acpi_cpufreq", "acpi-cpufreq"),
            ("resctrl(_arch)?_late_init", "resctrl", "resctrl"),
            ("hugetlb_init|init_hugetlbfs_fs", "hugepages", "huge pages"),
            ("pci_iommu_init", "iommu", "the IOMMU"),
            ("msr_init", "module:msr", "the msr driver"),
            ("sched_init_debug|debugfs_init", "debugfs", "debugfs"),
        )
    ),
)

_VULNERABILITIES = frozendict(
    {
        "gather_data_sampling": "Gather Data Sampling",
        "indirect_target_selection": "Indirect Target Selection",
        "l1tf": "L1TF",
        "mds": "MDS",
        "mmio_stale_data": "MMIO Stale Data",
        "pti": "Meltdown",
        "reg_file_data_sampling": "Register File Data Sampling",
        "retbleed": "Retbleed",
        "spec_rstack_overflow": "SRSO",
        "spec_store_bypass_disable": "Speculative Store Bypass",
        "spectre_bhi": "Branch History Injection",
        "spectre_v2": "Spectre v2",
        "spectre_v2_user": "Spectre v2 between processes",
        "srbds": "SRBDS",
        "tsa": "Transient Scheduler Attacks",
        "tsx_async_abort": "TSX Asynchronous Abort",
        "vmscape": "VMScape",
    }
)
_NO_SPLIT_LOCKS = "disables split-lock detection, so any guest can lock the bus and stall every core, undetected"

_SECURITY_RULES = (
    *(_make_mitigation_rule(name, "off", f"the mitigation of {label}") for name, label in _VULNERABILITIES.items()),
    *(
        _make_mitigation_rule(*row)
        for row in (
            ("mitigations", r"off\b.*", "the mitigations of CPU vulnerabilities"),
            ("mitigations", r".*,no_\w+.*", "the mitigations of an attack vector"),
            ("tsa", "user", "the mitigation of Transient Scheduler Attacks by guests"),
            ("nopti", ANY, "the mitigation of Meltdown"),
            ("nospectre_v1", ANY, "the mitigation of Spectre v1"),
            ("nospectre_v2", ANY, "the mitigation of Spectre v2"),
            ("noibrs", ANY, "IBRS"),
            ("noibpb", ANY, "IBPB"),
            ("nospec_store_bypass_disable", ANY, "the mitigation of Speculative Store Bypass"),
            ("tsx", "on", "the deactivation of TSX"),
            ("dis_ucode_ldr", ANY, "microcode updates"),
            ("kvm.nx_huge_pages", f"never|{FALSE}", "the mitigation of iTLB multihit"),
            ("kvm_intel.vmentry_l1d_flush", "never", "KVM's mitigation of L1TF"),
            ("nokaslr", ANY, "KASLR"),
            ("norandmaps", ANY, "ASLR"),
            ("nosmap", ANY, "SMAP"),
            ("nosmep", ANY, "SMEP"),
            ("clearcpuid", "smap|smep|umip|ibt|ibrs|ibrs_enhanced|ibpb|stibp|ssbd|md_clear", "a CPU's protection"),
            ("noexec", "off", "no-execute page protection"),
            ("ibt", "off", "indirect branch tracking"),
            ("cfi", "off", "control-flow integrity"),
            ("rodata", FALSE, "write protection of the kernel's code"),
            ("hardened_usercopy", FALSE, "bounds checks of user copies"),
            ("apparmor", FALSE, "AppArmor's confinement of QEMU"),
            ("pcie_acs_override", ANY, "the isolation of IOMMU groups"),
            ("vfio_iommu_type1.allow_unsafe_interrupts", f"|{TRUE}", "VFIO's interrupt isolation"),
            ("vfio.enable_unsafe_noiommu_mode", f"|{TRUE}", "VFIO's DMA isolation"),
        )
    ),
    # The rate limit applies to the host's processes, and turns off the #AC exception that catches a guest's lock.
    Rule(
        "split_lock_detect",
        "off|ratelimit:.*",
        "realtime",
        _NO_SPLIT_LOCKS,
        "disables-split-lock-detection",
        "degraded",
    ),
    Rule("clearcpuid", "split_lock_detect", "realtime", _NO_SPLIT_LOCKS, "disables-split-lock-detection", "degraded"),
)

RULES = (*_CPU_RULES, *_TIMER_RULES, *_LATENCY_RULES, *_START_UP_RULES, *_DRIVER_RULES, *_SECURITY_RULES)

MODULE_BLACKLISTS = ("modprobe.blacklist", "module_blacklist")
DEVICE_STUBS = ("vfio_pci.ids", "pci_stub.ids")
"""These bind every PCI device with a listed id, so that its own driver does not."""
CPU_COUNT_LIMITS = ("maxcpus",)
CPU_NUMBER_LIMITS = ("nr_cpus", "possible_cpus")
HOUSEKEEPING_CPU_LISTS = ("systemd.cpu_affinity", "kthread_cpus")
MEMORY_LIMITS = ("mem",)
