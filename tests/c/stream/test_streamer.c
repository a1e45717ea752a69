/* The streamer on the mock driver, whose copies finish late and out of order. */
#include <stdio.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "os/file.h"
#include "os/system.h"
#include "os/thread.h"
#include "support/headers.h"
#include "support/mock.h"
#include "support/scripted.h"

enum { BLOCKS = 12, BLOCK = 256 << 10 };

static tl_error error;
static const mock_driver *driver;
static tl_engine *engine;
static tl_device *device;
static tl_checkpoint *checkpoint;
static tl_streamer *streamer;
static uint8_t *stored;

/* If set, only so much RAM is available, and nothing is in the page cache. */
static _Atomic uint64_t scarce_ram;

WRAP(os_ram, os_ram_now, void) {
    return scarce_ram ? (os_ram){.total = GIB, .available = scarce_ram} : __real_os_ram_now();
}

WRAP(double, os_file_cached, os_file file, os_cache_probe probe, uint64_t offset, uint64_t size) {
    return scarce_ram ? 0 : __real_os_file_cached(file, probe, offset, size);
}

/* The caller's allocator, on a card with `room` bytes. */
static struct {
    uint64_t room, live, peak, allocations;
    struct {
        void *base;
        uint64_t bytes;
    } slots[4 * BLOCKS];
} card;

static uint64_t room(void *context) {
    (void)context;
    return card.room - smaller(card.room, card.live);
}

static bool allocate(void *context, uint64_t bytes, tl_memory *memory) {
    if (bytes > room(context)) return false;
    assert_ok(tl_memory_allocate(device, bytes, memory, &error));
    size_t i = 0;
    while (card.slots[i].base) i++;
    card.slots[i].base = memory->base;
    card.slots[i].bytes = bytes;
    card.peak = larger(card.peak, card.live += bytes);
    card.allocations++;
    return true;
}

static void release(void *context, tl_memory memory) {
    (void)context;
    size_t i = 0;
    while (card.slots[i].base != memory.base) i++;
    card.live -= card.slots[i].bytes;
    card.slots[i].base = NULL;
    tl_memory_free(memory);
}

static int set_up(void **state) {
    (void)state;
    driver = mock_cuda();
    driver->reset();
    memset(&card, 0, sizeof card);
    card.room = GIB;
    scarce_ram = 0;
    char json[2048] = "{";
    for (int i = 0; i < BLOCKS; i++)
        text_append(json, sizeof json, "'t%d':{'dtype':'U8','shape':[%d],'data_offsets':[%d,%d]}%s", i, BLOCK,
                    i * BLOCK, (i + 1) * BLOCK, i + 1 < BLOCKS ? "," : "}");
    stored = noise((size_t)BLOCKS * BLOCK, 1);
    const char *path = safetensors_file("model.safetensors", json, (size_t)BLOCKS * BLOCK);
    assert_ok(
        tl_engine_create(&(tl_engine_options){.size = sizeof(tl_engine_options), .chunk_size = MIB}, &engine, &error));
    assert_ok(tl_checkpoint_open(engine, path, NULL, &checkpoint, &error));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    tl_streamer_destroy(streamer);
    streamer = NULL;
    assert_int_equal(card.live, 0);
    assert_int_equal(driver->count("pending"), 0);
    tl_checkpoint_close(checkpoint);
    tl_engine_destroy(engine);
    assert_int_equal(driver->count("live"), 0);
    free(stored);
    return 0;
}

static tl_status add_model(const char *name) {
    tl_target targets[BLOCKS];
    tl_block blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        targets[i] = (tl_target){.tensor = i, .bytes = BLOCK};
        blocks[i] = (tl_block){.name = "block", .targets = &targets[i], .target_count = 1};
    }
    size_t first;
    return tl_streamer_add(streamer, name, checkpoint, blocks, BLOCKS, &first, &error);
}

/* The budgets count blocks. */
static void start(const char *on, uint64_t vram, uint64_t ram) {
    const tl_streamer_options options = {.size = sizeof options,
                                         .budget = {vram * BLOCK, ram == TL_NO_BYTES ? ram : ram * BLOCK},
                                         .allocator = {allocate, release, room, NULL}};
    assert_ok(tl_device_open(engine, on, &device, &error));
    assert_ok(tl_streamer_create(device, &options, &streamer, &error));
    assert_ok(add_model("a \033[31m model"));
}

static bool holds(tl_memory memory, size_t block) {
    const uint8_t *on_gpu = driver->peek(memory.base, BLOCK);
    return memcmp(on_gpu ? on_gpu : memory.base, stored + block % BLOCKS * BLOCK, BLOCK) == 0;
}

static tl_memory acquire(size_t block) {
    tl_memory memory;
    assert_ok(tl_streamer_acquire(streamer, block, 60, &memory, &error));
    assert_true(holds(memory, block));
    return memory;
}

static void use(size_t block) {
    acquire(block);
    assert_ok(tl_streamer_release(streamer, block, NULL, false, &error));
}

static void run_steps(size_t model, unsigned steps) {
    for (size_t i = 0; i < (size_t)steps * BLOCKS; i++) use(model * BLOCKS + i % BLOCKS);
}

typedef struct totals {
    uint64_t ram, storage, unused, surprises, vram_budget, pinned; /* in blocks */
    char text[1024];
} totals;

static totals totals_now(void) {
    tl_streamer_report *report;
    assert_ok(tl_streamer_stats(streamer, &report, &error));
    totals now = {report->bytes_from_ram / BLOCK,
                  report->bytes_from_storage / BLOCK,
                  report->bytes_unused / BLOCK,
                  report->surprises,
                  report->budget.vram / BLOCK,
                  report->used.ram / BLOCK,
                  ""};
    text_print(now.text, sizeof now.text, "%s", report->text);
    tl_free(report);
    return now;
}

static void test_each_step_moves_only_what_the_plan_leaves_out(void **state) {
    (void)state;
    start("cuda:0", 7, 5);
    assert_non_null(strstr(totals_now().text, "a \\x1b[31m model: 3.15 MB in 12 blocks; 1.05 MB stay on cuda:0"));
    assert_int_equal(card.allocations, 0);
    use(0);
    await_that(totals_now().pinned == 5);
    for (size_t i = 1; i < BLOCKS; i++) use(i);
    run_steps(0, 2);

    const totals before = totals_now();
    run_steps(0, 10);
    const totals after = totals_now();
    assert_int_equal(after.ram - before.ram, 10 * 5);
    assert_int_equal(after.storage - before.storage, 10 * 3);
    assert_int_equal(after.surprises, 1); /* the very first */
    assert_int_equal(after.unused, 0);
    assert_int_equal(card.peak, 7 * BLOCK);
    assert_int_equal(card.allocations, 7);
    assert_int_equal(driver->count("cuStreamSynchronize") + driver->count("cuCtxSynchronize"), 0);
}

static bool advises_after_a_step(const char *advice) {
    assert_ok(tl_streamer_trim(streamer, (tl_budget){0, UINT64_MAX}, &error));
    run_steps(0, 1);
    return strstr(totals_now().text, advice);
}

static void test_the_report_names_the_budget_that_would_shorten_the_waits(void **state) {
    (void)state;
    driver->set("DELAY", "2000");
    start("cuda:0", 3, TL_NO_BYTES);
    await_that(advises_after_a_step("To wait less, raise ram= or vram="));
    assert_ok(tl_streamer_resize(streamer, (tl_budget){3 * (uint64_t)BLOCK, GIB}, &error));
    await_that(advises_after_a_step("To wait less, raise vram=, or use FP8"));
    assert_ok(tl_streamer_resize(streamer, (tl_budget){GIB, GIB}, &error));
    await_that(advises_after_a_step("only the first step waits"));
    driver->set("DELAY", NULL);
}

static void test_a_slot_is_refilled_only_after_its_last_reader(void **state) {
    (void)state;
    start("cuda:0", 3, TL_NO_BYTES);
    void *stream = driver->stream_create(0);
    const tl_memory first = acquire(0);
    driver->hold(stream, true);
    assert_ok(tl_streamer_release(streamer, 0, stream, false, &error));
    acquire(1);
    acquire(2);

    tl_memory memory;
    assert_int_equal(tl_streamer_acquire(streamer, 3, 0.1, &memory, &error), TL_PENDING);
    assert_true(holds(first, 0));
    driver->hold(stream, false);
    assert_ptr_equal(acquire(3).base, first.base);
    assert_fails(tl_streamer_acquire(streamer, 4, 60, &memory, &error), TL_ERROR_ARGUMENT,
                 "least that would work is vram=\"1MiB\"");
    assert_fails(tl_streamer_remove(streamer, 0, &error), TL_ERROR_ARGUMENT, "while it uses");
    tl_streamer_destroy(streamer);
    streamer = NULL;
    driver->stream_destroy(stream);
}

static void test_a_retired_slot_is_never_refilled(void **state) {
    (void)state;
    start("cuda:0", 3, TL_NO_BYTES);
    acquire(0);
    const uint64_t before = card.allocations;
    assert_ok(tl_streamer_release(streamer, 0, NULL, true, &error));
    run_steps(0, 1);
    assert_int_equal(card.allocations, before + 1);
    assert_int_equal(card.peak, 3 * BLOCK);
}

static void test_a_claimed_block_keeps_its_change_until_it_is_evicted_and_never_spreads_it(void **state) {
    (void)state;
    bool claimed;
    start("cuda:0", BLOCKS, BLOCKS);
    assert_fails(tl_streamer_claim(streamer, 0, &claimed, &error), TL_ERROR_ARGUMENT, "is not held");
    for (size_t i = 0; i < BLOCKS; i++) {
        const tl_memory memory = acquire(i);
        assert_ok(tl_streamer_claim(streamer, i, &claimed, &error));
        assert_true(claimed);
        memset((void *)driver->peek(memory.base, BLOCK), 0, BLOCK);
        assert_fails(tl_streamer_evict(streamer, i, &error), TL_ERROR_ARGUMENT, "while it is held");
        assert_ok(tl_streamer_release(streamer, i, NULL, false, &error));
    }

    /* The plan now wants some of them in RAM, while they are still on the device. */
    assert_ok(tl_streamer_resize(streamer, (tl_budget){(BLOCKS - 1) * (uint64_t)BLOCK, GIB}, &error));
    await_that(totals_now().pinned == 4);
    unsigned changed = 0, refused = 0;
    for (size_t i = 0; i < BLOCKS; i++) {
        tl_memory memory;
        assert_ok(tl_streamer_acquire(streamer, i, 60, &memory, &error));
        changed += !holds(memory, i);
        assert_ok(tl_streamer_release(streamer, i, NULL, false, &error));
    }
    assert_true(changed >= 8);
    for (size_t i = 0; i < BLOCKS; i++) assert_ok(tl_streamer_evict(streamer, i, &error));
    for (size_t i = 0; i < BLOCKS; i++) {
        acquire(i);
        assert_ok(tl_streamer_claim(streamer, i, &claimed, &error));
        refused += !claimed;
        assert_ok(tl_streamer_release(streamer, i, NULL, false, &error));
    }
    assert_int_equal(refused, 4);
}

static void test_a_replaced_block_counts_at_its_new_size_and_gives_way_to_the_plan(void **state) {
    (void)state;
    const uint64_t size = 4 * (uint64_t)BLOCK;
    bool claimed;
    tl_memory larger_form = {0};
    start("cuda:0", BLOCKS + 3, TL_NO_BYTES);
    for (size_t i = 0; i < BLOCKS; i++) use(i);
    acquire(5);
    assert_true(allocate(NULL, size, &larger_form));
    assert_fails(tl_streamer_replace(streamer, 5, larger_form, size, &error), TL_ERROR_ARGUMENT, "must be claimed");
    assert_ok(tl_streamer_claim(streamer, 5, &claimed, &error));
    assert_fails(tl_streamer_replace(streamer, 5, larger_form, 0, &error), TL_ERROR_ARGUMENT, "empty");
    assert_ok(tl_streamer_replace(streamer, 5, larger_form, size, &error));
    assert_ok(tl_streamer_release(streamer, 5, NULL, false, &error));
    assert_int_equal(card.live, (BLOCKS + 3) * (uint64_t)BLOCK);

    tl_memory memory;
    assert_ok(tl_streamer_acquire(streamer, 5, 0, &memory, &error));
    assert_ptr_equal(memory.base, larger_form.base);
    assert_ok(tl_streamer_release(streamer, 5, NULL, false, &error));
    use(6); /* which would go first among equals */

    const uint64_t allocations = card.allocations;
    assert_ok(tl_streamer_resize(streamer, (tl_budget){(BLOCKS + 2) * (uint64_t)BLOCK, TL_NO_BYTES}, &error));
    for (size_t i = 0; i < BLOCKS; i++) use(i);
    assert_int_equal(card.allocations, allocations + 1);
    assert_int_equal(card.live, BLOCKS * (uint64_t)BLOCK);
}

static void test_any_order_budget_and_trim_give_the_right_bytes(void **state) {
    (void)state;
    start("cuda:0", 6, 6);
    assert_ok(add_model("second"));
    uint8_t *random_bytes = noise(3000, 5);
    uint64_t vram = 6;
    for (const uint8_t *roll = random_bytes; roll < random_bytes + 3000; roll += 3) {
        const size_t block = roll[1] % (2 * BLOCKS), other = roll[2] % (2 * BLOCKS);
        card.peak = card.live;
        if (roll[0] < 8) {
            vram = 2 + block;
            assert_ok(tl_streamer_resize(streamer, (tl_budget){vram * BLOCK, other * BLOCK}, &error));
            card.peak = card.live;
        } else if (roll[0] < 16) {
            assert_ok(tl_streamer_trim(streamer, (tl_budget){block / 8 * BLOCK, other / 8 * BLOCK}, &error));
            assert_true(card.live <= block / 8 * BLOCK);
        } else if (roll[0] < 24) {
            assert_ok(tl_streamer_prefetch(streamer, block, &error));
        } else if (roll[0] < 32) {
            run_steps(block / BLOCKS, 1 + other % 4);
        } else {
            const tl_memory outer = acquire(block);
            use(other);
            assert_true(holds(outer, block));
            assert_ok(tl_streamer_release(streamer, block, NULL, roll[0] < 48, &error));
        }
        assert_true(card.peak <= vram * BLOCK);
    }
    free(random_bytes);
}

static void test_an_idle_model_is_evicted_and_models_that_alternate_share(void **state) {
    (void)state;
    start("cuda:0", 15, TL_NO_BYTES);
    assert_ok(add_model("second"));
    for (size_t model = 0; model < 4; model++) {
        run_steps(model % 2, 2);
        const uint64_t before = totals_now().storage;
        run_steps(model % 2, 3);
        assert_int_equal(totals_now().storage, before);
    }
    totals before = {0};
    for (size_t turn = 0; turn < 40; turn++) {
        if (turn == 20) before = totals_now();
        run_steps(turn % 2, 1);
    }
    assert_int_equal(totals_now().storage - before.storage, 10 * (2 * BLOCKS - (15 - 3)));
    assert_int_equal(totals_now().surprises, before.surprises);
    assert_ok(tl_streamer_remove(streamer, 0, &error));
    assert_fails(tl_streamer_prefetch(streamer, 0, &error), TL_ERROR_ARGUMENT, "no block number 0");
    run_steps(1, 2);
}

static void test_blocks_that_fall_out_of_use_are_evicted(void **state) {
    (void)state;
    start("cuda:0", 9, TL_NO_BYTES);
    run_steps(0, 1);
    uint64_t before = 0;
    for (size_t i = 0; i < 120; i++) {
        if (i == 60) before = totals_now().storage;
        use(6 + i % 6);
    }
    assert_int_equal(totals_now().storage, before);
}

static void test_the_default_budget_grows_after_a_step_and_shrinks_under_pressure(void **state) {
    (void)state;
    card.room = 12 * (uint64_t)BLOCK;
    start("cuda:0", 0, TL_NO_BYTES);
    run_steps(0, 1);
    assert_int_equal(card.peak, 4 * BLOCK);
    run_steps(0, 2);
    assert_int_equal(card.live, 10 * BLOCK);
    card.room = 7 * (uint64_t)BLOCK;
    run_steps(0, 3); /* while it holds more than the room, it sees only that nothing is free */
    assert_int_equal(card.live, 5 * BLOCK);
}

static void test_a_full_device_gets_fewer_weights_and_then_a_clear_error(void **state) {
    (void)state;
    card.room = 4 * (uint64_t)BLOCK;
    start("cuda:0", 12, TL_NO_BYTES);
    run_steps(0, 3);
    assert_int_equal(totals_now().vram_budget, 4);
    assert_non_null(strstr(totals_now().text, "ran out of memory"));
    assert_ok(tl_streamer_trim(streamer, (tl_budget){0}, &error));
    card.room = 0;
    tl_memory memory;
    assert_fails(tl_streamer_acquire(streamer, 0, 60, &memory, &error), TL_ERROR_DEVICE_FULL, "has no room");
    card.room = GIB;
    run_steps(0, 1);
}

static void test_a_temporarily_full_device_does_not_lower_the_budget(void **state) {
    (void)state;
    start("cuda:0", 6, TL_NO_BYTES);
    card.room = 0;
    tl_memory memory;
    assert_fails(tl_streamer_acquire(streamer, 0, 60, &memory, &error), TL_ERROR_DEVICE_FULL, "has no room");
    card.room = GIB;
    run_steps(0, 1);
    assert_int_equal(totals_now().vram_budget, 6);
}

static void test_the_budget_comes_back_when_the_device_has_room_again(void **state) {
    (void)state;
    card.room = 4 * (uint64_t)BLOCK;
    start("cuda:0", 12, TL_NO_BYTES);
    run_steps(0, 2);
    card.room = GIB;
    run_steps(0, 2);
    assert_int_equal(card.live, 12 * BLOCK);
}

static void test_blocks_that_are_read_at_every_step_are_cached_if_they_alone_fit(void **state) {
    (void)state;
    if (checkpoint_file(checkpoint, 0)->kind != VOLUME_DISK) skip_because("the scratch folder is not on a disk");
    scarce_ram = 8 * (uint64_t)BLOCK;
    start("cuda:0", 11, TL_NO_BYTES);
    run_steps(0, 3);
    tl_stats *stats;
    assert_ok(tl_engine_stats(engine, &stats, &error));
    uint64_t direct_bytes = 0;
    for (size_t i = 0; i < stats->path_count; i++)
        if (!strstr(stats->paths[i]->reason, "RAM has room")) direct_bytes += stats->paths[i]->bytes;
    tl_free(stats);
    assert_int_equal(direct_bytes, 8 * BLOCK); /* those that stay on the device */
}

static void test_a_budget_below_one_block_is_refused_and_the_old_one_stays(void **state) {
    (void)state;
    start("cuda:0", 1, 2);
    assert_fails(tl_streamer_resize(streamer, (tl_budget){BLOCK - 1, 0}, &error), TL_ERROR_ARGUMENT,
                 "The least that would work is vram=\"1MiB\"");
    assert_fails(tl_streamer_release(streamer, 0, NULL, false, &error), TL_ERROR_ARGUMENT, "is not held");
    size_t first;
    const tl_block wrong = {.targets = &(tl_target){.bytes = 1}, .target_count = 1};
    assert_fails(tl_streamer_add(streamer, NULL, checkpoint, &wrong, 1, &first, &error), TL_ERROR_ARGUMENT,
                 "has 1 bytes");
    run_steps(0, 2);
}

static void test_a_failed_copy_is_an_error_once_and_a_refused_pinning_a_warning(void **state) {
    (void)state;
    start("cuda:0", 3, 12);
    tl_memory memory;
    driver->set("FAIL", "cuMemcpyHtoDAsync,cuMemHostRegister,cuMemHostAlloc");
    assert_fails(tl_streamer_acquire(streamer, 0, 60, &memory, &error), TL_ERROR_DEVICE, "cannot copy to cuda:0");
    await_that(totals_now().pinned == 12);
    assert_ok(tl_streamer_trim(streamer, (tl_budget){0, UINT64_MAX}, &error));
    driver->set("FAIL", NULL);
    run_steps(0, 3);
    assert_true(totals_now().ram >= BLOCKS);
    assert_non_null(strstr(totals_now().text, "refused to pin"));
}

static void test_on_the_cpu_ram_is_the_one_budget(void **state) {
    (void)state;
    start("cpu", 0, 5);
    run_steps(0, 4);
    assert_int_equal(card.peak, 5 * BLOCK);
    assert_int_equal(totals_now().pinned + totals_now().ram, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_each_step_moves_only_what_the_plan_leaves_out),
        TEST(test_the_report_names_the_budget_that_would_shorten_the_waits),
        TEST(test_a_slot_is_refilled_only_after_its_last_reader),
        TEST(test_a_retired_slot_is_never_refilled),
        TEST(test_a_claimed_block_keeps_its_change_until_it_is_evicted_and_never_spreads_it),
        TEST(test_a_replaced_block_counts_at_its_new_size_and_gives_way_to_the_plan),
        TEST(test_any_order_budget_and_trim_give_the_right_bytes),
        TEST(test_an_idle_model_is_evicted_and_models_that_alternate_share),
        TEST(test_blocks_that_fall_out_of_use_are_evicted),
        TEST(test_the_default_budget_grows_after_a_step_and_shrinks_under_pressure),
        TEST(test_a_full_device_gets_fewer_weights_and_then_a_clear_error),
        TEST(test_a_temporarily_full_device_does_not_lower_the_budget),
        TEST(test_the_budget_comes_back_when_the_device_has_room_again),
        TEST(test_blocks_that_are_read_at_every_step_are_cached_if_they_alone_fit),
        TEST(test_a_budget_below_one_block_is_refused_and_the_old_one_stays),
        TEST(test_a_failed_copy_is_an_error_once_and_a_refused_pinning_a_warning),
        TEST(test_on_the_cpu_ram_is_the_one_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
