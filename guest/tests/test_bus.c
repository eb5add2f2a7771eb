/* Both roles, connected by a simulated link that can drop, delay and duplicate frames. */
#include <string.h>

#include "fieldbus/bus.h"
#include "tests/check.h"

constexpr int QUEUE_CAPACITY = 512;

static struct bus device, controller;
static struct queue {
    struct frame frames[QUEUE_CAPACITY];
    size_t head, tail;
} to_device, to_controller, controller_tx_queue;
static struct {
    int sensor_copies, answer_copies;
    uint64_t gate_delay_ns; /* delays each answer */
} link_model;

static void push_frame(struct queue *queue, const struct frame *frame, uint64_t delay_ns, int copies)
{
    for (int i = 0; i < copies; i++) {
        struct frame *copy = &queue->frames[queue->head++ % QUEUE_CAPACITY];
        *copy = *frame;
        copy->dropped = false;
        uint64_t time_ns = simulated.now_ns + delay_ns;
        copy->timestamp = (struct timestamp){time_ns, controller.port.has_hardware_timestamps ? 2 * time_ns : 0};
    }
}

static bool pop_frame(struct queue *queue, struct frame *frame)
{
    if (queue->head == queue->tail ||
        queue->frames[queue->tail % QUEUE_CAPACITY].timestamp.software_ns > simulated.now_ns)
        return false;
    *frame = queue->frames[queue->tail++ % QUEUE_CAPACITY];
    return true;
}

static bool receive_frame(struct port *port, struct frame *frame)
{
    return pop_frame(port == &device.port ? &to_device : &to_controller, frame);
}

static bool read_tx_timestamp(struct port *port, struct frame *frame)
{
    (void)port;
    return pop_frame(&controller_tx_queue, frame);
}

static bool send_frame(struct port *port, const struct frame *frame, uint64_t launch_ns)
{
    (void)launch_ns;
    if (port == &device.port) {
        push_frame(&to_controller, frame, 10 * US, link_model.sensor_copies);
    } else {
        push_frame(&controller_tx_queue, frame, link_model.gate_delay_ns, 1);
        push_frame(&to_device, frame, link_model.gate_delay_ns + 10 * US, link_model.answer_copies);
    }
    return true;
}

static void init_bus(struct bus *bus, enum bus_role role)
{
    memset(bus, 0, sizeof *bus);
    bus->config = (struct bus_config){.role = role, .frame_bytes = 128, .vlan = 100, .priority = 5};
    bus->port = (struct port){
        .receive_frame = receive_frame, .send_frame = send_frame, .address = {2, 0, 0, 0, 0, (uint8_t)role}};
    bus_start_task(bus, MS, true);
}

static void reset_buses(void)
{
    to_device.tail = to_device.head;
    to_controller.tail = to_controller.head;
    controller_tx_queue.tail = controller_tx_queue.head;
    link_model.sensor_copies = link_model.answer_copies = 1;
    link_model.gate_delay_ns = 0;
    init_bus(&device, BUS_DEVICE);
    init_bus(&controller, BUS_CONTROLLER);
    controller.port.read_tx_timestamp = read_tx_timestamp;
}

static void answer_frames(void)
{
    controller_receive_frames(&controller);
    controller_send_answer(&controller, 0);
}

static void run_cycles(int count, bool answered)
{
    for (int i = 0; i < count; i++) {
        device_run_cycle(&device, 0);
        simulated.now_ns += 100 * US;
        if (answered)
            answer_frames();
        simulated.now_ns += 900 * US;
    }
}

static void finish_run(void)
{
    answer_frames();
    bus_finish_task(&controller);
    bus_finish_task(&device);
}

static bool has_counts(const struct bus_counts *found, uint64_t sent, uint64_t received, uint64_t late,
                       uint64_t duplicate)
{
    return found->sent == sent && found->received == received && found->late == late && found->duplicate == duplicate;
}

TEST(bus_answers_and_times_every_frame_on_lossless_link)
{
    reset_buses();
    run_cycles(100, true);
    finish_run();
    CHECK(has_counts(&device.window.exchanges, 100, 100, 0, 0) &&
          has_counts(&controller.window.sensor, 100, 100, 0, 0));
    const struct bus_statistics *turnaround = &controller.window.statistics[TURNAROUND];
    CHECK(turnaround->count == 100 && turnaround->min == 90 * US && turnaround->max == 90 * US);
    CHECK(device.window.statistics[ROUND_TRIP].max == 110 * US &&
          controller.window.statistics[ROUND_TRIP].min == 110 * US);
    CHECK(controller.head == turnaround->count + controller.window.statistics[ROUND_TRIP].count);
}

TEST(device_sends_tagged_broadcasts_until_first_answer)
{
    reset_buses();
    run_cycles(3, true);
    const struct frame *first = &to_controller.frames[(to_controller.head - 3) % QUEUE_CAPACITY];
    CHECK(first->size == 128);
    CHECK(memcmp(first->bytes, "\xff\xff\xff\xff\xff\xff\2\0\0\0\0\2\x81\0\xa0\x64\x88\xb5RTB1", 22) == 0);
    CHECK(memcmp(to_controller.frames[(to_controller.head - 1) % QUEUE_CAPACITY].bytes, controller.port.address, 6) ==
          0);
}

TEST(both_roles_count_lost_sensor_frames)
{
    reset_buses();
    run_cycles(10, true);
    link_model.sensor_copies = 0;
    run_cycles(3, true);
    link_model.sensor_copies = 1;
    run_cycles(10, true);
    finish_run();
    CHECK(has_counts(&controller.window.sensor, 23, 20, 0, 0) && has_counts(&device.window.exchanges, 23, 20, 0, 0));
}

TEST(controller_counts_lost_answers_from_device_report)
{
    reset_buses();
    run_cycles(10, true);
    link_model.answer_copies = 0;
    run_cycles(4, true);
    link_model.answer_copies = 1;
    run_cycles(1200, true);
    finish_run();
    const struct bus_counts *reported = &controller.window.exchanges;
    CHECK(has_counts(&controller.window.sensor, 1214, 1214, 0, 0) && reported->sent - reported->received == 4);
    CHECK(controller.window.statistics[ROUND_TRIP].count == 1208);
}

TEST(both_roles_count_losses_after_permanent_link_failure)
{
    reset_buses();
    run_cycles(10, true);
    link_model.sensor_copies = 0;
    run_cycles(50, true);
    CHECK(controller.overdue == 49);
    finish_run();
    CHECK(has_counts(&controller.window.sensor, 59, 10, 0, 0) && has_counts(&device.window.exchanges, 60, 10, 0, 0));
}

TEST(bus_counts_duplicates_separately_from_received_frames)
{
    reset_buses();
    link_model.sensor_copies = 2;
    link_model.answer_copies = 3;
    run_cycles(10, true);
    finish_run();
    CHECK(has_counts(&controller.window.sensor, 10, 10, 0, 10) && has_counts(&device.window.exchanges, 10, 10, 0, 20));
}

TEST(bus_receives_reordered_frames)
{
    reset_buses();
    run_cycles(1, true);
    run_cycles(2, false);
    struct frame *frames[] = {&to_controller.frames[to_controller.tail % QUEUE_CAPACITY],
                              &to_controller.frames[(to_controller.tail + 1) % QUEUE_CAPACITY]};
    struct frame earlier = *frames[0];
    *frames[0] = *frames[1];
    *frames[1] = earlier;
    answer_frames();
    simulated.now_ns += 10 * US;
    finish_run();
    CHECK(controller.window.sensor.received == 3 && device.window.exchanges.received == 3);
}

TEST(controller_answers_backlog_with_one_frame_and_counts_late_frames)
{
    reset_buses();
    run_cycles(2, true);
    run_cycles(5, false);
    size_t before = to_device.head;
    run_cycles(1, true);
    finish_run();
    CHECK(to_device.head == before + 1);
    CHECK(has_counts(&controller.window.sensor, 8, 8, 5, 0) && has_counts(&device.window.exchanges, 8, 8, 5, 0));
}

TEST(turnaround_includes_gate_delay)
{
    reset_buses();
    link_model.gate_delay_ns = 500 * US;
    run_cycles(5, true);
    finish_run();
    CHECK(controller.window.statistics[TURNAROUND].min == 590 * US && controller.window.hardware_stamped == 0);
}

TEST(latency_uses_hardware_timestamps_if_start_and_end_have_one)
{
    reset_buses();
    controller.port.has_hardware_timestamps = true;
    run_cycles(5, true);
    finish_run();
    CHECK(controller.window.statistics[TURNAROUND].max == 180 * US && controller.window.hardware_stamped == 5);
    CHECK(device.window.statistics[ROUND_TRIP].max == 110 * US && device.window.hardware_stamped == 0);
}

TEST(controller_counts_missed_launch_time_as_unsent_without_sample)
{
    reset_buses();
    link_model.gate_delay_ns = 500 * US;
    link_model.answer_copies = 0;
    run_cycles(1, true);
    controller_tx_queue.frames[controller_tx_queue.tail % QUEUE_CAPACITY].dropped = true;
    finish_run();
    CHECK(controller.window.unsent == 1 && controller.window.statistics[TURNAROUND].count == 0);
    CHECK(has_counts(&device.window.exchanges, 1, 0, 0, 0));
}

TEST(device_restart_causes_no_duplicates_or_losses)
{
    reset_buses();
    run_cycles(20, true);
    init_bus(&device, BUS_DEVICE);
    run_cycles(20, true);
    finish_run();
    CHECK(has_counts(&controller.window.sensor, 40, 40, 0, 0));
}

TEST(controller_ignores_other_peers_and_malformed_frames)
{
    reset_buses();
    controller.config.has_peer = true;
    run_cycles(3, true);
    controller.config.has_peer = false;
    const size_t corrupt_offsets[] = {0, 16, 18, 22, 41, 57};
    for (size_t i = 0; i < sizeof corrupt_offsets / sizeof *corrupt_offsets; i++) {
        run_cycles(1, false);
        to_controller.frames[to_controller.tail % QUEUE_CAPACITY].bytes[corrupt_offsets[i]] ^= 0x40;
        answer_frames();
    }
    run_cycles(1, false);
    to_controller.frames[to_controller.tail % QUEUE_CAPACITY].size = 60;
    answer_frames();
    CHECK(controller.window.sensor.received == 0);
}

TEST(device_counts_beyond_slot_capacity_without_controller)
{
    reset_buses();
    link_model.sensor_copies = 0;
    for (unsigned i = 0; i < 3 * BUS_SLOT_COUNT; i++, simulated.now_ns += 10 * US)
        device_run_cycle(&device, 0);
    bus_finish_task(&device);
    CHECK(has_counts(&device.window.exchanges, 3 * BUS_SLOT_COUNT, 0, 0, 0));
}

static bool is_valid_config(const char *arguments)
{
    char text[256], error_message[ERROR_MESSAGE_SIZE];
    struct config config;
    return config_parse_arguments(&config, strcpy(text, arguments), true, error_message);
}

TEST(config_rejects_invalid_or_conflicting_fieldbus_arguments)
{
    CHECK(is_valid_config("rtpart.bus=device rtpart.bus_port=a rtpart.phase=0 rtpart.bus_launch=5"));
    CHECK(!is_valid_config("rtpart.bus=device rtpart.bus_port=a rtpart.bus_launch=5"));
    CHECK(!is_valid_config("rtpart.bus=device rtpart.bus_port=a rtpart.bus_trigger=frame"));
    CHECK(!is_valid_config("rtpart.bus=device") && !is_valid_config("rtpart.bus=slave") &&
          !is_valid_config("rtpart.bus_frame=81"));
    CHECK(!is_valid_config("rtpart.bus_peer=02:00:00:00:00") &&
          !is_valid_config("rtpart.bus_port=a-name-that-is-too-long"));
}

static bool read_stepped_tx_timestamp(struct port *port, struct frame *frame)
{
    (void)port;
    bool has_frame = pop_frame(&to_controller, frame);
    frame->timestamp.software_ns += 3600 * SECOND;
    return has_frame;
}

TEST(future_tx_timestamp_does_not_block_end_of_run)
{
    reset_buses();
    device.port.read_tx_timestamp = read_stepped_tx_timestamp;
    uint64_t start_ns = simulated.now_ns;
    run_cycles(3, false);
    bus_finish_task(&device);
    CHECK(simulated.now_ns - start_ns < 2 * BUS_ANSWER_TIMEOUT_NS && has_counts(&device.total.exchanges, 3, 0, 0, 0));
}

TEST(stale_frame_adds_no_samples_from_previous_run)
{
    reset_buses();
    const struct frame *first = &to_controller.frames[to_controller.head % QUEUE_CAPACITY];
    run_cycles(5, true);
    bus_finish_task(&controller);
    controller.window = (struct bus_counters){0};
    bus_start_task(&controller, MS, true);
    push_frame(&to_controller, first, 0, 1);
    run_cycles(1, true);
    finish_run();
    CHECK(controller.window.sensor.received == 2 && controller.window.statistics[TURNAROUND].count == 2);
}
