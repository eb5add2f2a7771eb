/* The state of ptp4l in this guest, which system/follow-time writes to a file every second. */
#pragma once

#include <stddef.h>

/* Reads "STATE OFFSET_NS" into `text`, which has `size` bytes, and returns it.
 * Returns an empty string if the file is missing or stale. */
const char *ptp_state_read_line(char *text, size_t size);
/* Returns true if the port state is SLAVE or MASTER. */
bool ptp_state_is_locked(void);
