"""Services that tune the machine themselves."""

COMPETING_MANAGERS = frozendict(
    {
        "ananicy": "changes the scheduling policy of processes",
        "ananicy-cpp": "changes the scheduling policy of processes",
        "auto-cpufreq": "sets the CPU frequency policy",
        "com.system76.PowerDaemon": "sets the CPU frequency policy",
        "com.system76.Scheduler": "changes the scheduling policy of processes",
        "cpufreqd": "sets the CPU frequency policy",
        "intel_lpmd": "confines processes and interrupts to a few CPUs, or injects idle time into the others",
        "ksmtuned": "enables kernel same-page merging",
        "numad": "moves processes and their memory between NUMA nodes",
        "power-profiles-daemon": "sets the energy preference of every CPU",
        "system76-power": "sets the CPU frequency policy",
        "thermald": "can limit the frequency of every CPU, and force idle time on it",
        "throttled": "sets power limits and the energy preference",
        "tlp": "sets the CPU frequency policy and ASPM",
        "tuned": "sets the same kernel parameters as the plan",
    }
)
"""The units that conflict with a real-time partition, and what each does."""
