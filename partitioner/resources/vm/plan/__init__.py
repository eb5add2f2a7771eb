"""Pure planning of the VMs' domains."""
