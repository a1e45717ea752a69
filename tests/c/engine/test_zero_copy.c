/* DMA from the page cache, with real files and the mock driver. */
#include <fcntl.h>
#include <unistd.h>

#include "c/engine/rig.h"
#include "engine/state.h"
#include "storage/file.h"

static const tl_transfer_options LARGE = {.total_bytes = GIB};
static const char *path;

/* One core stages the first half of the file, which is how it is timed. The second half is then a window. */
static rig open_rig(storage_file **file) {
    tl_error error;
    skip_unless_cache_can_be_watched();
    const rig self = rig_open("cuda:0", (tl_engine_options){.threads = 1});
    self.engine->windows.trial.staged.seconds = 1; /* or a core that copies 30 GB/s would win */
    path = scratch_file("cached", self.bytes, RIG_BYTES - 1);
    assert_ok(storage_open(engine_storage(self.engine), path, NULL, NULL, file, &error));
    return self;
}

static void close_rig(rig *self, storage_file *file) {
    self->driver->intercept(NULL);
    storage_release(file);
    rig_close(self);
}

static uint64_t bytes_by(tl_transfer *transfer, const char *io, const char *words) {
    tl_error error;
    tl_stats *stats;
    uint64_t bytes = 0;
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    for (size_t i = 0; i < stats->path_count; i++)
        if (!strcmp(stats->paths[i]->io, io) && strstr(stats->paths[i]->reason, words)) bytes += stats->paths[i]->bytes;
    tl_free(stats);
    return bytes;
}

static uint64_t load_by(const rig *self, storage_file *file, tl_transfer_options options, const char *io,
                        const char *words) {
    tl_error error;
    memset(rig_view(self), 0, RIG_BYTES);
    tl_transfer *transfer = rig_start(self, file, 3, file->size - 3, options);
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_true(self->driver->count("pinned") <= 4 * MIB); /* staging buffers alone */
    const uint64_t bytes = bytes_by(transfer, io, words);
    rig_finish(self, transfer, 3, file->size - 3);
    return bytes;
}

static void test_cached_bytes_arrive_by_dma_and_are_unpinned_by_the_end(void **state) {
    (void)state;
    storage_file *file;
    rig self = open_rig(&file);
    assert_true(load_by(&self, file, LARGE, "zero-copy", "") >= 8 * MIB);
    close_rig(&self, file);
}

static void test_small_and_explicitly_buffered_loads_are_staged(void **state) {
    (void)state;
    storage_file *file;
    rig self = open_rig(&file);
    assert_int_equal(load_by(&self, file, PLAIN, "zero-copy", ""), 0);
    const tl_transfer_options buffered = {.total_bytes = GIB, .io = TL_IO_BUFFERED};
    assert_int_equal(load_by(&self, file, buffered, "zero-copy", ""), 0);
    close_rig(&self, file);
}

static void test_a_driver_that_refuses_falls_back_and_says_so(void **state) {
    (void)state;
    storage_file *file;
    rig self = open_rig(&file);
    self.driver->set("FAIL", "cuMemHostRegister:0:801");
    assert_true(load_by(&self, file, LARGE, "buffered", "the driver refuses") >= 8 * MIB);
    close_rig(&self, file);
}

static void test_a_busy_gpu_is_not_waited_for(void **state) {
    (void)state;
    tl_error error;
    storage_file *file;
    rig self = open_rig(&file);
    self.memory.stream = self.driver->stream_create(0);
    self.driver->hold(NULL, true);
    tl_transfer *transfer = rig_start(&self, file, 0, file->size, LARGE);
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_true(bytes_by(transfer, "buffered", "the GPU is busy") >= 8 * MIB);
    self.driver->hold(NULL, false);
    rig_finish(&self, transfer, 0, file->size);
    self.driver->stream_destroy(self.memory.stream);
    close_rig(&self, file);
}

static void test_a_load_that_found_its_own_stream_busy_is_staged(void **state) {
    (void)state;
    tl_error error;
    storage_file *file;
    rig self = open_rig(&file);
    self.memory.stream = self.driver->stream_create(0);
    self.driver->hold(self.memory.stream, true);
    tl_transfer *transfer = rig_start(&self, file, 0, file->size, LARGE);
    self.driver->hold(self.memory.stream, false);
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_int_equal(bytes_by(transfer, "zero-copy", ""), 0);
    rig_finish(&self, transfer, 0, file->size);
    self.driver->stream_destroy(self.memory.stream);
    close_rig(&self, file);
}

static void test_an_idle_gpu_does_not_vouch_for_a_busy_one(void **state) {
    (void)state;
    tl_error error;
    storage_file *file;
    rig self = open_rig(&file);
    self.driver->set("DEVICES", "h100,h100");
    tl_memory other;
    assert_ok(tl_device_open(self.engine, "cuda:1", &other.device, &error));
    assert_ok(tl_memory_allocate(other.device, RIG_BYTES, &other, &error));
    self.memory.stream = self.driver->stream_create(0);
    self.driver->hold(NULL, true);

    const uint64_t half = RIG_BYTES / 2 + MIB / 2; /* the idle one is looked at after 12 MiB */
    const extent halves[] = {{.file = file, .size = half, .memory = other},
                             {.file = file, .offset = half, .size = file->size - half, .memory = self.memory}};
    tl_transfer *transfer;
    const tl_transfer_options options = {.size = sizeof options, .total_bytes = GIB};
    assert_ok(tl_transfer_create(self.engine, &options, &transfer, &error));
    assert_ok(add_extents(transfer, IO_READ, halves, 2, &error));
    assert_ok(tl_transfer_wait(transfer, 20, &error));
    assert_true(!memcmp(self.driver->peek(other.base, half), self.bytes, half));
    assert_true(!memcmp(rig_view(&self), self.bytes + half, file->size - half));
    self.driver->hold(NULL, false);
    tl_transfer_destroy(transfer);
    self.driver->stream_destroy(self.memory.stream);
    tl_memory_free(other);
    close_rig(&self, file);
}

static void (*meddle)(void);
static atomic_int queries;

/* The engine looks at the default stream just before its first window; the batch's fence looked before that. */
static int before_the_window(const char *symbol) {
    if (!strcmp(symbol, "cuStreamQuery") && ++queries == 2) meddle();
    return 0;
}

static int before_its_copy(const char *symbol) {
    if (!strcmp(symbol, "cuStreamQuery")) queries++;
    if (text_starts_with(symbol, "cuMemHostRegister") && queries >= 2) meddle();
    return 0;
}

static void shrink(void) {
    assert_int_equal(truncate(path, RIG_BYTES - 4 * MIB), 0);
}

static void overwrite(void) {
    const int file = open(path, O_WRONLY);
    assert_int_equal(pwrite(file, "other", 5, RIG_BYTES - MIB), 5);
    close(file);
}

static void evict(void) {
    const int file = open(path, O_RDONLY);
    assert_int_equal(os_file_sync(file), 0);
    os_file_drop_cached(file, 0, 0);
    close(file);
}

static void load_beside(void (*change)(void), int (*moment)(const char *), tl_status expected) {
    tl_error error;
    storage_file *file;
    rig self = open_rig(&file);
    os_sleep(0.02); /* for the file's time to differ */
    meddle = change;
    queries = 0;
    self.driver->intercept(moment);
    tl_transfer *transfer = rig_start(&self, file, 0, file->size, LARGE);
    assert_fails(tl_transfer_wait(transfer, 60, &error), expected, expected ? "changed while it was being read" : "");
    assert_true(queries >= 2);
    assert_int_equal(self.driver->count("pinned"), self.engine->staging.count * MIB); /* cold reads may take many */
    if (expected == TL_OK) assert_true(memcmp(rig_view(&self), self.bytes, file->size) == 0);
    tl_transfer_destroy(transfer);
    close_rig(&self, file);
}

static void test_a_file_that_shrinks_or_changes_is_an_error(void **state) {
    (void)state;
    load_beside(shrink, before_the_window, TL_ERROR_CHANGED);
    load_beside(overwrite, before_its_copy, TL_ERROR_CHANGED);
}

static void test_a_file_that_is_evicted_gives_the_right_bytes(void **state) {
    (void)state;
    load_beside(evict, before_the_window, TL_OK);
    load_beside(evict, before_its_copy, TL_OK);
}

/* Rates in GB/s. Returns how many of 100 windows are mapped. */
static unsigned windows_chosen(unsigned cores, double each_core, double mapped) {
    zero_copy_trial measured = {0};
    unsigned chosen = 0;
    for (int i = 0; i < 100; i++) {
        const uint64_t bytes = 64 * MIB;
        if (zero_copy_objection(&measured, cores)) {
            zero_copy_observe_staged(&measured, bytes, (double)bytes / (each_core * 1e9), false);
        } else {
            zero_copy_observe_window(&measured, bytes, (double)bytes / (mapped * 1e9), cores);
            chosen++;
        }
    }
    return chosen;
}

static void test_the_faster_path_takes_nearly_all_bytes(void **state) {
    (void)state;
    assert_int_equal(windows_chosen(2, 5, 45), 99);
    assert_int_equal(windows_chosen(4, 5, 45), 99);
    assert_int_equal(windows_chosen(16, 4, 45), 0);
    assert_int_equal(windows_chosen(2, 5, 16), 99); /* small pages */
    assert_in_range(windows_chosen(5, 5, 16), 1, 16);
    assert_in_range(windows_chosen(4, 5, 12), 1, 16); /* PCIe 3 */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_cached_bytes_arrive_by_dma_and_are_unpinned_by_the_end),
        cmocka_unit_test(test_small_and_explicitly_buffered_loads_are_staged),
        cmocka_unit_test(test_a_driver_that_refuses_falls_back_and_says_so),
        cmocka_unit_test(test_a_busy_gpu_is_not_waited_for),
        cmocka_unit_test(test_a_load_that_found_its_own_stream_busy_is_staged),
        cmocka_unit_test(test_an_idle_gpu_does_not_vouch_for_a_busy_one),
        cmocka_unit_test(test_a_file_that_shrinks_or_changes_is_an_error),
        cmocka_unit_test(test_a_file_that_is_evicted_gives_the_right_bytes),
        cmocka_unit_test(test_the_faster_path_takes_nearly_all_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
