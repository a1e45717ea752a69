/* Small work on local files runs on the caller's thread, and nothing that can hang does. */
#include "support/support.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine/engine.h"
#include "os/mounts.h"

enum { BYTES = 100000 };

typedef struct saved {
    tl_engine *engine;
    tl_device *cpu;
    uint8_t *bytes;
    size_t size;
    const char *path;
} saved;

static saved save(size_t size) {
    tl_error error;
    saved self = {.bytes = noise(size, 3), .size = size, .path = scratch_path("a.safetensors")};
    assert_ok(tl_engine_create(NULL, &self.engine, &error));
    assert_ok(tl_device_open(self.engine, "cpu", &self.cpu, &error));
    const tl_declaration tensor = {.name = "w", .shape = &(uint64_t){size}, .rank = 1, .dtype = TL_DTYPE_U8};
    const tl_source source = {.bytes = size, .memory = {.device = self.cpu, .base = self.bytes}};
    tl_writer *writer;
    tl_transfer *transfer;
    assert_ok(tl_writer_open(self.engine, self.path, &tensor, 1, NULL, &writer, &error));
    assert_ok(tl_transfer_create(self.engine, NULL, &transfer, &error));
    assert_ok(tl_save(transfer, writer, &source, 1, &error));
    assert_ok(tl_transfer_wait(transfer, TL_FOREVER, &error));
    assert_ok(tl_writer_commit(writer, &error));
    tl_transfer_destroy(transfer);
    tl_writer_close(writer);
    return self;
}

static void finish(saved *self) {
    tl_engine_destroy(self->engine);
    free(self->bytes);
}

static void skip_unless_scratch_is_local(void) {
    skip_unless_cache_can_be_watched();
    os_mounts mounts = {.table = os_mounts_watch()};
    const os_locality found = os_path_locality(&mounts, scratch_path("a"));
    os_file_close(mounts.table);
    text_list_release(&mounts.remote);
    if (found == OS_MAY_HANG) skip_because("the scratch folder is not on a local disk");
}

/* `meanwhile` runs between the open and the load. */
static tl_status load(const saved *self, void (*meanwhile)(const saved *), tl_error *failure) {
    tl_error error;
    tl_checkpoint *checkpoint;
    tl_transfer *transfer;
    uint8_t *result = calloc(1, self->size);
    const tl_target target = {.bytes = self->size, .memory = {.device = self->cpu, .base = result}};
    assert_ok(tl_checkpoint_open(self->engine, self->path, NULL, &checkpoint, &error));
    if (meanwhile) meanwhile(self);
    assert_ok(tl_transfer_create(self->engine, NULL, &transfer, &error));
    assert_ok(tl_load(transfer, checkpoint, &target, 1, &error));
    const tl_status status = tl_transfer_wait(transfer, TL_FOREVER, failure);
    if (status == TL_OK) assert_memory_equal(result, self->bytes, self->size);
    tl_transfer_destroy(transfer);
    tl_checkpoint_close(checkpoint);
    free(result);
    return status;
}

static void test_a_small_save_and_load_start_no_thread_and_are_counted(void **state) {
    (void)state;
    skip_unless_scratch_is_local();
    tl_error error;
    const size_t threads = running_threads();
    saved self = save(BYTES);
    assert_ok(load(&self, NULL, &error));
    assert_int_equal(running_threads(), threads);

    tl_stats *stats;
    assert_ok(tl_engine_stats(self.engine, &stats, &error));
    assert_int_equal(stats->transfers, 2);
    assert_int_equal(stats->bytes, 2 * BYTES);
    assert_int_equal(stats->path_count, 2);
    assert_true(stats->paths[0]->written && !stats->paths[1]->written);
    assert_int_equal(stats->paths[1]->bytes, BYTES);
    tl_free(stats);
    finish(&self);
}

static void test_a_larger_file_goes_to_the_workers(void **state) {
    (void)state;
    tl_error error;
    const size_t threads = running_threads();
    saved self = save(SHORT_PATH_BYTES + 1);
    assert_true(running_threads() > threads);
    assert_ok(load(&self, NULL, &error));
    finish(&self);
}

static void append_a_byte(const saved *self) {
    FILE *file = fopen(self->path, "ab");
    assert_int_equal(fputc(0, file), 0);
    assert_int_equal(fclose(file), 0);
}

static void test_a_change_is_reported_by_the_wait(void **state) {
    (void)state;
    tl_error error;
    saved self = save(BYTES);
    assert_fails(load(&self, append_a_byte, &error), TL_ERROR_CHANGED, "it grew");
    finish(&self);
}

static void test_a_path_that_leads_through_a_remote_mount_in_any_way_may_hang(void **state) {
    (void)state;
    skip_unless_scratch_is_local();
#ifndef _WIN32
    assert_int_equal(mkdir(scratch_path("volume"), 0777), 0);
    assert_int_equal(mkdir(scratch_path("volumes"), 0777), 0);
    static const char *const links[][2] = {{"volume/a", "in"},
                                           {"../in", "volumes/twice"},
                                           {"volumes", "beside"},
                                           {"volume/../a", "back"},
                                           {"loop", "loop"}};
    for (size_t i = 0; i < sizeof links / sizeof *links; i++)
        assert_int_equal(symlink(links[i][0], scratch_path(links[i][1])), 0);
    char *point;
    assert_int_equal(os_path_resolve(scratch_path("volume"), &point), 0);
    assert_int_equal(symlink(point, scratch_path("absolute")), 0);

    /* poll skips a negative descriptor, so no mount elsewhere replaces this table. */
    os_mounts mounts = {.table = -2, .current = true};
    assert_int_equal(text_list_add(&mounts.remote, point, NULL), TL_OK);
    static const char *const hanging[] = {"volume", "./volume//a", "in", "beside/twice", "absolute/a", "back", "loop"},
                             *const local[] = {"volumes", "beside/new", "volumes/../volumes/."};
    for (size_t i = 0; i < sizeof hanging / sizeof *hanging; i++)
        assert_int_equal(os_path_locality(&mounts, scratch_path(hanging[i])), OS_MAY_HANG);
    for (size_t i = 0; i < sizeof local / sizeof *local; i++)
        assert_int_equal(os_path_locality(&mounts, scratch_path(local[i])), OS_PATH_LOCAL);
    text_list_release(&mounts.remote);
    free(point);
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_small_save_and_load_start_no_thread_and_are_counted),
        cmocka_unit_test(test_a_larger_file_goes_to_the_workers),
        cmocka_unit_test(test_a_change_is_reported_by_the_wait),
        cmocka_unit_test(test_a_path_that_leads_through_a_remote_mount_in_any_way_may_hang),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
