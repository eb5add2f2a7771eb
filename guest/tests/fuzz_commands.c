/* Fuzzes the agent's side of the channel with arbitrary bytes, and with valid frames that contain arbitrary text. */
#include <assert.h>
#include <stdlib.h>

#include "agent/agent.h"
#include "common/clock.h"
#include "tests/check.h"
#include "tests/fuzz.h"

constexpr int MAX_WORKING_SET_BYTES = 1 << 16;

static struct agent agent;
static struct rx_buffer rx_buffer;

/* Returns false if `arguments` request a working set that is too large to allocate many times per second. */
static bool check_arguments(const char *arguments)
{
    char text[COMMAND_SIZE], error_message[ERROR_MESSAGE_SIZE] = "";
    struct config config;
    memcpy(text, arguments, sizeof text);
    bool is_valid = config_parse_arguments(&config, text, true, error_message);
    assert(is_valid == !error_message[0]);
    if (is_valid)
        assert(config.period_ns >= 10 * US && config.deadline_ns <= config.period_ns &&
               CPU_COUNT(&config.cpus) <= MAX_LOOPS);
    return !is_valid ||
           (config.working_set_bytes <= MAX_WORKING_SET_BYTES && config.span_bytes <= MAX_WORKING_SET_BYTES);
}

/* After any input, the agent writes complete frames of printable text, and the last one is a status. */
static void check_report(void)
{
    struct tx_buffer *tx_buffer = &agent.tx_buffer;
    struct header header = {0};
    tx_buffer->length = 0;
    agent_write_report(&agent);
    for (size_t offset = 0; offset < tx_buffer->length; offset += sizeof header + header.length) {
        memcpy(&header, tx_buffer->bytes + offset, sizeof header);
        const char *text = tx_buffer->bytes + offset + sizeof header;
        size_t quote_count = 0;
        for (size_t i = 0; i < header.length; i++) {
            assert(text[i] >= ' ' && text[i] <= '~' && text[i] != '\\');
            quote_count += text[i] == '"';
        }
        assert(quote_count % 2 == 0);
    }
    assert(header.type == STATUS);
}

static size_t receive_bytes(const char *bytes, size_t size)
{
    size_t command_count = 0;
    for (size_t i = 0; i < size; i++) {
        if (wire_receive_byte(&rx_buffer, bytes[i])) {
            command_count++;
            if (check_arguments(rx_buffer.command.text))
                agent_handle_command(&agent, &rx_buffer.command);
        }
    }
    return command_count;
}

int fuzz_commands(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    rx_buffer.length = 0;
    if (!agent_start_loops(&agent, (char[]){""}, true))
        abort();
    /* A loop without a thread. An agent with a loop starts no load, so no input can execute a program. */
    agent.loop_count = 1;
    agent.loops[0].started = true;
    while (input.size) {
        char text[COMMAND_SIZE] = "", framed[sizeof(struct command)];
        uint64_t selector = consume_number(&input, 1);
        const uint8_t *end = memchr(input.data, ';', input.size);
        size_t length = end ? (size_t)(end - input.data) : input.size;
        length = consume_bytes(&input, text, length < sizeof text ? length : sizeof text);
        consume_number(&input, 1);
        struct tx_buffer tx_buffer = {.bytes = framed, .capacity = sizeof framed};
        wire_begin_frame(&tx_buffer);
        wire_append_bytes(&tx_buffer, text, sizeof text);
        wire_end_frame(&tx_buffer, (enum frame_type)(REQUEST_HELLO + (selector & 7)));
        receive_bytes(selector & 8 ? framed : text, selector & 16 ? length : 0);
        assert(receive_bytes(framed, sizeof framed) >= 1);
        if (selector & 32 && agent.loops[0].phase == RUN_REQUESTED)
            agent.loops[0].phase = RUN_FINISHED;
        check_report();
    }
    workload_destroy_state(&agent.loops[0].run.workload);
    free(agent.tx_buffer.bytes);
    free(agent.loops);
    free(agent.bus);
    return 0;
}
