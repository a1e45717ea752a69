/* Blocks between the store and a device, on every device. An argument such as cuda:0 names a real one. */
#include "c/device/conformance/conformance.h"
#include "c/kv/fixture.h"

#include <math.h>

#include "device/gpu_codec.h"

static int on_subject(void **state) {
    (void)state;
    set_up_fixture(subject, (tl_engine_options){.chunk_size = MIB});
    return 0;
}

static int with_kernels(void **state) {
    on_subject(state);
    for (codec_direction way = 0; way < CODEC_DIRECTIONS && text_starts_with(subject, "cuda"); way++)
        if (gpu_codec_wait_rows(device, &lossless_codec, way, INFINITY, &error) != TL_OK)
            assert_non_null(strstr(error.message, "pin host memory")); /* so the CPU does their work */
    return 0;
}

static int for_element(void **state) {
    return element ? with_kernels(state) : on_subject(state);
}

static void test_blocks_of_any_size_come_back_by_every_path(void **state) {
    (void)state;
    static const size_t sizes[] = {1, 18432, 65537, 300001};
    static const tl_io modes[] = {TL_IO_AUTO, TL_IO_BUFFERED, TL_IO_DIRECT};
    layers = 5;
    for (size_t i = 0; i < COUNT_OF(sizes) * (LINUX_BUILD ? COUNT_OF(modes) : 2); i++) {
        tl_kv *store = open_store((tl_kv_options){.name_space = {&i, sizeof i}, .io = modes[i / COUNT_OF(sizes)]});
        layer_size = sizes[i % COUNT_OF(sizes)];
        assert_put(store, "ab", "oo");
        assert_get(store, "bxa", "oao");
        tl_kv_close(store);
    }
}

static tl_kv_result run_one(tl_kv *store, bool puts, const tl_kv_block *block) {
    tl_kv_job *job;
    tl_kv_result result;
    assert_ok((puts ? tl_kv_put : tl_kv_get)(store, block, 1, NULL, &job, &error));
    assert_ok(tl_kv_job_wait(job, 60, &result, &error));
    tl_kv_job_destroy(job);
    return result;
}

enum { ROW = 1152, ROWS = 16, STRIDE = 2000, PAGE = ROWS * STRIDE, PAGES = 6, PLANE = PAGES * PAGE, PLANES = 4 };
enum { USED_PAGES = 3, PACKED = PLANES * USED_PAGES * ROWS * ROW };

/* Two layers, each with a plane of keys and a plane of values. */
static tl_kv_block paged(tl_memory pool, const uint64_t *pages, tl_kv_part *parts) {
    for (uint32_t i = 0; i < PLANES; i++)
        parts[i] = (tl_kv_part){{device, pool.base, i * PLANE, NULL}, ROW, ROWS, STRIDE, PAGE, i / 2, element};
    return (tl_kv_block){{"k", 1}, parts, PLANES, pages, USED_PAGES};
}

static size_t place_of(size_t row, const uint64_t *pages) {
    return row / ROWS / USED_PAGES * PLANE + pages[row / ROWS % USED_PAGES] * PAGE + row % ROWS * STRIDE;
}

static void assert_memory_holds(tl_memory memory, const uint8_t *wanted, size_t size) {
    uint8_t *got = noise(size, 0);
    assert_ok(tl_memory_read(memory, got, size, &error));
    assert_true(memcmp(got, wanted, size) == 0);
    free(got);
}

static void test_strided_pages_come_back_packed_or_in_other_pages(void **state) {
    (void)state;
    static const uint64_t from[] = {5, 0, 3}, to[] = {1, 4, 2};
    for (uint64_t ram = 0; ram <= MIB; ram += MIB) {
        tl_kv *store = open_store((tl_kv_options){.name_space = {&ram, sizeof ram}, .ram = ram});
        uint8_t *source = block_bytes(PLANES * PLANE, 1), *wanted = noise(PLANES * PLANE, 2),
                *packed = noise(PACKED, 0);
        tl_memory pool;
        tl_kv_part parts[PLANES];
        assert_ok(tl_memory_allocate(device, PLANES * PLANE, &pool, &error));
        assert_ok(tl_memory_write(pool, source, PLANES * PLANE, &error));
        tl_kv_block block = paged(pool, from, parts);
        assert_int_equal(run_one(store, true, &block), TL_KV_OK);

        assert_ok(tl_memory_write(pool, wanted, PLANES * PLANE, &error));
        for (size_t row = 0; row < PACKED / ROW; row++) {
            memcpy(packed + row * ROW, source + place_of(row, from), ROW);
            memcpy(wanted + place_of(row, to), source + place_of(row, from), ROW);
        }
        block = paged(pool, to, parts);
        assert_int_equal(run_one(store, false, &block), TL_KV_OK);
        assert_memory_holds(pool, wanted, PLANES * PLANE);

        const tl_kv_part cut_otherwise[] = {{.memory = pool, .size = 7},
                                            {.memory = pool, .size = 0},
                                            {.memory = {device, pool.base, 7, NULL}, .size = PACKED / 2 - 7},
                                            {{device, pool.base, PACKED / 2, NULL}, .size = PACKED / 2, .layer = 1}};
        block = (tl_kv_block){.key = block.key, .parts = cut_otherwise, .part_count = COUNT_OF(cut_otherwise)};
        assert_int_equal(run_one(store, false, &block), TL_KV_OK);
        assert_memory_holds(pool, packed, PACKED);
        assert_int_equal(stats_of(store)->ram_hits, ram ? 2 : 0);

        tl_memory_free(pool);
        free(source), free(wanted), free(packed);
        tl_kv_close(store);
    }
}

static void test_a_layer_is_in_place_once_it_is_reported(void **state) {
    (void)state;
    layers = 6, layer_size = 400 * KIB;
    tl_kv *store = open_store((tl_kv_options){0});
    assert_put(store, "abc", "ooo");
    const work get = start(store, 'g', "abxc");
    for (uint32_t layer = 0; layer <= layers; layer++) {
        tl_kv_result results[4];
        assert_ok(tl_kv_job_wait_layer(get.job, layer, 60, results, &error));
        assert_string_equal(spell(results, 4), "ooao");
        assert_true(holds_its_bytes(&get, 3, layer_size * smaller(layer + 1, layers)));
    }
    assert_string_equal(finish(get), "ooao");
    tl_kv_close(store);
}

static void test_ram_serves_what_was_put_or_read_with_no_file(void **state) {
    (void)state;
    layer_size = 200000;
    tl_kv *plain = open_store((tl_kv_options){0}), *store = open_store((tl_kv_options){.ram = MIB, .device = device});
    assert_put(plain, "a", "o");
    assert_get(store, "a", "o");
    assert_put(store, "b", "o");
    assert_true(!remove(path_of('a')) && !remove(path_of('b')));
    assert_lookup(store, "ab", "oo");
    assert_get(store, "ab", "oo");
    assert_int_equal(stats_of(store)->ram_hits, 2);
    tl_kv_close(plain);
    tl_kv_close(store);
}

static void test_jobs_wait_for_their_stream_and_hold_up_no_other(void **state) {
    (void)state;
    void *stream = busy_stream_create(device);
    tl_kv *store = open_store((tl_kv_options){0});
    const char *const keys[] = {"a", "b"};
    work jobs[2];
    busy_stream_release(stream); /* allocating and freeing can wait for every stream, so these come first */
    assert_put(store, "b", "o");
    for (size_t i = 0; i < 2; i++) jobs[i] = start(store, "pg"[i], i ? "x" : "y");
    for (size_t i = 0; i < 2; i++) assert_ok(tl_kv_job_wait(jobs[i].job, 60, NULL, &error));
    busy_stream_destroy(device, stream);

    stream = busy_stream_create(device);
    for (size_t i = 0; i < 2; i++) {
        tl_kv_part parts[2];
        for (uint32_t layer = 0; layer < 2; layer++)
            parts[layer] =
                (tl_kv_part){{device, jobs[i].memory.base, layer * layer_size, stream}, layer_size, .layer = layer};
        const tl_kv_block block = {{keys[i], 1}, parts, 2, NULL, 0};
        tl_kv_job_destroy(jobs[i].job);
        jobs[i].keys = keys[i];
        assert_ok((i ? tl_kv_get : tl_kv_put)(store, &block, 1, NULL, &jobs[i].job, &error));
    }
    assert_lookup(store, "ab", "ao");
    assert_fails(tl_kv_job_wait(jobs[0].job, 0.05, NULL, &error), TL_PENDING, "");
    assert_fails(tl_kv_job_wait(jobs[1].job, 0, NULL, &error), TL_PENDING, "");
    busy_stream_release(stream);
    for (size_t i = 0; i < 2; i++) assert_string_equal(finish(jobs[i]), "o");
    busy_stream_destroy(device, stream);
    tl_kv_close(store);
}

static void test_the_fence_is_the_stream_as_it_stood_at_the_call(void **state) {
    (void)state;
    if (!subject_mock) skip_because("only a mock's stream can be steered so");
    void *stream = busy_stream_create(device);
    tl_kv *store = open_store((tl_kv_options){0});
    assert_string_equal(finish(start_on(stream, store, 'p', "a", (tl_kv_job_options){.timeout = 0.05})), "t");
    assert_last_error(store, "the work on its stream");
    const work cancelled = start_on(stream, store, 'p', "a", (tl_kv_job_options){0});
    tl_kv_job_cancel(cancelled.job);
    assert_string_equal(finish(cancelled), "c");

    busy_stream_release(stream);
    const work put = start_on(stream, store, 'p', "abc", (tl_kv_job_options){0});
    subject_mock->capture(stream, true);
    assert_ok(tl_kv_job_wait(put.job, 60, NULL, &error));
    const tl_kv_part part = {.memory = {device, put.memory.base, 0, stream}, .size = 1};
    tl_kv_job *job;
    assert_fails(tl_kv_put(store, &(tl_kv_block){{"d", 1}, &part, 1, NULL, 0}, 1, NULL, &job, &error),
                 TL_ERROR_ARGUMENT, "captured");
    subject_mock->capture(stream, false);
    assert_string_equal(finish(put), "ooo");
    busy_stream_destroy(device, stream);
    tl_kv_close(store);
}

static void test_cancelling_at_any_moment_leaves_whole_entries_or_none(void **state) {
    (void)state;
    layer_size = 300000;
    for (unsigned delay = 0; delay < 8; delay++) {
        tl_kv *store = open_store((tl_kv_options){.name_space = {&delay, sizeof delay}, .ram = delay % 2 * MIB});
        for (const char *kind = "pg"; *kind; kind++) {
            const work job = start(store, *kind, "abcd");
            os_sleep(delay * 0.0004);
            tl_kv_job_cancel(job.job);
            assert_int_equal(strspn(finish(job), "oca"), 4);
        }
        assert_int_equal(strspn(finish(start(store, 'g', "abcd")), "oa"), 4);
        tl_kv_close(store);
    }
    EVENTUALLY(!files_in(folder, ".draft").count);
}

/* One part for each row makes more runs than a launch lists. The layers end inside frames, and one is empty. */
static void test_rows_of_any_size_and_alignment_come_back_and_leave_the_gaps(void **state) {
    (void)state;
    static const size_t sizes[] = {255, 258, 272, 32768};
    enum { BYTES = 700000, GAP = 48, POOL = 4 * MIB };
    static tl_kv_part parts[BYTES / 255 + 2];
    tl_memory pool;
    assert_ok(tl_memory_allocate(device, POOL, &pool, &error));
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        tl_kv *store = open_store((tl_kv_options){.name_space = {&i, sizeof i}, .ram = i / 4 * 4 * MIB});
        const size_t size = sizes[i % COUNT_OF(sizes)], rows = BYTES / size, stride = size + GAP;
        for (size_t row = 0; row < rows; row++)
            parts[row] = (tl_kv_part){{device, pool.base, row * stride, NULL}, size, .dtype = element};
        parts[rows] = (tl_kv_part){.memory = pool, .layer = 1};
        parts[rows + 1] = (tl_kv_part){{device, pool.base, POOL / 2, NULL}, size, rows, stride, 0, 2, element};
        const tl_kv_block block = {{"k", 1}, parts, rows + 2, NULL, 0};

        uint8_t *source = block_bytes(POOL, i), *wanted = noise(POOL, 99);
        assert_ok(tl_memory_write(pool, source, POOL, &error));
        assert_int_equal(run_one(store, true, &block), TL_KV_OK);
        assert_ok(tl_memory_write(pool, wanted, POOL, &error));
        for (size_t row = 0; row < 2 * rows; row++) {
            const size_t at = row / rows * POOL / 2 + row % rows * stride;
            memcpy(wanted + at, source + at, size);
        }
        assert_int_equal(run_one(store, false, &block), TL_KV_OK);
        assert_memory_holds(pool, wanted, POOL);
        free(source), free(wanted);
        tl_kv_close(store);
    }
    tl_memory_free(pool);
}

static void test_damage_in_a_late_chunk_is_a_miss_for_its_key_alone(void **state) {
    (void)state;
    layers = 4, layer_size = 700000;
    tl_kv *plain = open_store((tl_kv_options){0});
    for (uint64_t ram = 0; ram <= 8 * MIB; ram += 8 * MIB) {
        tl_kv *store = open_store((tl_kv_options){.ram = ram});
        assert_put(plain, "ab", "oo");
        flip_byte(path_of('a'), (long)files_in(folder, ".kv").bytes / 2 - 20000);
        assert_get(store, "ab", "do");
        assert_get(store, "ab", "ao");
        assert_int_equal(stats_of(store)->ram_hits, ram != 0);
        tl_kv_close(store);
    }
    tl_kv_close(plain);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, for_element, tear_down_fixture)

static int run_blocks(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_blocks_of_any_size_come_back_by_every_path),
        TEST(test_strided_pages_come_back_packed_or_in_other_pages),
        TEST(test_a_layer_is_in_place_once_it_is_reported),
        TEST(test_ram_serves_what_was_put_or_read_with_no_file),
        TEST(test_jobs_wait_for_their_stream_and_hold_up_no_other),
        TEST(test_the_fence_is_the_stream_as_it_stood_at_the_call),
        TEST(test_cancelling_at_any_moment_leaves_whole_entries_or_none),
        TEST(test_rows_of_any_size_and_alignment_come_back_and_leave_the_gaps),
        TEST(test_damage_in_a_late_chunk_is_a_miss_for_its_key_alone),
    };
    element = 0;
    const int failures = cmocka_run_group_tests_name("version 1", tests, NULL, NULL);
    element = TL_DTYPE_BF16;
    return failures + cmocka_run_group_tests_name("version 2", tests, NULL, NULL);
}

int main(int count, char **arguments) {
    return run_on_devices(run_blocks, count, arguments);
}
