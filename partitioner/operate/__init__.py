"""Starting, stopping and watching the VMs of an applied plan."""
