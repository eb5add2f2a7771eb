"""Partition one Linux/KVM machine into real-time and best-effort VMs, and verify the partition."""

__version__ = "0.1.0"
