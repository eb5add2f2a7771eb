#include "tests/check.h"

#include <stdio.h>

#include "common/clock.h"

static struct {
    const char *name;
    void (*run)(void);
} tests[128];
static int test_count;
static bool has_failed;

void register_test(const char *name, void (*test)(void))
{
    tests[test_count].name = name;
    tests[test_count++].run = test;
}

void check_condition(bool is_true, const char *condition, const char *file, int line)
{
    if (!is_true)
        printf("%s:%d: check failed: %s\n", file, line, condition);
    has_failed |= !is_true;
}

int main(void)
{
    int failed_count = 0;
    for (int i = 0; i < test_count; i++) {
        simulated = (struct simulated){.now_ns = 100 * SECOND, .wall_offset_ns = 1800000000 * SECOND};
        has_failed = false;
        tests[i].run();
        if (has_failed)
            printf("FAILED %s\n", tests[i].name);
        failed_count += has_failed;
    }
    printf("%d passed, %d failed\n", test_count - failed_count, failed_count);
    return failed_count || !test_count;
}
