/* Frames between the agent and the host. docs/architecture.md describes them; the host's side is wire.py. */
#pragma once

#include <stddef.h>
#include <stdint.h>

constexpr uint32_t WIRE_MAGIC = 0x415452f7;
constexpr uint16_t WIRE_VERSION = 1;
constexpr size_t MAX_PAYLOAD_BYTES = 256 << 10;
constexpr size_t COMMAND_SIZE = 512;

enum frame_type { HELLO = 1, STATUS, SAMPLES, BUS_SAMPLES = 8, REQUEST_HELLO = 64, START_RUN, START_LOAD, STOP };

struct header {
    uint32_t magic;
    uint16_t version, type;
    uint32_t length, sequence;
    uint64_t boot_id;
    uint32_t payload_crc, header_crc;
};

/* Commands have a fixed size, so the receiver always resynchronises after a truncated or corrupt one. */
struct command {
    struct header header;
    char text[COMMAND_SIZE];
};

struct rx_buffer {
    struct command command;
    size_t length;
};

struct tx_buffer {
    char *bytes; /* allocated by the caller */
    size_t capacity, length, written_length, frame_start;
    bool overflow; /* an append since wire_begin_frame did not fit */
    uint32_t sequence;
    uint64_t boot_id;
};

uint32_t wire_compute_crc32(const void *bytes, size_t size);
/* Returns true if `byte` completes a valid command. It stays in `rx_buffer->command` until the next call. */
[[nodiscard]] bool wire_receive_byte(struct rx_buffer *rx_buffer, char byte);

void wire_begin_frame(struct tx_buffer *tx_buffer);
/* Appends nothing and sets `tx_buffer->overflow` if `size` bytes do not fit. */
void wire_append_bytes(struct tx_buffer *tx_buffer, const void *bytes, size_t size);
/* Appends printf-style text, truncated to 511 bytes. */
[[gnu::format(printf, 2, 3)]] void wire_append_format(struct tx_buffer *tx_buffer, const char *format, ...);
/* Appends "key":"text" and a comma, or nothing if `text` is empty.
 * Replaces quotes, backslashes and bytes outside printable ASCII with '?'. */
void wire_append_string_member(struct tx_buffer *tx_buffer, const char *key, const char *text);
/* Fills in the header and returns the payload's CRC.
 * A frame that did not fit is dropped: this returns 0 and leaves a gap in the sequence numbers. */
uint32_t wire_end_frame(struct tx_buffer *tx_buffer, enum frame_type type);
/* Removes the frame that wire_end_frame has just completed, and reuses its sequence number. */
void wire_discard_frame(struct tx_buffer *tx_buffer);
