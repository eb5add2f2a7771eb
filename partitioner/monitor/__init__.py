"""Watching a running partition: a live view, and Prometheus metrics."""
