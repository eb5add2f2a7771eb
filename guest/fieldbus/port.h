/* The fieldbus's network port, through AF_PACKET or AF_XDP. After opening, I/O allocates nothing and never blocks. */
#pragma once

#include <net/if.h>
#include <stddef.h>

#include "common/clock_offset.h"
#include "protocol/config.h"

constexpr int BUS_ETHERTYPE = 0x88b5; /* IEEE 802 Local Experimental EtherType 1 */
constexpr int FRAME_CAPACITY = 1536; /* bytes */
constexpr int TIMESTAMP_OFFSET = 24; /* payload offset at which the XDP program writes the arrival time */

/* `software_ns` is on CLOCK_MONOTONIC and `hardware_ns` on the PTP hardware clock. Each is 0 if unavailable. */
struct timestamp {
    uint64_t software_ns, hardware_ns;
};

struct frame {
    uint8_t bytes[FRAME_CAPACITY];
    size_t size;
    struct timestamp timestamp;
    bool dropped; /* a transmitted frame that missed its launch time */
};

struct xdp_ring {
    _Atomic uint32_t *producer, *consumer;
    void *entries, *mapping;
    size_t mapping_size;
};

struct port {
    /* Returns false if no frame is queued. */
    bool (*receive_frame)(struct port *port, struct frame *frame);
    /* `launch_ns` is a time on CLOCK_TAI, or 0 to send immediately. Returns false on failure. */
    bool (*send_frame)(struct port *port, const struct frame *frame, uint64_t launch_ns);
    /* Reads a transmitted frame with its timestamp, or returns false. nullptr if the socket has no such timestamps. */
    bool (*read_tx_timestamp)(struct port *port, struct frame *frame);

    char name[IF_NAMESIZE];
    uint8_t address[6];
    int index, socket, packet_socket;
    bool has_hardware_timestamps, has_launch_times, zero_copy, native;
    struct clock_offset realtime;
    struct {
        uint8_t *memory;
        struct xdp_ring fill, completion, rx, tx;
        int map, program, link;
    } xdp;
};

/* Opens the interface `config->port`. The descriptors and mappings in `port` stay open until the process exits.
 * On failure, releases them, fills `error_message` and returns false. */
[[nodiscard]] bool port_open_socket(struct port *port, const struct bus_config *config,
                                    char error_message[ERROR_MESSAGE_SIZE]);
/* Also returns true if the driver does not report the carrier state. */
bool port_has_carrier(const struct port *port);
/* Blocks until the socket is readable or `timeout_ns` expires. */
void port_wait_for_frame(struct port *port, uint64_t timeout_ns);
/* Returns the byte offset of the payload, or 0 if `frame` does not have BUS_ETHERTYPE. */
[[nodiscard]] size_t port_find_payload(const struct frame *frame);

/* These return nullptr on success. On failure they set errno and return the ACTION of "cannot ACTION port NAME". */
[[nodiscard]] const char *port_packet_open_socket(struct port *port, const struct bus_config *config);
[[nodiscard]] const char *port_xdp_open_socket(struct port *port, const struct bus_config *config);
/* Releases whatever port_xdp_open_socket has acquired, also after a failure. */
void port_xdp_close_socket(struct port *port);
