/* The guest's synchronisation to network time. system/follow-time steers the clock; the agent checks the result. */
#pragma once

#include "protocol/config.h"
#include "protocol/wire.h"

/* Sets the kernel's TAI - UTC to `config->tai_offset_s`. Returns false and sets errno on failure. */
[[nodiscard]] bool timebase_set_tai_offset(const struct config *config);
/* Appends "clock":{...} and a comma, or nothing if `config->clock` is CLOCK_FREE. */
void timebase_write_status(struct tx_buffer *tx_buffer, const struct config *config);
/* igb writes UTC into the PTP hardware clock when it resets the port. This steps that clock back to CLOCK_TAI. */
void timebase_restore_port_clock(const struct config *config);
/* Returns true if the PTP hardware clock has jumped from TAI to UTC.
 * The offsets are CLOCK_TAI minus that clock at two consecutive polls. */
bool timebase_is_reset_to_utc(int64_t previous_offset_ns, int64_t offset_ns, int tai_offset_s);
