/* The serving thread's side of the fieldbus. */
#include <inttypes.h>

#include "common/ptp_state.h"
#include "fieldbus/bus.h"

constexpr int SAMPLES_PER_FRAME = 4096;

void bus_update_readiness(struct bus *bus, bool has_carrier, bool is_locked)
{
    uint64_t elapsed_ns = clock_read_monotonic() - bus->open_time_ns;
    bus->has_lost_carrier |= !has_carrier;
    if (!has_carrier)
        bus->ready = elapsed_ns >= BUS_CARRIER_TIMEOUT_NS;
    else
        bus->ready = !(bus->needs_ptp_lock && bus->has_lost_carrier) || is_locked || elapsed_ns >= BUS_LOCK_TIMEOUT_NS;
}

void bus_connect_port(struct bus *bus)
{
    if (bus->config.role == BUS_OFF || bus->ready)
        return;
    if (!bus->is_open) {
        bus->is_open = port_open_socket(&bus->port, &bus->config, bus->error_message);
        bus->open_time_ns = clock_read_monotonic();
    }
    /* igc in Linux 6.1 and 6.12 resets the port when an XDP program is attached. */
    if (bus->is_open)
        bus_update_readiness(bus, port_has_carrier(&bus->port), ptp_state_is_locked());
}

void bus_write_samples(struct bus *bus, struct tx_buffer *tx_buffer)
{
    for (uint64_t head = bus->head; bus->tail < head;) {
        wire_begin_frame(tx_buffer);
        for (size_t count = 0; count < SAMPLES_PER_FRAME && bus->tail < head; count++, bus->tail++)
            wire_append_bytes(tx_buffer, &bus->ring[bus->tail % BUS_RING_CAPACITY], sizeof *bus->ring);
        wire_end_frame(tx_buffer, BUS_SAMPLES);
    }
}

void bus_write_port_status(const struct bus *bus, struct tx_buffer *tx_buffer)
{
    const struct bus_config *config = &bus->config;
    const struct port *port = &bus->port;
    if (config->role == BUS_OFF)
        return;
    wire_append_format(tx_buffer, "\"fieldbus\":{");
    wire_append_string_member(tx_buffer, "problem", bus->error_message);
    wire_append_string_member(tx_buffer, "port", bus->is_open ? port->name : config->port);
    wire_append_string_member(tx_buffer, "role", config->role == BUS_DEVICE ? "device" : "controller");
    wire_append_string_member(tx_buffer, "trigger", config->trigger == BUS_TRIGGER_FRAME ? "frame" : "cycle");
    wire_append_string_member(tx_buffer, "socket", config->socket == BUS_XDP ? "xdp" : "packet");
    if (bus->is_open && config->socket == BUS_XDP)
        wire_append_string_member(tx_buffer, "xdp_mode",
                                  port->zero_copy ? "zero-copy"
                                  : port->native  ? "copy"
                                                  : "generic");
    wire_append_string_member(tx_buffer, "timestamps", port->has_hardware_timestamps ? "hardware" : "software");
    wire_append_format(tx_buffer, "\"launch_times\":%s,\"frame_bytes\":%" PRIu64 "},",
                       port->has_launch_times ? "true" : "false", config->frame_bytes);
}

static void add_counts(struct tx_buffer *tx_buffer, const char *key, const struct bus_counts *counts, uint64_t overdue)
{
    /* Read `received` first, because the real-time thread increments `sent` first. */
    uint64_t received = counts->received, sent = counts->sent + overdue;
    wire_append_format(tx_buffer, "\"%s\":{\"sent\":%" PRIu64 ",\"received\":%" PRIu64 ",\"lost\":%" PRIu64 ",", key,
                       sent, received, sent - received);
    wire_append_format(tx_buffer, "\"late\":%" PRIu64 ",\"duplicate\":%" PRIu64 "},", counts->late, counts->duplicate);
}

static void add_statistics(struct tx_buffer *tx_buffer, const char *key, const struct bus_statistics *statistics)
{
    wire_append_format(tx_buffer,
                       "\"%s\":{\"count\":%" PRIu64 ",\"min\":%" PRIu64 ",\"max\":%" PRIu64 ",\"sum\":%" PRIu64 "},",
                       key, statistics->count, statistics->min, statistics->max, statistics->sum);
}

void bus_write_counters(const struct bus *bus, struct tx_buffer *tx_buffer, bool for_run)
{
    const struct bus_counters *counters = for_run ? &bus->window : &bus->total;
    if (bus->config.role == BUS_OFF)
        return;
    wire_append_format(tx_buffer, "\"fieldbus\":{");
    if (bus->config.role == BUS_CONTROLLER)
        add_counts(tx_buffer, "sensor", &counters->sensor, for_run ? 0 : bus->overdue);
    add_counts(tx_buffer, "exchanges", &counters->exchanges, 0);
    add_statistics(tx_buffer, "turnaround_ns", &counters->statistics[TURNAROUND]);
    add_statistics(tx_buffer, "round_trip_ns", &counters->statistics[ROUND_TRIP]);
    wire_append_format(tx_buffer, "\"unsent\":%" PRIu64 ",\"hardware_stamped\":%" PRIu64 "},", counters->unsent,
                       counters->hardware_stamped);
}
