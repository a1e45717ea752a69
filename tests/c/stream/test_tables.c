/* Routed tables on the mock driver, whose copies finish late and out of order; and the policy of their caches. */
#include <stdio.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "device/fence_set.h"
#include "os/thread.h"
#include "stream/routed.h"
#include "support/headers.h"
#include "support/mock.h"
#include "support/scripted.h"

/* A layer has a dense block, and a table with two merged tensors. */
enum { LAYERS = 4, PARTS = 16, PIECE = 8 << 10, TENSOR = PARTS * PIECE, PART = 2 * PIECE, TABLE = 2 * TENSOR };
enum { TENSORS = 3 * LAYERS, ALL_PARTS = LAYERS * PARTS, DENSE = LAYERS * TENSOR };

static tl_error error;
static const mock_driver *driver;
static tl_engine *engine;
static tl_device *device;
static tl_checkpoint *checkpoint;
static tl_streamer *streamer;
static uint8_t *stored;

static int set_up(void **state) {
    (void)state;
    driver = mock_cuda();
    driver->reset();
    char json[2048] = "{";
    for (int i = 0; i < TENSORS; i++)
        text_append(json, sizeof json, "'t%02d':{'dtype':'U8','shape':[%d,%d],'data_offsets':[%d,%d]}%s", i, PARTS,
                    PIECE, i * TENSOR, (i + 1) * TENSOR, i + 1 < TENSORS ? "," : "}");
    stored = noise((size_t)TENSORS * TENSOR, 1);
    const char *path = safetensors_file("model.safetensors", json, (size_t)TENSORS * TENSOR);
    assert_ok(tl_engine_create(NULL, &engine, &error));
    assert_ok(tl_checkpoint_open(engine, path, NULL, &checkpoint, &error));
    assert_ok(tl_device_open(engine, "cuda:0", &device, &error));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    tl_streamer_destroy(streamer);
    streamer = NULL;
    assert_int_equal(driver->count("pending"), 0);
    tl_checkpoint_close(checkpoint);
    tl_engine_destroy(engine);
    assert_int_equal(driver->count("live"), 0);
    free(stored);
    return 0;
}

static void create(uint64_t vram, uint64_t ram) {
    const tl_streamer_options options = {.size = sizeof options, .budget = {vram, ram}};
    assert_ok(tl_streamer_create(device, &options, &streamer, &error));
}

/* `room` is what the dense blocks and one table leave. */
static void start(uint64_t room, uint64_t ram) {
    tl_target targets[TENSORS];
    tl_block blocks[2 * LAYERS];
    for (size_t i = 0; i < TENSORS; i++)
        targets[i] = (tl_target){.tensor = i, .bytes = TENSOR, .memory.offset = i % 3 == 2 ? TENSOR : 0};
    for (size_t i = 0; i < LAYERS; i++) {
        blocks[2 * i] = (tl_block){.name = "dense", .targets = &targets[3 * i], .target_count = 1};
        blocks[2 * i + 1] = (tl_block){
            .name = "experts", .targets = &targets[3 * i + 1], .target_count = 2, .depth = 1, .parts = PARTS};
    }
    size_t first;
    create(DENSE + TABLE + room, ram);
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, blocks, COUNT_OF(blocks), &first, &error));
}

static void check(tl_memory memory, size_t offset, size_t stored_at, size_t size) {
    assert_memory_equal(driver->peek((uint8_t *)memory.base + offset, size), stored + stored_at, size);
}

/* With no parts, the whole table. */
static void run_layer(size_t layer, const size_t *parts, size_t count, void *stream) {
    tl_memory dense, table;
    const size_t at = (3 * layer + 1) * TENSOR;
    assert_ok(tl_streamer_acquire(streamer, 2 * layer, 60, &dense, &error));
    if (parts) {
        assert_ok(tl_streamer_acquire_parts(streamer, 2 * layer + 1, parts, count, stream, NULL, &table, &error));
        assert_ok(device_wait_for_stream(device, stream, &error));
    } else {
        assert_ok(tl_streamer_acquire(streamer, 2 * layer + 1, 60, &table, &error));
        check(table, 0, at, TABLE);
    }
    for (size_t i = 0; i < 2 * count; i++) {
        const size_t offset = i % 2 * TENSOR + parts[i / 2] * PIECE;
        check(table, offset, at + offset, PIECE);
    }
    check(dense, 0, at - TENSOR, TENSOR);
    assert_ok(tl_streamer_release(streamer, 2 * layer + 1, stream, false, &error));
    assert_ok(tl_streamer_release(streamer, 2 * layer, stream, false, &error));
}

static void run_token(size_t first, size_t second) {
    for (size_t i = 0; i < LAYERS; i++) run_layer(i, (size_t[]){first, second}, 2, NULL);
}

static void run_prompt(void) {
    for (size_t i = 0; i < LAYERS; i++) run_layer(i, NULL, 0, NULL);
}

static tl_streamer_report totals(void) {
    tl_streamer_report *report;
    assert_ok(tl_streamer_stats(streamer, &report, &error));
    const tl_streamer_report copy = *report;
    assert_true(copy.used.vram <= copy.budget.vram && copy.used.ram <= copy.budget.ram);
    tl_free(report);
    return copy;
}

static void wait_until_pinned(uint64_t bytes) {
    for (const double deadline = os_now() + 60; totals().used.ram < bytes; os_sleep(1e-3))
        assert_true(os_now() < deadline);
}

static void test_parts_come_from_the_device_then_ram_and_from_storage_only_once(void **state) {
    (void)state;
    start((uint64_t)2 * LAYERS * PART, GIB);
    run_token(0, 1);
    wait_until_pinned((uint64_t)ALL_PARTS * PART);
    for (size_t i = 0; i < PARTS; i += 2) run_token(i, i + 1);
    const tl_streamer_report before = totals();
    for (size_t i = 0; i < PARTS; i += 2) run_token(i, i + 1);
    assert_int_equal(totals().bytes_from_storage, before.bytes_from_storage);
    assert_true(totals().routed.from_ram > before.routed.from_ram);
    assert_int_equal(totals().routed.passes, before.routed.passes + PARTS / 2);

    for (int i = 0; i < 4; i++) run_token(3, 9);
    const tl_routed_report warm = totals().routed;
    run_token(3, 9);
    assert_int_equal(totals().routed.from_device, warm.from_device + (uint64_t)2 * LAYERS);
    assert_int_equal(totals().routed.bytes, warm.bytes);
}

static void test_cached_parts_are_queued_without_waiting_for_the_stream(void **state) {
    (void)state;
    start(0, GIB);
    run_token(0, 1);
    wait_until_pinned((uint64_t)ALL_PARTS * PART);
    run_token(0, 1);
    tl_memory table;
    driver->hold(NULL, true);
    assert_ok(tl_streamer_acquire_parts(streamer, 1, (size_t[]){1}, 1, NULL, NULL, &table, &error));
    assert_true(driver->count("pending") > 0);
    driver->hold(NULL, false);
    assert_ok(device_wait_for_stream(device, NULL, &error));
    check(table, PIECE, TENSOR + PIECE, PIECE);

    assert_ok(tl_streamer_acquire(streamer, 1, 60, &table, &error)); /* brings the rest */
    check(table, 0, TENSOR, TABLE);
}

static void test_a_prompt_is_fetched_ahead_and_fills_the_caches_without_flushing_them(void **state) {
    (void)state;
    start((uint64_t)2 * TABLE, GIB);
    run_token(3, 9);
    wait_until_pinned((uint64_t)ALL_PARTS * PART);
    run_prompt();
    const tl_streamer_report before = totals();
    run_prompt();
    assert_int_equal(totals().bytes_from_storage, before.bytes_from_storage);
    assert_int_equal(totals().bytes_from_ram - before.bytes_from_ram, (uint64_t)(LAYERS - 1) * TABLE);
    assert_int_equal(totals().surprises, before.surprises + 1);
    run_token(3, 9);
    assert_int_equal(totals().routed.from_device, before.routed.from_device + (uint64_t)2 * LAYERS);
}

static void test_any_mix_of_uses_streams_and_budgets_gives_the_stored_bytes(void **state) {
    (void)state;
    void *streams[] = {NULL, driver->stream_create(0)};
    uint8_t *dice = noise(4096, 2);
    start(TABLE, TABLE);
    for (const uint8_t *next = dice; next < dice + 2400; next += 4) {
        const size_t low = next[1] % (PARTS - 1), parts[] = {low, low + 1 + next[2] % (PARTS - 1 - low)};
        const tl_budget budget = {TENSOR + TABLE + (uint64_t)next[1] * 6000, 1 + (uint64_t)next[2] * 5000};
        if (next[0] < 8)
            assert_ok(tl_streamer_resize(streamer, budget, &error));
        else if (next[0] < 12)
            assert_ok(tl_streamer_trim(streamer, (tl_budget){budget.vram / 4, budget.ram / 4}, &error));
        else
            run_layer(next[3] % LAYERS, next[0] < 60 ? NULL : parts, next[0] < 60 ? 0 : 2, streams[next[3] > 200]);
        totals();
    }
    assert_true(totals().routed.from_device && totals().routed.from_ram);
    tl_streamer_destroy(streamer);
    streamer = NULL;
    driver->stream_destroy(streams[1]);
    free(dice);
}

static void test_a_failed_copy_is_an_error_and_spoils_no_cache(void **state) {
    (void)state;
    start(TABLE, TL_NO_BYTES);
    run_token(0, 1);
    tl_memory table;
    driver->set("FAIL", "cuMemcpyDtoDAsync:2");
    assert_int_equal(tl_streamer_acquire_parts(streamer, 1, (size_t[]){0}, 1, NULL, NULL, &table, &error),
                     TL_ERROR_DEVICE);
    driver->set("FAIL", "cuMemcpyDtoDAsync:2"); /* on the way into the cache */
    for (int i = 0; i < 2; i++) run_token(4, 5);
}

static void test_parts_may_have_targets_of_their_own_and_share_others(void **state) {
    (void)state;
    tl_target targets[4];
    for (size_t i = 0; i < 4; i++) targets[i] = (tl_target){.tensor = i, .bytes = TENSOR, .memory.offset = i * TENSOR};
    const size_t owners[] = {1, TL_PARTS_SHARED, 0, TL_PARTS_CUT};
    const tl_block table = {
        .name = "experts", .targets = targets, .target_count = 4, .parts = 2, .target_parts = owners};
    size_t first;
    create((uint64_t)7 * TENSOR, TL_NO_BYTES);
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, (tl_block[]){table, table}, 2, &first, &error));
    for (int i = 0; i < 2; i++) {
        tl_memory slot;
        assert_ok(tl_streamer_acquire_parts(streamer, 0, (size_t[]){1}, 1, NULL, NULL, &slot, &error));
        assert_ok(device_wait_for_stream(device, NULL, &error));
        check(slot, 0, 0, (size_t)2 * TENSOR);
        check(slot, 7 * TENSOR / 2, 7 * TENSOR / 2, TENSOR / 2);
        memset(driver->peek(slot.base, (size_t)4 * TENSOR), 0, (size_t)4 * TENSOR);
        assert_ok(tl_streamer_release(streamer, 0, NULL, false, &error));
    }
    assert_int_equal(totals().bytes_from_storage, 5 * TENSOR / 2);
}

static void test_rows_are_read_one_after_another(void **state) {
    (void)state;
    const tl_target targets[] = {{.tensor = 0, .bytes = TENSOR}, {.tensor = 1, .bytes = TENSOR}};
    const tl_block blocks[] = {{.targets = &targets[0], .target_count = 1, .parts = PARTS, .is_lookup = true},
                               {.targets = &targets[1], .target_count = 1}};
    size_t first;
    tl_memory into;
    create(TENSOR + 4 * PIECE, TL_NO_BYTES);
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, blocks, 2, &first, &error));
    assert_ok(tl_memory_allocate(device, (uint64_t)2 * PIECE, &into, &error));
    for (size_t row = 2; row < 4; row++) {
        assert_ok(tl_streamer_read_parts(streamer, 0, (size_t[]){row, 11}, 2, into, NULL, &error));
        assert_ok(device_wait_for_stream(device, NULL, &error));
        check(into, 0, row * PIECE, PIECE);
        check(into, PIECE, (size_t)11 * PIECE, PIECE);
    }
    assert_int_equal(totals().bytes_from_storage, 3 * PIECE);
    tl_memory_free(into);
}

static void test_overwriting_the_other_parts_spoils_no_copy_of_the_whole(void **state) {
    (void)state;
    const tl_target targets[] = {{.tensor = 0, .bytes = TENSOR}, {.tensor = 1, .bytes = TENSOR}};
    const tl_block blocks[] = {{.targets = &targets[0], .target_count = 1, .parts = PARTS, .is_lookup = true},
                               {.targets = &targets[1], .target_count = 1, .parts = PARTS, .is_lookup = true}};
    size_t first;
    tl_memory slot;
    create(TENSOR, TL_NO_BYTES);
    assert_ok(tl_streamer_add(streamer, "model", checkpoint, blocks, 2, &first, &error));
    for (size_t i = 0; i < 20; i++) { /* so often whole that they are no longer routed */
        assert_ok(tl_streamer_acquire(streamer, i % 2, 60, &slot, &error));
        assert_ok(tl_streamer_release(streamer, i % 2, NULL, false, &error));
    }
    assert_ok(tl_streamer_resize(streamer, (tl_budget){TENSOR, GIB}, &error));
    wait_until_pinned((uint64_t)2 * TENSOR);

    assert_ok(tl_streamer_acquire_parts(streamer, 0, (size_t[]){0}, 1, NULL, NULL, &slot, &error));
    memset(driver->peek(slot.base, TENSOR) + PIECE, 0xFF, TENSOR - PIECE);
    assert_ok(tl_streamer_release(streamer, 0, NULL, false, &error));
    assert_ok(tl_streamer_evict(streamer, 0, &error));
    assert_ok(tl_streamer_acquire(streamer, 0, 60, &slot, &error));
    check(slot, 0, 0, TENSOR);
    assert_int_equal(totals().bytes_from_ram, TENSOR);
}

static void test_wrong_parts_are_refused(void **state) {
    (void)state;
    start(0, TL_NO_BYTES);
    tl_memory slot;
    const struct { size_t block, parts[2]; } calls[] = {{0, {0, 1}}, {1, {1, 1}}, {1, {2, 1}}, {1, {0, PARTS}}};
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        assert_int_equal(
            tl_streamer_acquire_parts(streamer, calls[i].block, calls[i].parts, 2, NULL, NULL, &slot, &error),
            TL_ERROR_ARGUMENT);
    const tl_target target = {.bytes = TENSOR};
    const tl_block tables[] = {{.targets = &target, .target_count = 1, .parts = 3},
                               {.targets = &target, .target_count = 1, .parts = 2, .target_parts = (size_t[]){2}},
                               {.targets = &target, .target_count = 1, .parts = 2, .target_parts = (size_t[]){1}}};
    size_t first;
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        assert_int_equal(tl_streamer_add(streamer, "model", checkpoint, &tables[i], 1, &first, &error),
                         TL_ERROR_ARGUMENT);
}

static bool hits(part_cache *cache, uint32_t part) {
    const bool found = part_cache_find(cache, part) != NO_CELL;
    part_cache_use(cache, part);
    if (!found) part_cache_admit(cache, part);
    return found;
}

static void test_the_policy_keeps_popular_parts_and_follows_a_change(void **state) {
    (void)state;
    arena memory = {0};
    part_cache cache;
    assert_true(part_cache_init(&cache, 10000, &memory));
    part_cache_resize(&cache, 16);
    uint32_t rare = 100;
    for (uint32_t first = 0; first < 8; first += 4) {
        for (int token = 0; token < 30; token++) { /* each uses more parts than fit, so LRU would never hit */
            unsigned found = 0;
            for (uint32_t i = 0; i < 4; i++) found += hits(&cache, first + i);
            for (int i = 0; i < 14; i++) assert_false(hits(&cache, rare++));
            if (token > 20) assert_int_equal(found, 4);
        }
    }
    part_cache_resize(&cache, 1);
    for (uint32_t part = 0; part < rare; part++) assert_true(part_cache_find(&cache, part) + 1 <= 1);
    assert_false(hits(&cache, rare));
    assert_true(hits(&cache, rare));
    arena_release(&memory);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_parts_come_from_the_device_then_ram_and_from_storage_only_once),
        TEST(test_cached_parts_are_queued_without_waiting_for_the_stream),
        TEST(test_a_prompt_is_fetched_ahead_and_fills_the_caches_without_flushing_them),
        TEST(test_any_mix_of_uses_streams_and_budgets_gives_the_stored_bytes),
        TEST(test_a_failed_copy_is_an_error_and_spoils_no_cache),
        TEST(test_parts_may_have_targets_of_their_own_and_share_others),
        TEST(test_rows_are_read_one_after_another),
        TEST(test_overwriting_the_other_parts_spoils_no_copy_of_the_whole),
        TEST(test_wrong_parts_are_refused),
        TEST(test_the_policy_keeps_popular_parts_and_follows_a_change),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
