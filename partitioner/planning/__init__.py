"""Computing a plan from a spec and a machine, with no I/O."""
