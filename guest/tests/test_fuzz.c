/* Runs the fuzz targets on seeded input. They abort if an invariant is violated. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/check.h"
#include "tests/fuzz.h"

TEST(bus_counts_stay_consistent_for_random_frames)
{
    unsigned short seed[3] = {8};
    for (int round = 0; round < 500; round++) {
        uint8_t data[1000];
        for (size_t i = 0; i < sizeof data; i++)
            data[i] = (uint8_t)nrand48(seed);
        CHECK(fuzz_bus(data, sizeof data) == 0);
    }
}

TEST(agent_keeps_reporting_after_random_commands)
{
    unsigned short seed[3] = {8};
    for (int round = 0; round < 200; round++) {
        char text[] = "Artpart.id=1 rtpart.duration=9000000 rtpart.period=10000 rtpart.cpus=1-3,5 rtpart.wake=spin;"
                      "zrtpart.load=cpu;cstop;Yrtpart.bus=device rtpart.bus_peer=02:00:00:00:00:01 rtpart.span=4096";
        for (int change = 0; change < round % 5; change++)
            text[(size_t)nrand48(seed) % sizeof text] = (char)nrand48(seed);
        CHECK(fuzz_commands((const uint8_t *)text, sizeof text) == 0);
    }
}
