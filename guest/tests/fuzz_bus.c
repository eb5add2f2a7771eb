/* Fuzzes one fieldbus role with arbitrary frames at arbitrary times. */
#include <assert.h>

#include "fieldbus/bus.h"
#include "tests/check.h"
#include "tests/fuzz.h"

constexpr int QUEUE_CAPACITY = 16;

static struct bus bus;
static struct queue {
    struct frame frames[QUEUE_CAPACITY];
    size_t head, tail;
} rx_queue, tx_queue;

static void push_frame(struct queue *queue, const struct frame *frame)
{
    if (queue->head - queue->tail < QUEUE_CAPACITY)
        queue->frames[queue->head++ % QUEUE_CAPACITY] = *frame;
}

static bool pop_frame(struct queue *queue, struct frame *frame)
{
    if (queue->head == queue->tail)
        return false;
    *frame = queue->frames[queue->tail++ % QUEUE_CAPACITY];
    return true;
}

static bool receive_frame(struct port *port, struct frame *frame)
{
    (void)port;
    return pop_frame(&rx_queue, frame);
}

static bool read_tx_timestamp(struct port *port, struct frame *frame)
{
    (void)port;
    return pop_frame(&tx_queue, frame);
}

static bool send_frame(struct port *port, const struct frame *frame, uint64_t launch_ns)
{
    (void)port, (void)launch_ns;
    assert(frame->size == bus.config.frame_bytes && port_find_payload(frame));
    push_frame(&tx_queue, frame);
    return true;
}

/* Builds a frame that passes validation, usually with a sequence number near `bus.newest`. */
static void make_plausible_frame(struct input *input, struct frame *frame)
{
    struct bus_payload payload = {.magic = BUS_MAGIC, .kind = bus.config.role == BUS_DEVICE ? ANSWER : SENSOR};
    uint64_t selector = consume_number(input, 1);
    payload.session = selector & 1 ? selector >> 6 : bus.session;
    payload.sequence =
        selector & 2 ? consume_number(input, 6) : bus.newest + (uint64_t)(int8_t)consume_number(input, 1);
    payload.period_ns = selector & 4 ? consume_number(input, 8) : MS;
    payload.round_trip_ns = selector & 8 ? consume_number(input, 6) : 0;
    consume_bytes(input, &payload.report, selector & 16 ? sizeof payload.report : 0);
    memset(frame->bytes, 0xff, 12);
    memcpy(frame->bytes + 12, (uint8_t[]){BUS_ETHERTYPE >> 8, BUS_ETHERTYPE & 0xff}, 2);
    memcpy(frame->bytes + 14, &payload, sizeof payload);
    frame->size = 14 + sizeof payload;
}

static void deliver_frame(struct input *input, uint64_t selector)
{
    struct frame frame = {.timestamp.software_ns = selector & 8 ? consume_number(input, 8) : simulated.now_ns,
                          .dropped = selector & 16};
    frame.timestamp.hardware_ns = selector & 32 ? consume_number(input, 2) : 0;
    if (selector & 1)
        make_plausible_frame(input, &frame);
    else
        frame.size = consume_bytes(input, frame.bytes, consume_number(input, 1));
    push_frame(selector & 64 ? &tx_queue : &rx_queue, &frame);
}

static void run_cycle(void)
{
    if (bus.config.role == BUS_DEVICE) {
        device_run_cycle(&bus, 0);
    } else {
        assert(controller_receive_frames(&bus) <= simulated.now_ns);
        controller_send_answer(&bus, 0);
    }
}

/* The host rejects a status whose counts are inconsistent or exceed 63 bits. */
static void check_counters(const struct bus_counters *counters)
{
    const struct bus_counts *counts[] = {&counters->sensor, &counters->exchanges};
    for (size_t i = 0; i < 2; i++) {
        const struct bus_statistics *statistics = &counters->statistics[i];
        assert(counts[i]->late <= counts[i]->received && counts[i]->received <= counts[i]->sent);
        assert(counts[i]->sent + bus.overdue <= INT64_MAX);
        assert(statistics->min <= statistics->max && statistics->max <= statistics->sum &&
               statistics->sum <= INT64_MAX);
    }
}

int fuzz_bus(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    uint64_t setup = consume_number(&input, 1);
    simulated = (struct simulated){.now_ns = 100 * SECOND};
    rx_queue.tail = rx_queue.head;
    tx_queue.tail = tx_queue.head;
    memset(&bus, 0, sizeof bus);
    bus.config = (struct bus_config){.role = setup & 1 ? BUS_DEVICE : BUS_CONTROLLER,
                                     .frame_bytes = BUS_MIN_FRAME_BYTES,
                                     .vlan = setup & 2 ? 100 : UNSET,
                                     .when = setup & 4 ? BUS_IN_RUNS : BUS_ALWAYS};
    bus.port = (struct port){.receive_frame = receive_frame,
                             .send_frame = send_frame,
                             .read_tx_timestamp = setup & 8 ? read_tx_timestamp : nullptr,
                             .has_hardware_timestamps = setup & 16};
    bus_start_task(&bus, MS, setup & 32);
    while (input.size) {
        uint64_t selector = consume_number(&input, 1);
        if ((selector & 7) < 4) {
            deliver_frame(&input, selector);
        } else if ((selector & 7) < 7) {
            simulated.now_ns += UINT64_C(1) << (selector >> 3);
            run_cycle();
        } else {
            uint64_t start_ns = simulated.now_ns;
            bus_finish_task(&bus);
            assert(simulated.now_ns - start_ns < 2 * BUS_ANSWER_TIMEOUT_NS);
            bus.window = (struct bus_counters){0};
            bus_start_task(&bus, MS, selector & 8);
        }
        check_counters(&bus.total);
        check_counters(&bus.window);
    }
    return 0;
}
