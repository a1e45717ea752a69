/* tl_upload: batches of copies from host memory. */
#include "c/engine/rig.h"

static const char *const DEVICES[] = {"cpu", "cuda:0"};

static tl_copy copy_to(const rig *self, uint64_t offset, const void *host, uint64_t bytes) {
    tl_copy copy = {host, self->memory, bytes};
    copy.memory.offset = offset;
    return copy;
}

/* Checks that the memory then starts with `size` bytes of the noise, and returns how many requests that took. */
static uint64_t upload(const rig *self, const tl_copy *copies, size_t count, uint64_t size) {
    tl_error error;
    tl_transfer *transfer;
    tl_stats *stats;
    assert_ok(tl_transfer_create(self->engine, NULL, &transfer, &error));
    assert_ok(tl_upload(transfer, NULL, 0, &error));
    assert_ok(tl_upload(transfer, copies, count, &error));
    assert_ok(tl_transfer_wait_batch(transfer, 1, 60, &error));
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    assert_int_equal(stats->bytes, size);
    const uint64_t requests = stats->paths[0]->requests;
    tl_free(stats);
    rig_finish(self, transfer, 0, size);
    assert_true(all_zero(rig_view(self) + size, RIG_BYTES - size));
    return requests;
}

/* Each is an allocation of its own, so a sanitizer sees a read of what lies between. */
static void test_separate_allocations_of_any_size_arrive(void **state) {
    (void)state;
    static const uint64_t sizes[] = {0, 1, 5 * MIB + 3, 0, 7, 4096, MIB, 40 * KIB, 3 * MIB - 1, 0};
    for (size_t device = 0; device < COUNT_OF(DEVICES); device++) {
        rig self = rig_open(DEVICES[device], (tl_engine_options){0});
        tl_copy copies[COUNT_OF(sizes)];
        uint64_t total = 0;
        for (size_t i = 0; i < COUNT_OF(sizes); total += sizes[i++]) {
            void *host = sizes[i] ? memcpy(malloc(sizes[i]), self.bytes + total, sizes[i]) : NULL;
            copies[i] = copy_to(&self, total, host, sizes[i]);
        }
        upload(&self, copies, COUNT_OF(copies), total);
        for (size_t i = 0; i < COUNT_OF(copies); i++) free((void *)copies[i].host);
        rig_close(&self);
    }
}

static void test_many_small_copies_share_requests(void **state) {
    (void)state;
    const size_t count = 100000, size = 24;
    for (size_t device = 0; device < COUNT_OF(DEVICES); device++) {
        rig self = rig_open(DEVICES[device], (tl_engine_options){0});
        tl_copy *copies = calloc(count, sizeof *copies);
        for (size_t i = 0; i < count; i++) {
            const size_t at = i * 7919 % count * size;
            copies[i] = copy_to(&self, at, self.bytes + at, size);
        }
        assert_true(upload(&self, copies, count, count * size) < count / 100);
        free(copies);
        rig_close(&self);
    }
}

static void test_a_bad_copy_is_named_and_nothing_is_copied(void **state) {
    (void)state;
    tl_error error;
    tl_transfer *transfer;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    assert_ok(tl_transfer_create(self.engine, NULL, &transfer, &error));
    const tl_copy bad[] = {
        copy_to(&self, 0, NULL, 8), {.host = self.bytes, .bytes = 8}, copy_to(&self, 0, self.bytes, UINT64_MAX)};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        const tl_copy copies[] = {copy_to(&self, 0, self.bytes, 8), bad[i]};
        assert_int_equal(tl_upload(transfer, copies, 2, &error), TL_ERROR_ARGUMENT);
        assert_non_null(strstr(error.message, "copy 1"));
    }
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_true(all_zero(rig_view(&self), RIG_BYTES));
    tl_transfer_destroy(transfer);
    rig_close(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_separate_allocations_of_any_size_arrive),
        cmocka_unit_test(test_many_small_copies_share_requests),
        cmocka_unit_test(test_a_bad_copy_is_named_and_nothing_is_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
