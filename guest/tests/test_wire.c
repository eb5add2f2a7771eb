#include <string.h>

#include "protocol/wire.h"
#include "tests/check.h"

static char bytes[1024];

static size_t receive_bytes(struct rx_buffer *rx_buffer, const char *source, size_t size)
{
    size_t command_count = 0;
    for (size_t i = 0; i < size; i++)
        command_count += wire_receive_byte(rx_buffer, source[i]);
    return command_count;
}

static size_t make_command(void)
{
    struct tx_buffer tx_buffer = {.bytes = bytes, .capacity = sizeof bytes};
    wire_begin_frame(&tx_buffer);
    wire_append_bytes(&tx_buffer, (char[COMMAND_SIZE]){"rtpart.id=1"}, COMMAND_SIZE);
    wire_end_frame(&tx_buffer, START_RUN);
    return tx_buffer.length;
}

TEST(checksum_matches_standard_crc32)
{
    CHECK(wire_compute_crc32("123456789", 9) == 0xcbf43926u);
}

TEST(receiver_resynchronises_after_truncated_command)
{
    size_t size = make_command();
    for (size_t truncated_size = 0; truncated_size < size; truncated_size++) {
        struct rx_buffer rx_buffer = {0};
        CHECK(receive_bytes(&rx_buffer, bytes, truncated_size) + receive_bytes(&rx_buffer, bytes, size) == 1);
        CHECK(strcmp(rx_buffer.command.text, "rtpart.id=1") == 0);
    }
}

TEST(receiver_drops_command_with_any_corrupt_byte)
{
    size_t size = make_command();
    for (size_t i = 0; i < size; i++) {
        bytes[i] ^= 1;
        CHECK(receive_bytes(&(struct rx_buffer){0}, bytes, size) == 0);
        bytes[i] ^= 1;
    }
}

TEST(string_member_replaces_characters_unsafe_in_json)
{
    struct tx_buffer tx_buffer = {.bytes = bytes, .capacity = sizeof bytes};
    wire_append_string_member(&tx_buffer, "k", "a\"\\\n\xff");
    CHECK(tx_buffer.length == 12 && memcmp(bytes, "\"k\":\"a????\",", 12) == 0);
}

TEST(writer_drops_frame_that_exceeds_capacity)
{
    struct tx_buffer tx_buffer = {.bytes = bytes, .capacity = 40};
    wire_begin_frame(&tx_buffer);
    wire_append_format(&tx_buffer, "more than eight bytes");
    wire_end_frame(&tx_buffer, STATUS);
    CHECK(tx_buffer.length == 0 && tx_buffer.sequence == 1);
}
