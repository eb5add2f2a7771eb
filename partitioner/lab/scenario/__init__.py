"""Scenario files: their types, loading, steps and checks."""
