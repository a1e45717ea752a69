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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_program_that_computes_leaves_the_whole_disk),
        cmocka_unit_test(test_a_program_that_waits_for_the_disk_is_held_up_a_tenth_of_the_time_at_most),
        cmocka_unit_test(test_a_program_that_reads_in_other_threads_gets_the_disk_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
