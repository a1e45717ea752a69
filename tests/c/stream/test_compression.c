/* Compressed copies of streamed blocks, on the mock driver. Nothing computes here, so the GPU always waits. */
#include "base/arithmetic.h"
#include "device/fence_set.h"
#include "stream/pace.h"
#include "stream/plan.h"
#include "stream/streamer.h"
#include "support/mock.h"
#include "support/packed.h"
#include "support/scripted.h"

/* Every block is the same tensor's rows, from a row of its own on: two targets, with a gap between them. */
enum { BLOCKS = 40, BLOCK = 16 << 20, SMALL = 1000, GAP = 24, SHIFT = 4096, TENSOR = BLOCK + BLOCKS * SHIFT };
enum { LARGE = BLOCK - SMALL - GAP, MODEL = BLOCKS * (BLOCK >> 20) };

static tl_error error;
static const mock_driver *driver;
static tl_engine *engine;
static tl_checkpoint *checkpoint;
static tl_streamer *streamer;
static file_image image;
static uint64_t second; /* target, which ends the block */

/* Only the waits count. The time that the test takes to check a block would pass for compute that hides them. */
WRAP(void, pace_add, pace *self, uint64_t bytes, double seconds, double idle_seconds) {
    (void)seconds;
    __real_pace_add(self, bytes, idle_seconds, idle_seconds);
}

static void start(uint64_t vram_mib, uint64_t ram_mib, uint64_t second_bytes) {
    second = second_bytes;
    tl_device *device;
    driver = mock_cuda();
    driver->reset();
    image = weights_image(TENSOR);
    assert_ok(tl_engine_create(NULL, &engine, &error));
    assert_ok(tl_checkpoint_open_memory(engine, image.bytes, image.size, &checkpoint, &error));
    assert_ok(tl_device_open(engine, "cuda:0", &device, &error));
    const tl_streamer_options options = {.size = sizeof options,
                                         .budget = {vram_mib * MIB, ram_mib ? ram_mib * MIB : TL_NO_BYTES}};
    assert_ok(tl_streamer_create(device, &options, &streamer, &error));

    tl_range rows[BLOCKS][2];
    tl_target targets[BLOCKS][2];
    tl_block blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        const uint64_t first = i * SHIFT / 2;
        rows[i][0] = (tl_range){first, first + SMALL / 2, 1};
        rows[i][1] = (tl_range){first, first + second / 2, 1};
        targets[i][0] = (tl_target){.slice = &rows[i][0], .bytes = SMALL};
        targets[i][1] = (tl_target){.slice = &rows[i][1], .bytes = second, .memory.offset = BLOCK - second};
        blocks[i] = (tl_block){.name = "block", .targets = targets[i], .target_count = 2};
    }
    size_t first;
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, blocks, BLOCKS, &first, &error));
}

static int tear_down(void **state) {
    (void)state;
    tl_streamer_destroy(streamer);
    assert_int_equal(driver->count("pending"), 0);
    tl_checkpoint_close(checkpoint);
    tl_engine_destroy(engine);
    assert_int_equal(driver->count("live"), 0);
    free(image.bytes);
    return 0;
}

typedef struct step {
    uint64_t from_storage, from_ram, pinned, compressed; /* in MiB; the last is of blocks that stay on the device so */
} step;

static void use_block(size_t i) {
    tl_memory memory;
    assert_ok(tl_streamer_acquire(streamer, i, 60, &memory, &error));
    const uint8_t *slot = driver->peek(memory.base, BLOCK), *rows = image.bytes + image.size - TENSOR + i * SHIFT;
    assert_true(!memcmp(slot, rows, SMALL) && !memcmp(slot + BLOCK - second, rows, second));
    assert_ok(tl_streamer_release(streamer, i, NULL, false, &error));
}

static step run_step(void) {
    tl_streamer_report *before, *after;
    assert_ok(tl_streamer_stats(streamer, &before, &error));
    for (size_t i = 0; i < BLOCKS; i++) use_block(i);
    assert_ok(tl_streamer_stats(streamer, &after, &error));
    assert_true(driver->count("allocated") <= after->budget.vram && after->used.ram <= after->budget.ram);
    step out = {(after->bytes_from_storage - before->bytes_from_storage) / MIB,
                (after->bytes_from_ram - before->bytes_from_ram) / MIB, after->used.ram / MIB, 0};
    for (size_t i = 0; i < BLOCKS; i++)
        out.compressed += after->blocks[i]->current == TL_TIER_COMPRESSED ? BLOCK / MIB : 0;
    tl_free(before);
    tl_free(after);
    return out;
}

static step settle(void) {
    step last = run_step();
    for (int i = 0; i < 100 && last.from_storage; i++) last = run_step(); /* pinning and kernels are in no hurry */
    assert_int_equal(last.from_storage, 0);
    return last;
}

static size_t next_compressed(size_t after) {
    tl_streamer_report *report;
    assert_ok(tl_streamer_stats(streamer, &report, &error));
    while (report->blocks[after]->current != TL_TIER_COMPRESSED) assert_true(++after < BLOCKS);
    tl_free(report);
    return after;
}

static void test_a_model_settles_into_two_thirds_of_the_memory(void **state) {
    (void)state;
    start(288, 280, LARGE); /* plain, they would hold less than 568 of its 640 MiB */
    const step last = settle();
    assert_true(last.compressed > 0 && last.from_ram > 0 && last.pinned <= last.from_ram * 7 / 10);

    assert_ok(tl_streamer_resize(streamer, (tl_budget){100 * MIB, MODEL * MIB}, &error));
    run_step();
    assert_ok(tl_streamer_trim(streamer, (tl_budget){0}, &error));
    assert_true(run_step().from_storage >= MODEL);
}

static void test_a_held_blocks_copy_gives_way_when_the_budget_shrinks(void **state) {
    (void)state;
    start(288, 0, SMALL);
    settle();
    tl_memory memory;
    const size_t kept = next_compressed(0);
    assert_ok(tl_streamer_acquire(streamer, kept, 60, &memory, &error));
    assert_ok(tl_streamer_resize(streamer, (tl_budget){2 * BLOCK, TL_NO_BYTES}, &error));
    assert_ok(tl_streamer_acquire(streamer, kept + 1, 60, &memory, &error));
    assert_ok(tl_streamer_release(streamer, kept + 1, NULL, false, &error));
    assert_ok(tl_streamer_release(streamer, kept, NULL, false, &error));
}

static void test_decoding_waits_for_the_slots_last_reader_and_joins_no_graph(void **state) {
    (void)state;
    start(288, 0, SMALL);
    settle();
    void *stream = driver->stream_create(0);
    tl_memory memory;
    for (size_t i = 0; i < BLOCKS; i++) {
        assert_ok(tl_streamer_acquire(streamer, i, 60, &memory, &error));
        assert_ok(tl_streamer_release(streamer, i, stream, false, &error));
    }
    const size_t block = next_compressed(BLOCKS / 2);
    assert_ok(device_wait_for_stream(streamer->residency.device, stream, &error)); /* evicting a prefetch would wait */

    driver->capture(stream, true);
    assert_fails(tl_streamer_acquire(streamer, block, 60, &memory, &error), TL_ERROR_ARGUMENT, "captured");
    driver->capture(stream, false);
    driver->hold(stream, true);
    assert_fails(tl_streamer_acquire(streamer, block, 0.01, &memory, &error), TL_PENDING, "");
    driver->hold(stream, false);
    use_block(block);
    assert_ok(tl_streamer_trim(streamer, (tl_budget){0}, &error));
    driver->stream_destroy(stream);
}

static void test_a_copy_that_was_overwritten_is_an_error_and_is_then_read_again(void **state) {
    (void)state;
    start(288, 0, SMALL);
    settle();
    const size_t block = next_compressed(BLOCKS / 2);
    driver->peek(streamer->policy.blocks[block]->copy.on_device.memory.base, 100)[99] ^= 1;
    tl_memory memory;
    assert_fails(tl_streamer_acquire(streamer, block, 60, &memory, &error), TL_ERROR_DEVICE, "overwritten");
    use_block(block);
}

static void test_without_kernels_the_copies_are_plain(void **state) {
    (void)state;
    start(288, MODEL, LARGE);
    driver->set("FAIL", "cuModuleLoadData");
    const step last = settle();
    assert_true(last.compressed == 0 && last.pinned + 2 * BLOCK / MIB >= last.from_ram);
}

/* 40 blocks of 300 MiB, which compress to 200. */
typedef struct shares {
    uint64_t vram, ram, crossing, packed;
} shares;

static shares plan_for(uint64_t vram_mib, uint64_t ram_mib, uint64_t hidden_mib) {
    plan_item items[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) items[i] = (plan_item){.bytes = 300, .packed_bytes = 200};
    const plan_slots slots = plan_tiers(items, BLOCKS, (tl_budget){vram_mib, ram_mib}, hidden_mib);
    shares out = {.vram = 300 * slots.count};
    for (const plan_item *next = items; next < items + BLOCKS; next++) {
        const uint64_t size = next->packed && next->tier != TL_TIER_STORAGE ? 200 : 300;
        if (next->tier == TL_TIER_RAM) out.ram += size;
        *(next->tier >= TL_TIER_DEVICE ? &out.vram : &out.crossing) += size;
        out.packed += size == 200;
    }
    assert_true(out.vram <= vram_mib && out.ram <= ram_mib);
    return out;
}

static void test_only_as_much_is_compressed_as_the_compute_cannot_hide(void **state) {
    (void)state;
    assert_int_equal(plan_for(3600, 20000, 12000).packed, 0);
    assert_int_equal(plan_for(12000, 20000, 0).packed, 0);
    const shares some = plan_for(3600, 20000, 8400), all = plan_for(3600, 20000, 0);
    assert_true(some.crossing <= 8400 && some.packed <= 11);
    assert_true(all.crossing <= 5600 && all.packed == BLOCKS);
    assert_int_equal(plan_for(11200, 20000, 0).crossing, 0);
    assert_int_equal(plan_for(11000, 20000, 600).crossing, 0); /* among so many decoded blocks, no transfer is hidden */
    assert_true(plan_for(11000, 20000, 2000).crossing > 1500);
}

static double hidden_after(pace *self, double busy, double idle) {
    for (int i = 0; i < BLOCKS; i++) __real_pace_add(self, 100, busy + idle, idle);
    pace_end_pass(self, 100, 1);
    return pace_hidden_share(self);
}

static void test_the_hidden_share_falls_only_when_the_gpu_waits(void **state) {
    (void)state;
    pace self = {0};
    assert_true(hidden_after(&self, 3, 0) == 1);
    assert_in_range(100 * hidden_after(&self, 0.5, 0.5), 40, 50);
    assert_in_range(100 * hidden_after(&self, 0.45, 0.55), 40, 50);
    assert_in_range(100 * hidden_after(&self, 3, 0), 40, 50);
    assert_in_range(100 * hidden_after(&self, 0.1, 0.9), 5, 10);
    for (int i = 0; i < 9; i++) hidden_after(&self, 0.1, 0.9);
    assert_true(pace_hidden_share(&self) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_a_model_settles_into_two_thirds_of_the_memory, tear_down),
        cmocka_unit_test_teardown(test_a_held_blocks_copy_gives_way_when_the_budget_shrinks, tear_down),
        cmocka_unit_test_teardown(test_decoding_waits_for_the_slots_last_reader_and_joins_no_graph, tear_down),
        cmocka_unit_test_teardown(test_a_copy_that_was_overwritten_is_an_error_and_is_then_read_again, tear_down),
        cmocka_unit_test_teardown(test_without_kernels_the_copies_are_plain, tear_down),
        cmocka_unit_test(test_only_as_much_is_compressed_as_the_compute_cannot_hide),
        cmocka_unit_test(test_the_hidden_share_falls_only_when_the_gpu_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
