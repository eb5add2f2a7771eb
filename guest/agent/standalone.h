/* One fieldbus run without a host, as device or controller, on a machine that has only the agent's binary. */
#pragma once

#include "agent/state.h"

/* Runs for rtpart.duration or until SIGINT or SIGTERM, and prints the counters as JSON on standard output.
 * Returns the exit code: 0, or 2 after printing an error message on standard error. */
[[nodiscard]] int standalone_run_fieldbus(struct agent *agent);
