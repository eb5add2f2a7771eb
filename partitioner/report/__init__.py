"""Statistics, comparisons and acceptance verdicts of runs, and their tables and charts."""
