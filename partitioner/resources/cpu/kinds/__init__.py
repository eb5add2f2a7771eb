"""The kinds of setting that enforce and audit cores, threads and interrupts."""
