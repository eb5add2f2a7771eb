"""Passed-through devices."""
