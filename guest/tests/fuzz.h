/* Fuzz targets: they accept any bytes and abort if an invariant is violated. libFuzzer and test_fuzz.c run them. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

int fuzz_bus(const uint8_t *data, size_t size);
int fuzz_commands(const uint8_t *data, size_t size);

struct input {
    const uint8_t *data;
    size_t size;
};

/* Copies at most `capacity` bytes to `destination`, and returns their number. */
static inline size_t consume_bytes(struct input *input, void *destination, size_t capacity)
{
    size_t size = capacity < input->size ? capacity : input->size;
    memcpy(destination, input->data, size);
    input->data += size;
    input->size -= size;
    return size;
}

static inline uint64_t consume_number(struct input *input, size_t bytes)
{
    uint64_t number = 0;
    consume_bytes(input, &number, bytes);
    return number;
}
