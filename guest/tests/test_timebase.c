#include "agent/timebase.h"
#include "common/clock.h"
#include "tests/check.h"

TEST(timebase_detects_reset_only_for_jump_from_tai_to_utc)
{
    const int64_t utc = 37 * (int64_t)SECOND;
    CHECK(timebase_is_reset_to_utc(40, utc - 900, 37));
    CHECK(!timebase_is_reset_to_utc(utc, utc, 37));
    CHECK(!timebase_is_reset_to_utc(40, 100 * (int64_t)SECOND, 37));
    CHECK(!timebase_is_reset_to_utc(40, 40, 37));
    CHECK(!timebase_is_reset_to_utc(40, 40, 0));
}
