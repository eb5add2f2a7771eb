"""Classifying the cause of a loop's worst cycles from the host's counters and traces."""
