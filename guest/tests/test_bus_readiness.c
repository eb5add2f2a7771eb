#include <string.h>

#include "fieldbus/bus.h"
#include "tests/check.h"

static struct bus bus;

static void open_bus(bool needs_ptp_lock)
{
    memset(&bus, 0, sizeof bus);
    bus.needs_ptp_lock = needs_ptp_lock;
    bus.open_time_ns = simulated.now_ns;
}

static bool is_ready_after(uint64_t elapsed_ns, bool has_carrier, bool is_locked)
{
    simulated.now_ns = bus.open_time_ns + elapsed_ns;
    bus_update_readiness(&bus, has_carrier, is_locked);
    return bus.ready;
}

TEST(bus_waits_for_carrier_and_then_ptp_lock_after_port_reset)
{
    open_bus(true);
    CHECK(!is_ready_after(0, false, true));
    CHECK(!is_ready_after(3 * SECOND, true, false));
    CHECK(is_ready_after(8 * SECOND, true, true));
    open_bus(false);
    CHECK(!is_ready_after(0, false, false));
    CHECK(is_ready_after(3 * SECOND, true, false));
}

TEST(bus_is_ready_immediately_without_port_reset)
{
    open_bus(true);
    CHECK(is_ready_after(0, true, false));
}

TEST(bus_becomes_ready_after_carrier_or_lock_timeout)
{
    open_bus(true);
    CHECK(is_ready_after(BUS_CARRIER_TIMEOUT_NS, false, false));
    open_bus(true);
    CHECK(!is_ready_after(0, false, false));
    CHECK(is_ready_after(BUS_LOCK_TIMEOUT_NS, true, false));
}
