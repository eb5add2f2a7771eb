/* The agent's two JSON messages. Each function appends one frame to `agent->tx_buffer`. */
#pragma once

#include "agent/state.h"

/* Appends nothing if the hello is unchanged and the host has not requested it. */
void status_write_hello(struct agent *agent);
void status_write_status(struct agent *agent);
