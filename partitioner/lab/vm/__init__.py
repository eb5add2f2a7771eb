"""The lab's QEMU machines."""
