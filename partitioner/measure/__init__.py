"""Latency measurement: controlling the agents, recording samples and writing the run directory."""
