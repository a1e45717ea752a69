/* What an open file makes of changes to it that leave its size and modification time alone. */
#include "support/support.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>

#include "base/arithmetic.h"
#include "os/file.h"
#include "os/thread.h"
#include "storage/backend.h"

enum { SIZE = 1 << 20 };

static tl_error error;
static storage *store;
static storage_file *file;
static uint8_t *bytes, buffer[SIZE];
static const char *path;

static uint64_t descriptor_limit;

WRAP(uint64_t, os_descriptor_limit, void) {
    return descriptor_limit;
}

static tl_status read_all(void) {
    for (size_t at = 0; at < SIZE; at += SIZE / 4)
        TRY(storage_read_bytes(file, at, SIZE / 4, buffer + at, NULL, &error));
    assert_true(memcmp(buffer, bytes, SIZE) == 0);
    return TL_OK;
}

/* Waits out a coarse clock, so that what follows gets a change time of its own. */
static void tick(void) {
    os_sleep(0.02);
}

static void open_with(uint64_t descriptors) {
    static const tl_engine_options settings = {.timeout = 60};
#ifdef _WIN32
    skip_because("Wine keeps no change time");
#endif
    bytes = noise(SIZE, 1);
    path = scratch_file("weights", bytes, SIZE);
    assert_int_equal(utime(path, &(struct utimbuf){1, 1}), 0);
    assert_ok(storage_create(&settings, &store, &error));
    descriptor_limit = descriptors;
    assert_ok(storage_open(store, path, NULL, NULL, &file, &error));
    assert_ok(read_all());
    tick();
}

static void finish(void) {
    storage_release(file);
    assert_int_equal(store->descriptors.held, 0);
    storage_destroy(store);
    free(bytes);
}

static void overwrite(size_t offset, size_t size) {
    uint8_t *other = noise(size, 2);
    FILE *stream = fopen(path, "r+b");
    assert_true(stream && !fseek(stream, (long)offset, SEEK_SET) && fwrite(other, 1, size, stream) == size);
    assert_int_equal(fclose(stream), 0);
    assert_int_equal(utime(path, &(struct utimbuf){1, 1}), 0);
    free(other);
}

static void test_one_changed_byte_is_noticed_for_good(void **state) {
    (void)state;
    open_with(100);
    overwrite(12345, 1);
    assert_fails(read_all(), TL_ERROR_CHANGED, "it was written to");
    assert_int_equal(chmod(path, 0400), 0);
    assert_fails(read_all(), TL_ERROR_CHANGED, "it was written to");
    assert_int_equal(remove(path), 0);
    finish();
}

static void test_new_weights_do_not_pass_for_a_change_of_mode(void **state) {
    (void)state;
    open_with(100);
    overwrite(1000, SIZE - 1000);
    assert_int_equal(chmod(path, 0711), 0);
    assert_fails(read_all(), TL_ERROR_CHANGED, "it was written to");
    finish();
}

static void test_chmod_links_renames_and_removal_are_no_change(void **state) {
    (void)state;
    open_with(100);
    assert_int_equal(chmod(path, 0400), 0);
    assert_ok(read_all());
    tick();
    assert_int_equal(os_path_link(path, scratch_path("link")), 0);
    assert_ok(read_all());
    const char *const names[] = {path, scratch_path("moved"), scratch_path("moved again")};
#ifdef TENSORLIFT_PORTABLE
    const size_t renames = 0; /* POSIX alone cannot tell where an open file has gone */
#else
    const size_t renames = COUNT_OF(names) - 1;
#endif
    for (size_t i = 1; i < renames + 1; i++) {
        tick();
        assert_int_equal(rename(names[i - 1], names[i]), 0);
        assert_ok(read_all());
    }
    tick();
    assert_int_equal(remove(names[renames]), 0);
    assert_ok(read_all());
    finish();
}

static void test_a_watched_file_tells_any_other_change_from_a_write(void **state) {
    (void)state;
    skip_unless_linux_build();
    open_with(100);
    storage_track_writes(file);
    assert_int_equal(os_path_link(path, scratch_path("brief")), 0);
    assert_int_equal(remove(scratch_path("brief")), 0);
    assert_ok(read_all());
    tick();
    overwrite(12345, 1);
    assert_int_equal(chmod(path, 0700), 0);
    assert_fails(read_all(), TL_ERROR_CHANGED, "it was written to");
    finish();
}

static void test_a_file_that_gave_up_its_descriptor_never_reads_its_replacement(void **state) {
    (void)state;
    open_with(0);
    assert_int_equal(remove(path), 0);
    assert_fails(read_all(), TL_ERROR_CHANGED, "replaced or removed");
    scratch_file("weights", bytes, SIZE);
    overwrite(12345, 1);
    assert_fails(read_all(), TL_ERROR_CHANGED, "changed while it was being read");
    finish();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_one_changed_byte_is_noticed_for_good),
        cmocka_unit_test(test_new_weights_do_not_pass_for_a_change_of_mode),
        cmocka_unit_test(test_chmod_links_renames_and_removal_are_no_change),
        cmocka_unit_test(test_a_watched_file_tells_any_other_change_from_a_write),
        cmocka_unit_test(test_a_file_that_gave_up_its_descriptor_never_reads_its_replacement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
