"""Experiments: a matrix of runs on one machine, from the experiment file to the output directory."""
