/* Real files through every path. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "c/engine/rig.h"
#include "device/device.h"
#include "storage/file.h"

static storage_file *open_noise(const rig *self, const char *name) {
    tl_error error;
    storage_file *file;
    const char *path = scratch_file(name, self->bytes, RIG_BYTES - 1);
    assert_ok(storage_open(engine_storage(self->engine), path, NULL, NULL, &file, &error));
    return file;
}

static void evict(storage_file *file) {
    if (file->kind != VOLUME_DISK) skip_because("the scratch folder is not on a disk");
    assert_int_equal(os_file_sync(((mounted_file *)file)->handle), 0);
    os_file_drop_cached(((mounted_file *)file)->handle, 0, 0);
}

static uint64_t draw(uint64_t *state, uint64_t below) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 33) % below;
}

/* Plain, strided and widened extents of any size, anywhere, overlapping freely in the file. */
static extent random_extent(storage_file *file, uint64_t *state, bool may_reshape) {
    extent next = {.file = file, .size = 2 + 2 * draw(state, UINT64_C(1) << draw(state, 21))};
    uint64_t reach = next.size;
    if (may_reshape && draw(state, 3) == 0) {
        next.row = 2 + 2 * draw(state, smaller(next.size / 2, UINT64_C(1) << draw(state, 18)));
        next.size = round_down(next.size, next.row);
        next.stride = next.row + draw(state, smaller(UINT64_C(1) << draw(state, 19), 8 * MIB / (next.size / next.row)));
        reach = (next.size / next.row - 1) * next.stride + next.row;
    }
    if (may_reshape && draw(state, 3) == 0) next.from = TL_DTYPE_BF16, next.to = TL_DTYPE_F32;
    next.offset = draw(state, 8) ? draw(state, file->size - reach) : file->size - reach;
    return next;
}

/* A BF16 is the upper half of its F32. */
static size_t expect_extent(const extent *self, const uint8_t *file, uint8_t *out) {
    size_t size = 0;
    for (uint64_t at = 0; at < self->size; at += 2, size += 2) {
        const uint64_t row = self->row ? self->row : self->size;
        if (self->to) size += 2;
        memcpy(out + size, file + self->offset + at / row * self->stride + at % row, 2);
    }
    return size;
}

static bool store_segment(void *context, const tl_piece *segment) {
    memcpy((uint8_t *)context + segment->offset, segment->bytes, segment->size);
    return true;
}

static void load_random_layout(const rig *self, storage_file *file, tl_io io, bool by_callback, uint64_t seed) {
    enum { MAX_COUNT = 120, LARGEST_RESULT = (4 << 20) + 8 };
    uint8_t *wanted = calloc(RIG_BYTES, 1), *view = rig_view(self);
    memset(view, 0, RIG_BYTES);
    const tl_transfer_options options = {.size = sizeof options, .io = io, .receive = store_segment, .context = view};
    tl_error error;
    tl_transfer *transfer;
    assert_ok(tl_transfer_create(self->engine, &options, &transfer, &error));

    extent extents[MAX_COUNT];
    size_t count = 0;
    uint64_t state = seed, stored = 0;
    for (uint64_t at = 0; count < MAX_COUNT && at + LARGEST_RESULT < RIG_BYTES; count++) {
        extents[count] = random_extent(file, &state, seed % 2);
        extents[count].memory = (tl_memory){by_callback ? NULL : self->memory.device, self->memory.base, at, NULL};
        at += expect_extent(&extents[count], self->bytes, wanted + at) + draw(&state, 3);
        stored += extents[count].size;
    }
    assert_ok(add_extents(transfer, IO_READ, extents, count / 2, &error));
    assert_ok(add_extents(transfer, IO_READ, extents + count / 2, count - count / 2, &error));
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    if (memcmp(view, wanted, RIG_BYTES) != 0) fail_msg("wrong bytes with seed %d and mode %d", (int)seed, io);

    tl_stats *stats;
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    assert_int_equal(stats->bytes, stored);
    assert_int_equal(stats->bytes_queued, stored);
    tl_free(stats);
    tl_transfer_destroy(transfer);
    free(wanted);
}

static void load_random_layouts(const char *device) {
    rig self = rig_open(device, (tl_engine_options){.threads = 4});
    for (size_t at = 0; at < RIG_BYTES; at++) self.bytes[at] &= 0xBF; /* so that no BF16 is a NaN */
    storage_file *file = open_noise(&self, device);
    script object = {.bytes = self.bytes};
    storage_file *remote = scripted_file(&object, RIG_BYTES - 1, VOLUME_OBJECT, "bucket");
    for (uint64_t seed = 0; seed < 6; seed++) {
        load_random_layout(&self, file, TL_IO_BUFFERED, seed >= 4, seed);
        load_random_layout(&self, file, LINUX_BUILD && file->kind == VOLUME_DISK ? TL_IO_DIRECT : TL_IO_AUTO, seed >= 4,
                           seed + 10);
        load_random_layout(&self, remote, TL_IO_AUTO, seed >= 4, seed + 20);
    }
    storage_release(remote);
    storage_release(file);
    rig_close(&self);
}

static unsigned huge_fills_of_a_cold_load(const char *device) {
    rig self = rig_open(device, (tl_engine_options){0});
    script disk = {.bytes = self.bytes};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    file->fills_by_mapping = true;
    rig_finish(&self, rig_start(&self, file, 0, 4 * MIB, PLAIN), 0, 4 * MIB);
    storage_release(file);
    rig_close(&self);
    return disk.huge_fills;
}

static void test_only_a_load_to_a_gpu_asks_for_huge_folios(void **state) {
    (void)state;
    assert_int_equal(huge_fills_of_a_cold_load("cpu"), 0);
    assert_true(huge_fills_of_a_cold_load("cuda:0") > 0);
}

static void test_any_layout_reaches_the_cpu_as_a_plain_read_gives_it(void **state) {
    (void)state;
    load_random_layouts("cpu");
}

static void test_any_layout_reaches_a_gpu_as_a_plain_read_gives_it(void **state) {
    (void)state;
    load_random_layouts("cuda:0");
}

/* Loads the whole file, all of it one way. */
static void expect_path(const rig *self, storage_file *file, tl_transfer_options options, const char *io,
                        const char *why) {
    tl_error error;
    tl_stats *stats;
    memset(rig_view(self), 0, RIG_BYTES);
    tl_transfer *transfer = rig_start(self, file, 0, file->size, options);
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    bool found = false;
    for (size_t i = 0; i < stats->path_count; i++) {
        assert_string_equal(stats->paths[i]->io, io);
        found |= strstr(stats->paths[i]->reason, why) != NULL;
    }
    assert_true(found);
    tl_free(stats);
    rig_finish(self, transfer, 0, file->size);
}

static void test_auto_leaves_a_cold_file_cached_unless_ram_has_no_room(void **state) {
    (void)state;
    skip_unless_cache_can_be_watched();
    rig self = rig_open("cuda:0", (tl_engine_options){.gds = TL_GDS_OFF});
    storage_file *file = open_noise(&self, "cold");
    evict(file);
    expect_path(&self, file, (tl_transfer_options){.total_bytes = UINT64_C(1) << 50}, "direct", "RAM has no room");
    assert_true(storage_cached_fraction(file, 0, file->size) < 0.1);
    expect_path(&self, file, PLAIN, "buffered", "RAM has room");
    self.driver->set("FAIL", "cuMemHostRegister"); /* else some of it may go by DMA */
    expect_path(&self, file, (tl_transfer_options){.total_bytes = UINT64_C(1) << 50}, "buffered", "in the page cache");
    storage_release(file);
    rig_close(&self);
}

static void test_refused_direct_reads_fall_back_under_auto_and_fail_when_asked_for(void **state) {
    (void)state;
    if (getenv("WINEPREFIX")) skip_because("Wine does not hold direct reads to their alignment");
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){.gds = TL_GDS_OFF});
    storage_file *file = open_noise(&self, "refusing");
    evict(file);
    ((mounted_file *)file)->probe = OS_PROBE_NONE; /* cold, even where nothing can evict it */
    file->alignment = 1;                           /* so that the kernel itself refuses the read that ends the file */
    tl_transfer *transfer = rig_start(&self, file, 0, file->size, (tl_transfer_options){.io = TL_IO_DIRECT});
    assert_fails(tl_transfer_wait(transfer, 60, &error), TL_ERROR_UNSUPPORTED, "cannot use io=direct for");
    tl_transfer_destroy(transfer);
    expect_path(&self, file, (tl_transfer_options){.total_bytes = UINT64_C(1) << 50}, "buffered", "refused direct I/O");
    storage_release(file);
    rig_close(&self);
}

static void test_a_gpu_that_shares_ram_leaves_nothing_cached_where_direct_reads_are_refused(void **state) {
    (void)state;
    skip_unless_cache_can_be_watched();
    rig self = rig_open("cuda:0", (tl_engine_options){.gds = TL_GDS_OFF});
    self.memory.device->identity.kind = TL_DEVICE_INTEGRATED;
    storage_file *file = open_noise(&self, "unified");
    evict(file);
    ((mounted_file *)file)->direct_refusal = EINVAL;
    expect_path(&self, file, PLAIN, "buffered", "refused direct I/O");
    assert_true(storage_cached_fraction(file, 0, file->size) < 0.2);
    storage_release(file);
    rig_close(&self);
}

static void expect_change(rig *self, storage_file *file, const char *how) {
    tl_error error;
    tl_transfer *transfer = rig_start(self, file, 0, file->size, PLAIN);
    assert_fails(tl_transfer_wait(transfer, 60, &error), TL_ERROR_CHANGED, how);
    assert_true(all_zero(rig_view(self), RIG_BYTES));
    tl_transfer_destroy(transfer);
    storage_release(file);
}

static void test_no_byte_of_a_changed_file_reaches_the_gpu(void **state) {
    (void)state;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    storage_file *file = open_noise(&self, "shrinks");
    assert_int_equal(truncate(file->name, 5 * MIB), 0);
    expect_change(&self, file, "it shrank");
    file = open_noise(&self, "grows");
    assert_int_equal(truncate(file->name, 2 * RIG_BYTES), 0);
    expect_change(&self, file, "it grew");
    file = open_noise(&self, "touched");
    assert_int_equal(utimensat(AT_FDCWD, file->name, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    expect_change(&self, file, "it was written to");
    rig_close(&self);
}

static void test_a_file_that_is_replaced_by_name_is_still_read_whole(void **state) {
    (void)state;
    skip_unless_linux_build();
    rig self = rig_open("cpu", (tl_engine_options){0});
    storage_file *file = open_noise(&self, "replaced");
    evict(file);
    assert_int_equal(rename(scratch_file("newer", "other", 5), file->name), 0);
    expect_path(&self, file, (tl_transfer_options){.io = TL_IO_DIRECT}, "direct", "asked for");
    storage_release(file);
    rig_close(&self);
}

static void test_small_tensors_share_reads_and_copies(void **state) {
    (void)state;
    enum { COUNT = 2048, SIZE = 4096 };
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    script disk = {.bytes = self.bytes, .cached_fraction = true};
    storage_file *file = scripted_file(&disk, RIG_BYTES, VOLUME_DISK, "disk");
    extent *extents = calloc(COUNT, sizeof *extents);
    for (uint64_t i = 0; i < COUNT; i++) {
        extents[COUNT - 1 - i] = (extent){.file = file, .offset = i * SIZE, .size = SIZE, .memory = self.memory};
        extents[COUNT - 1 - i].memory.offset = i * SIZE;
    }
    tl_transfer *transfer;
    assert_ok(tl_transfer_create(self.engine, NULL, &transfer, &error));
    assert_ok(transfer_add(transfer, IO_READ, extents, COUNT, &error));
    rig_finish(&self, transfer, 0, COUNT * SIZE);
    assert_int_equal(disk.reads, COUNT * SIZE / MIB);
    assert_int_equal(self.driver->count("cuMemcpyBatchAsync"), disk.reads);
    storage_release(file);
    rig_close(&self);
}

static void test_refused_pinning_loads_with_a_warning(void **state) {
    (void)state;
    tl_error error;
    tl_stats *stats;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    storage_file *file = open_noise(&self, "unpinned");
    self.driver->set("FAIL", "cuMemHostRegister,cuMemHostAlloc");
    rig_finish(&self, rig_start(&self, file, 0, file->size, PLAIN), 0, file->size);
    assert_ok(tl_engine_stats(self.engine, &stats, &error));
    assert_int_equal(stats->warning_count, 1);
    assert_non_null(strstr(stats->warnings[0], "refused to pin"));
    tl_free(stats);
    storage_release(file);
    rig_close(&self);
}

static void test_a_failed_copy_leaves_none_in_flight_and_the_engine_usable(void **state) {
    (void)state;
    static const char *const faults[] = {"cuMemcpyHtoDAsync:9", "cuEventRecord:5", "cuEventQuery:3", "cuEventCreate:1"};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        tl_error error;
        rig self = rig_open("cuda:0", (tl_engine_options){.threads = 4});
        storage_file *file = open_noise(&self, "failing");
        self.driver->set("FAIL", faults[i]);
        tl_transfer *transfer = rig_start(&self, file, 0, file->size, PLAIN);
        assert_fails(tl_transfer_wait(transfer, 60, &error), TL_ERROR_DEVICE, "cuda:0");
        assert_int_equal(self.driver->count("pending"), 0);
        tl_transfer_destroy(transfer);
        rig_finish(&self, rig_start(&self, file, 0, file->size, PLAIN), 0, file->size);
        storage_release(file);
        rig_close(&self);
    }
}

static void test_one_buffer_serves_two_devices_in_turn(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){.staging = MIB, .threads = 4});
    storage_file *file = open_noise(&self, "turns");
    uint8_t *copy = calloc(RIG_BYTES, 1);
    tl_transfer *gpu = rig_start(&self, file, 0, file->size, PLAIN);
    tl_transfer *host =
        rig_start(&self, file, 0, file->size, (tl_transfer_options){.receive = store_segment, .context = copy});
    assert_ok(tl_transfer_wait(host, 60, &error));
    assert_true(memcmp(copy, self.bytes, file->size) == 0);
    tl_stats *stats;
    assert_ok(tl_transfer_stats(host, &stats, &error));
    assert_int_equal(stats->staging_bytes, MIB);
    tl_free(stats);
    tl_transfer_destroy(host);
    rig_finish(&self, gpu, 0, file->size);
    free(copy);
    storage_release(file);
    rig_close(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_layout_reaches_the_cpu_as_a_plain_read_gives_it),
        cmocka_unit_test(test_only_a_load_to_a_gpu_asks_for_huge_folios),
        cmocka_unit_test(test_any_layout_reaches_a_gpu_as_a_plain_read_gives_it),
        cmocka_unit_test(test_auto_leaves_a_cold_file_cached_unless_ram_has_no_room),
        cmocka_unit_test(test_refused_direct_reads_fall_back_under_auto_and_fail_when_asked_for),
        cmocka_unit_test(test_a_gpu_that_shares_ram_leaves_nothing_cached_where_direct_reads_are_refused),
        cmocka_unit_test(test_no_byte_of_a_changed_file_reaches_the_gpu),
        cmocka_unit_test(test_a_file_that_is_replaced_by_name_is_still_read_whole),
        cmocka_unit_test(test_small_tensors_share_reads_and_copies),
        cmocka_unit_test(test_refused_pinning_loads_with_a_warning),
        cmocka_unit_test(test_a_failed_copy_leaves_none_in_flight_and_the_engine_usable),
        cmocka_unit_test(test_one_buffer_serves_two_devices_in_turn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
