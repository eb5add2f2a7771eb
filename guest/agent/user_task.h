/* User tasks that link librtpart.a. The agent only observes them: it never starts, stops, migrates or blocks one. */
#pragma once

#include "agent/state.h"

constexpr size_t MAX_USER_TASKS = 16;

/* Between runs, attaches new tasks and detaches those that have exited. During a run, opens and closes their
 * measurement windows. Does nothing unless rtpart.wake=own. */
void user_task_poll_all(struct agent *agent);
