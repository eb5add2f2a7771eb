#include <stdio.h>
#include <string.h>

#include "protocol/config.h"
#include "tests/check.h"

static struct config config;
static char error_message[ERROR_MESSAGE_SIZE];

static bool parse_arguments(const char *arguments, bool strict)
{
    char text[256];
    snprintf(text, sizeof text, "%s", arguments);
    return config_parse_arguments(&config, text, strict, error_message);
}

TEST(config_parses_loop_arguments_and_ignores_other_kernel_arguments)
{
    CHECK(parse_arguments("quiet  isolcpus=1 rtpart.cpus=1-2,5 rtpart.period=1000000 rtpart.other rtpart.wake=spin\n",
                          false));
    CHECK(CPU_COUNT(&config.cpus) == 3 && CPU_ISSET(5, &config.cpus));
    CHECK(config.period_ns == 1000000 && config.deadline_ns == 1000000 && config.spin);
}

TEST(config_selects_no_cpus_by_default)
{
    CHECK(parse_arguments("console=ttyS0", false) && CPU_COUNT(&config.cpus) == 0);
}

TEST(config_rejects_invalid_value_and_names_it)
{
    const char *invalid[] = {"rtpart.cpus=2-1",   "rtpart.cpus=",
                             "rtpart.cpus=1,",    "rtpart.cpus=99999",
                             "rtpart.cpus=0-256", "rtpart.period=0",
                             "rtpart.period=-5",  "rtpart.period=250us",
                             "rtpart.wake=poll",  "rtpart.id=99999999999999999999"};
    for (size_t i = 0; i < sizeof invalid / sizeof *invalid; i++)
        CHECK(!parse_arguments(invalid[i], false) && strstr(error_message, invalid[i]));
    CHECK(!parse_arguments("rtpart.period=20000 rtpart.deadline=20001", false));
}

TEST(config_rejects_unknown_key_in_strict_mode)
{
    CHECK(!parse_arguments("rtpart.id=4 rtpart.newer=1", true) && config.id == 4);
}
