#include "launch/throttle.h"
#include "support/support.h"

enum { STEP_BYTES = 8 << 20 };
static const double STEP_SECONDS = 0.004;

/* The share of a minute in which the prefetcher reads, beside a program that does the same during every step. */
static double share_reading(throttle *self, bool blocked, uint64_t their_bytes) {
    double elapsed = 0, reading = 0;
    while (elapsed < 60) {
        const double pause = throttle_pause(self);
        throttle_observe(self, &(throttle_sample){.seconds = pause});
        throttle_observe(self, &(throttle_sample){STEP_SECONDS, true, blocked, STEP_BYTES, their_bytes});
        elapsed += pause + STEP_SECONDS;
        reading += STEP_SECONDS;
    }
    return reading / elapsed;
}

static void test_a_program_that_computes_leaves_the_whole_disk(void **state) {
    (void)state;
    assert_true(share_reading(&(throttle){0}, false, 4096) > 0.999);
}

static void test_a_program_that_waits_for_the_disk_is_held_up_a_tenth_of_the_time_at_most(void **state) {
    (void)state;
    throttle self = {0};
    share_reading(&self, false, 0); /* which must not be saved up */
    const double share = share_reading(&self, true, 4096);
    assert_true(share > 0.02 && share < 0.1);
    assert_true(share_reading(&self, false, 0) > 0.99);
}

static void test_a_program_that_reads_in_other_threads_gets_the_disk_too(void **state) {
    (void)state;
    assert_true(share_reading(&(throttle){0}, false, STEP_BYTES) < 0.1);
}

typedef struct outcome {
    double slowdown, share_reading;
} outcome;

/* Imports that wait for `alone` of every 20 ms, and for `beside` of them while the prefetcher reads. */
static outcome import_beside(int alone, int beside) {
    enum { TICKS = 60000, TICKS_PER_STEP = 4 };
    throttle self = {0};
    double computed = 0, reading = 0;
    uint32_t random = 1;
    for (int tick = 0, left = 0; tick < TICKS; tick++) {
        if (!left && throttle_pause(&self) <= 0) left = TICKS_PER_STEP;
        random = random * 1664525 + 1013904223;
        const bool reads = left > 0, blocked = (int)((random >> 16) % 20) < (reads ? beside : alone);
        left -= reads;
        throttle_observe(&self, &(throttle_sample){0.001, reads, blocked, reads && !left ? STEP_BYTES : 0, 0});
        computed += !blocked;
        reading += reads;
    }
    return (outcome){TICKS * (1 - alone / 20.0) / computed, reading / TICKS};
}

static void test_cold_imports_are_slowed_by_a_tenth_at_most(void **state) {
    (void)state;
    for (int alone = 0; alone <= 16; alone += 2)
        for (int beside = alone; beside <= 20; beside += 2) assert_true(import_beside(alone, beside).slowdown < 1.1);
}

static void test_waits_that_the_program_has_anyway_leave_more_time_to_read(void **state) {
    (void)state;
    assert_true(import_beside(4, 4).share_reading > 1.25 * import_beside(0, 4).share_reading);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_program_that_computes_leaves_the_whole_disk),
        cmocka_unit_test(test_a_program_that_waits_for_the_disk_is_held_up_a_tenth_of_the_time_at_most),
        cmocka_unit_test(test_a_program_that_reads_in_other_threads_gets_the_disk_too),
        cmocka_unit_test(test_cold_imports_are_slowed_by_a_tenth_at_most),
        cmocka_unit_test(test_waits_that_the_program_has_anyway_leave_more_time_to_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
