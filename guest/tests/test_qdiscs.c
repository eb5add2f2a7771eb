#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <string.h>

#include "agent/qdiscs.h"
#include "tests/check.h"

static struct {
    struct nlmsghdr header;
    struct tcmsg body;
    char attributes[512];
} message;
static size_t size;
static char json[1024];

/* Returns the attribute's offset, for end_nested_attribute. */
static size_t add_attribute(uint16_t type, const void *payload, size_t payload_size)
{
    size_t offset = size;
    struct nlattr header = {(uint16_t)(sizeof header + payload_size), type};
    memcpy(message.attributes + offset, &header, sizeof header);
    memcpy(message.attributes + offset + sizeof header, payload, payload_size);
    size += (header.nla_len + 3u) & ~3u;
    return offset;
}

static void end_nested_attribute(size_t offset)
{
    memcpy(message.attributes + offset, &(uint16_t){(uint16_t)(size - offset)}, sizeof(uint16_t));
}

static void add_schedule(int64_t base_time)
{
    add_attribute(TCA_TAPRIO_ATTR_SCHED_BASE_TIME, &base_time, sizeof base_time);
    size_t list = add_attribute(TCA_TAPRIO_ATTR_SCHED_ENTRY_LIST, "", 0);
    for (uint32_t mask = 1; mask <= 2; mask++) {
        size_t entry = add_attribute(TCA_TAPRIO_SCHED_ENTRY, "", 0);
        add_attribute(TCA_TAPRIO_SCHED_ENTRY_GATE_MASK, &mask, sizeof mask);
        add_attribute(TCA_TAPRIO_SCHED_ENTRY_INTERVAL, &(uint32_t){60000 * mask}, sizeof(uint32_t));
        end_nested_attribute(entry);
    }
    end_nested_attribute(list);
}

static void build_taprio(bool is_pending)
{
    size = 0;
    add_attribute(TCA_KIND, "taprio", sizeof "taprio");
    size_t options = add_attribute(TCA_OPTIONS, "", 0);
    struct tc_mqprio_qopt map = {.num_tc = 2, .prio_tc_map = {1}, .count = {1, 1}, .offset = {0, 1}};
    add_attribute(TCA_TAPRIO_ATTR_PRIOMAP, &map, sizeof map);
    add_attribute(TCA_TAPRIO_ATTR_FLAGS, &(uint32_t){2}, sizeof(uint32_t));
    size_t class = add_attribute(12 | NLA_F_NESTED, "", 0);
    for (uint16_t type = 1; type <= 3; type++)
        add_attribute(type, &(uint32_t[]){1, 7486, 2}[type - 1], sizeof(uint32_t));
    end_nested_attribute(class);
    add_schedule(5);
    if (is_pending) {
        size_t pending = add_attribute(TCA_TAPRIO_ATTR_ADMIN_SCHED, "", 0);
        add_schedule(-7);
        end_nested_attribute(pending);
    }
    end_nested_attribute(options);
}

static const char *describe_message(size_t attribute_size)
{
    struct tx_buffer tx_buffer = {.bytes = memset(json, 0, sizeof json), .capacity = sizeof json - 1};
    message.header.nlmsg_len = (uint32_t)NLMSG_LENGTH(sizeof message.body + attribute_size);
    message.body = (struct tcmsg){.tcm_handle = 1, .tcm_parent = TC_H_ROOT};
    qdiscs_write_message(&tx_buffer, &message.header, "field");
    return json;
}

TEST(offloaded_taprio_reports_gates_and_traffic_classes)
{
    build_taprio(false);
    CHECK(strcmp(describe_message(size),
                 "{\"device\":\"field\",\"kind\":\"taprio\",\"map\":[1,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0],"
                 "\"queues\":[[1,0],[1,1]],\"hw\":0,\"gates\":[[1,60000],[2,120000]],\"pending\":false,\"base_ns\":5,"
                 "\"flags\":2,\"max_sdu\":[[1,7486]],\"preemptible\":[1],\"handle\":1,\"parent\":4294967295}") == 0);
}

TEST(taprio_reports_pending_schedule_instead_of_running_one)
{
    build_taprio(true);
    CHECK(strstr(describe_message(size), "\"pending\":true,\"base_ns\":-7,"));
}

TEST(truncated_message_reports_no_gates)
{
    build_taprio(false);
    for (size_t truncated_size = 0; truncated_size < size; truncated_size++)
        CHECK(!strstr(describe_message(truncated_size), "60000"));
}
