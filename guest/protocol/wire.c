#include "protocol/wire.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static_assert(sizeof(struct header) == 32, "the header has no padding");

uint32_t wire_compute_crc32(const void *bytes, size_t size)
{
    static uint32_t table[256];
    if (!table[1]) {
        for (uint32_t i = 0; i < 256; i++) {
            table[i] = i;
            for (int bit = 0; bit < 8; bit++)
                table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xedb88320u : 0);
        }
    }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++)
        crc = crc >> 8 ^ table[(crc ^ ((const uint8_t *)bytes)[i]) & 0xff];
    return ~crc;
}

bool wire_receive_byte(struct rx_buffer *rx_buffer, char byte)
{
    struct command *command = &rx_buffer->command;
    char *bytes = (char *)command;
    if (rx_buffer->length == sizeof *command)
        memmove(bytes, bytes + 1, --rx_buffer->length);
    bytes[rx_buffer->length++] = byte;
    const struct header *header = &command->header;
    if (rx_buffer->length < sizeof *command || header->magic != WIRE_MAGIC || header->version != WIRE_VERSION ||
        header->length != COMMAND_SIZE ||
        header->header_crc != wire_compute_crc32(header, offsetof(struct header, header_crc)) ||
        header->payload_crc != wire_compute_crc32(command->text, COMMAND_SIZE))
        return false;
    command->text[COMMAND_SIZE - 1] = '\0';
    rx_buffer->length = 0;
    return true;
}

void wire_begin_frame(struct tx_buffer *tx_buffer)
{
    tx_buffer->frame_start = tx_buffer->length;
    tx_buffer->overflow = false;
    wire_append_bytes(tx_buffer, &(struct header){0}, sizeof(struct header));
}

void wire_append_bytes(struct tx_buffer *tx_buffer, const void *bytes, size_t size)
{
    if (size > tx_buffer->capacity - tx_buffer->length) {
        tx_buffer->overflow = true;
        return;
    }
    memcpy(tx_buffer->bytes + tx_buffer->length, bytes, size);
    tx_buffer->length += size;
}

void wire_append_format(struct tx_buffer *tx_buffer, const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    wire_append_bytes(tx_buffer, text, strlen(text));
}

void wire_append_string_member(struct tx_buffer *tx_buffer, const char *key, const char *text)
{
    if (!*text)
        return;
    wire_append_format(tx_buffer, "\"%s\":\"", key);
    for (; *text; text++)
        wire_append_bytes(tx_buffer, *text < ' ' || *text > '~' || *text == '"' || *text == '\\' ? "?" : text, 1);
    wire_append_format(tx_buffer, "\",");
}

uint32_t wire_end_frame(struct tx_buffer *tx_buffer, enum frame_type type)
{
    struct header header = {.magic = WIRE_MAGIC,
                            .version = WIRE_VERSION,
                            .type = (uint16_t)type,
                            .sequence = tx_buffer->sequence++,
                            .boot_id = tx_buffer->boot_id};
    size_t size = tx_buffer->length - tx_buffer->frame_start;
    if (tx_buffer->overflow || size > sizeof header + MAX_PAYLOAD_BYTES) {
        tx_buffer->length = tx_buffer->frame_start;
        return 0;
    }
    char *start = tx_buffer->bytes + tx_buffer->frame_start;
    header.length = (uint32_t)(size - sizeof header);
    header.payload_crc = wire_compute_crc32(start + sizeof header, header.length);
    header.header_crc = wire_compute_crc32(&header, offsetof(struct header, header_crc));
    memcpy(start, &header, sizeof header);
    return header.payload_crc;
}

void wire_discard_frame(struct tx_buffer *tx_buffer)
{
    tx_buffer->length = tx_buffer->frame_start;
    tx_buffer->sequence--;
}
