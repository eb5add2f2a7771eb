#include "protocol/config.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/ether.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define PREFIX "rtpart."
constexpr uint64_t MAX_DURATION_NS = 3660 * 86400 * SECOND;

[[nodiscard]] static bool parse_number(const char **text, uint64_t *number)
{
    char *end;
    if (!isdigit((unsigned char)**text))
        return false;
    errno = 0;
    *number = strtoull(*text, &end, 10);
    *text = end;
    return errno == 0;
}

[[nodiscard]] static bool parse_cpus(const char *text, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    for (;; text++) {
        uint64_t first_cpu, last_cpu;
        if (!parse_number(&text, &first_cpu))
            return false;
        last_cpu = first_cpu;
        if (*text == '-') {
            text++;
            if (!parse_number(&text, &last_cpu))
                return false;
        }
        if (first_cpu > last_cpu || last_cpu >= CPU_SETSIZE)
            return false;
        for (uint64_t cpu = first_cpu; cpu <= last_cpu; cpu++)
            CPU_SET(cpu, cpus);
        if (*text != ',')
            return !*text && CPU_COUNT(cpus) <= MAX_LOOPS;
    }
}

bool config_parse_address(const char *text, uint8_t address[6])
{
    struct ether_addr parsed;
    return strlen(text) == 17 && ether_aton_r(text, &parsed) && memcpy(address, &parsed, sizeof parsed);
}

[[nodiscard]] static bool set_option(struct config *config, const char *key, const char *value, bool strict)
{
    const struct {
        const char *key;
        uint64_t *destination, min, max;
    } numbers[] = {
        {"period", &config->period_ns, 10 * US, 10 * SECOND},
        {"deadline", &config->deadline_ns, 1, 10 * SECOND},
        {"working_set", &config->working_set_bytes, 0, UINT64_C(64) << 30},
        {"span", &config->span_bytes, 0, UINT64_C(64) << 30},
        {"warm_up", &config->warm_up_ns, 0, MAX_DURATION_NS},
        {"pmu", &config->pmu, 0, 1},
        {"reads", &config->read_count, 0, 1 << 24},
        {"id", &config->id, 0, INT64_MAX},
        {"duration", &config->duration_ns, 0, MAX_DURATION_NS},
        {"stall", &config->stall_ns, 0, MAX_DURATION_NS},
        {"phase", &config->phase_ns, 0, 10 * SECOND},
        {"tai", &config->tai_offset_s, 0, 1000},
        {"bus_frame", &config->bus.frame_bytes, BUS_MIN_FRAME_BYTES, 1518},
        {"bus_vlan", &config->bus.vlan, 0, 4094},
        {"bus_priority", &config->bus.priority, 0, 7},
        {"bus_socket_priority", &config->bus.socket_priority, 0, 15},
        {"bus_queue", &config->bus.queue, 0, 1023},
        {"bus_launch", &config->bus.launch_ns, 0, 10 * SECOND},
    };
    const struct {
        const char *key;
        int *destination;
        const char *names[3];
    } choices[] = {
        {"clock", &config->clock, {"free", "host", "port"}},
        {"bus", &config->bus.role, {"off", "controller", "device"}},
        {"bus_socket", &config->bus.socket, {"packet", "xdp"}},
        {"bus_trigger", &config->bus.trigger, {"cycle", "frame"}},
        {"bus_when", &config->bus.when, {"always", "run"}},
    };
    config->has_phase |= strcmp(key, "phase") == 0;
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        if (strcmp(key, choices[i].key) != 0)
            continue;
        for (int choice = 0; choice < 3 && choices[i].names[choice]; choice++) {
            if (strcmp(value, choices[i].names[choice]) == 0) {
                *choices[i].destination = choice;
                return true;
            }
        }
        return false;
    }
    if (strcmp(key, "bus_port") == 0)
        return snprintf(config->bus.port, sizeof config->bus.port, "%s", value) < (int)sizeof config->bus.port;
    if (strcmp(key, "bus_peer") == 0)
        return (config->bus.has_peer = config_parse_address(value, config->bus.peer));
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (strcmp(key, numbers[i].key) == 0) {
            uint64_t *destination = numbers[i].destination;
            return parse_number(&value, destination) && !*value && *destination >= numbers[i].min &&
                   *destination <= numbers[i].max;
        }
    }
    if (strcmp(key, "cpus") == 0)
        return parse_cpus(value, &config->cpus);
    if (strcmp(key, "wake") == 0) {
        config->spin = strcmp(value, "spin") == 0;
        config->observes_user_tasks = strcmp(value, "own") == 0;
        return config->spin || config->observes_user_tasks || strcmp(value, "sleep") == 0;
    }
    if (strcmp(key, "load") == 0)
        return snprintf(config->load, sizeof config->load, "%s", value) < (int)sizeof config->load;
    return !strict;
}

static const char *find_conflict(const struct config *config)
{
    const struct bus_config *bus = &config->bus;
    if (config->deadline_ns > config->period_ns)
        return "rtpart.deadline is longer than rtpart.period";
    if (bus->role != BUS_OFF && !bus->port[0])
        return "rtpart.bus requires rtpart.bus_port";
    if (bus->trigger == BUS_TRIGGER_FRAME && (bus->role != BUS_CONTROLLER || config->spin))
        return "rtpart.bus_trigger=frame requires rtpart.bus=controller and does not support rtpart.wake=spin";
    if (bus->launch_ns != UNSET && (!config->has_phase || bus->socket == BUS_XDP || bus->trigger == BUS_TRIGGER_FRAME))
        return "rtpart.bus_launch requires rtpart.phase, rtpart.bus_socket=packet and rtpart.bus_trigger=cycle";
    return nullptr;
}

bool config_parse_arguments(struct config *config, char *text, bool strict, char error_message[ERROR_MESSAGE_SIZE])
{
    *config = (struct config){.period_ns = 250 * US, .working_set_bytes = 64 << 10, .read_count = 1024};
    config->bus = (struct bus_config){.frame_bytes = 128, .vlan = UNSET, .launch_ns = UNSET};
    char *token;
    while ((token = strsep(&text, " \t\r\n\""))) {
        if (!*token)
            continue;
        char *value = token;
        const char *key = strsep(&value, "=");
        bool has_prefix = strncmp(key, PREFIX, strlen(PREFIX)) == 0;
        if (has_prefix ? !set_option(config, key + strlen(PREFIX), value ? value : "", strict) : strict) {
            snprintf(error_message, ERROR_MESSAGE_SIZE, "invalid agent argument %.60s=%.60s", key, value ? value : "");
            return false;
        }
    }
    if (!config->deadline_ns)
        config->deadline_ns = config->period_ns;
    if (find_conflict(config)) {
        snprintf(error_message, ERROR_MESSAGE_SIZE, "%s", find_conflict(config));
        return false;
    }
    return true;
}
