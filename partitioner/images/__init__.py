"""Debian roots, the built-in guest, the guest kit and the bundled Python."""
