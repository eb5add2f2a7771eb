"""One package for each resource, with its planner (`plan`), value types (`settings`) and enforcement (`kinds`)."""
