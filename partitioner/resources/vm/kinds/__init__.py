"""The kinds of setting that enforce and audit the VMs' domains."""
