/* Starts the loops, handles the host's commands and writes the reports. Only the serving thread calls these. */
#pragma once

#include "agent/state.h"

/* Initialises `agent` from `arguments`, which it modifies, and starts a loop on each CPU in rtpart.cpus.
 * Invalid arguments start no loop and set `agent->error_message`; `strict` is as in config_parse_arguments.
 * Returns false only if an allocation fails. `agent` owns its `loops`, `bus` and `tx_buffer.bytes`. */
[[nodiscard]] bool agent_start_loops(struct agent *agent, char *arguments, bool strict);
/* Ignores an unknown command type. May modify `command->text`. */
void agent_handle_command(struct agent *agent, struct command *command);
/* Cancels the current and the queued run, and terminates the load. The loops keep running. */
void agent_stop_run_and_load(struct agent *agent);
/* Advances the run and fills `agent->tx_buffer`, which must be empty, with a hello if it has changed or was
 * requested, the new samples, and a status that counts them. */
void agent_write_report(struct agent *agent);
