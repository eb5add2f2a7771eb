/* The guest's qdiscs, read through rtnetlink. The host cannot read those of a passed-through port itself. */
#pragma once

#include <linux/netlink.h>

#include "protocol/wire.h"

/* Adds "qdiscs":[...] and a comma, without the kernel's default qdiscs. Adds nothing if the dump fails. */
void qdiscs_write_all(struct tx_buffer *tx_buffer);
/* Adds one RTM_NEWQDISC `message` as a JSON object. Option names are those of partitioner/system/net/qdiscs.py. */
void qdiscs_write_message(struct tx_buffer *tx_buffer, const struct nlmsghdr *message, const char *device);
