/* JSON members with which the host compares runs and converts guest times to its clock. Each ends with a comma. */
#pragma once

#include "protocol/wire.h"

/* Appends "binary", a hash of the agent's executable, or nothing if the executable cannot be opened. */
void host_info_write_binary_hash(struct tx_buffer *tx_buffer);
/* Appends "host_time": the host's CLOCK_REALTIME between two readings of the guest's CLOCK_MONOTONIC.
 * Appends nothing without a ptp_kvm clock. */
void host_info_write_host_time(struct tx_buffer *tx_buffer);
