/* The arguments rtpart.bus and rtpart.bus_KEY. */
#pragma once

#include <stdint.h>

constexpr uint64_t UNSET = UINT64_MAX;
constexpr int BUS_MIN_FRAME_BYTES = 82;

/* config.c lists the names of these values in the same order, and stores them through an `int *`. */
enum bus_role : int { BUS_OFF, BUS_CONTROLLER, BUS_DEVICE };
enum bus_socket : int { BUS_PACKET, BUS_XDP };
enum bus_trigger : int { BUS_TRIGGER_CYCLE, BUS_TRIGGER_FRAME };
enum bus_activation : int { BUS_ALWAYS, BUS_IN_RUNS };

struct bus_config {
    enum bus_role role;
    enum bus_socket socket;
    enum bus_trigger trigger;
    enum bus_activation when;
    char port[18]; /* interface name or MAC address */
    uint8_t peer[6];
    bool has_peer;
    uint64_t frame_bytes; /* including the header, excluding the FCS */
    uint64_t vlan; /* UNSET for untagged frames */
    uint64_t priority, socket_priority, queue;
    uint64_t launch_ns; /* after the release; UNSET to send immediately */
};
