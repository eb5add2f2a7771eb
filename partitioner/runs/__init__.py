"""Run directories: their format, arrays and histograms."""
