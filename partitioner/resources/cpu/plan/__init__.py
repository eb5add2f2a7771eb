"""Pure planning of cores, threads and interrupts."""
