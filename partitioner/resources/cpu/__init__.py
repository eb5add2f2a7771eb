"""Cores, threads and interrupts."""
