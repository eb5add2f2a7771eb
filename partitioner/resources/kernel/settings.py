"""The value types of the settings for the host's kernel."""

from partitioner.resources.common.values import ScalarKind

KERNEL_ARG = ScalarKind("kernel-arg", str)
"""One argument, as `NAME` or `NAME=VALUE`."""
KERNEL_CMDLINE = ScalarKind("kernel-cmdline", list[str])
"""The machine's features that no kernel argument may disable."""
ONLINE_CPUS = ScalarKind("online", str)
"""A CPU list."""
PREEMPT_RT = ScalarKind("preempt-rt", str)
SPLIT_LOCKS = ScalarKind("split-locks", str)
COMPETING_SERVICES = ScalarKind("competing-managers", str)
