"""The VMs' domains."""
