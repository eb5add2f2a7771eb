"""Tests of effects that a read-back cannot verify. Each restores the machine afterwards."""
