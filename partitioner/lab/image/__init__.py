"""The disks that a lab host boots from."""
