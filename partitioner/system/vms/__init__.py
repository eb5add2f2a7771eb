"""libvirt, and the recorded state of each VM."""
