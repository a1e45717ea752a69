/* What x86-64 Linux wrote must read the same on every platform, most of which have no Python to test with.
 * tests/contracts/stored says how each sample was made. */
#include "support/support.h"

#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/arithmetic.h"
#include "base/text.h"
#include "codec/cast.h"

static tl_error error;
static tl_engine *engine;
static tl_device *cpu;

static int set_up(void **state) {
    (void)state;
    return tl_engine_create(NULL, &engine, NULL) || tl_device_open(engine, "cpu", &cpu, NULL);
}

static int tear_down(void **state) {
    (void)state;
    tl_engine_destroy(engine);
    return 0;
}

static void assert_tensor(tl_checkpoint *checkpoint, const char *name, const void *wanted, size_t size) {
    uint8_t *got = noise(size, 0);
    tl_target target = {.memory = {.device = cpu, .base = got}, .bytes = size};
    tl_transfer *transfer;
    assert_ok(tl_checkpoint_find(checkpoint, name, &target.tensor, &error));
    assert_ok(tl_transfer_create(engine, NULL, &transfer, &error));
    assert_ok(tl_load(transfer, checkpoint, &target, 1, &error));
    assert_ok(tl_transfer_wait(transfer, TL_FOREVER, &error));
    tl_transfer_destroy(transfer);
    assert_memory_equal(got, wanted, size);
    free(got);
}

static void assert_is_the_model(const char *path) {
    static float wide[70000];
    static uint16_t half[9000], counts[9];
    for (uint32_t i = 0; i < COUNT_OF(wide); i++) {
        const uint16_t step = (uint16_t)(i * 7 % 13);
        wide[i] = step > 10 ? step : 0;
        if (i < COUNT_OF(counts)) counts[i] = step;
        if (i < COUNT_OF(half)) dtype_convert(&half[i], TL_DTYPE_F16, &(float){(float)(sqrt(i) / 7)}, TL_DTYPE_F32, 1);
    }
    tl_checkpoint *checkpoint;
    assert_ok(tl_checkpoint_open(engine, path, NULL, &checkpoint, &error));
    assert_tensor(checkpoint, "wide", wide, sizeof wide);
    assert_tensor(checkpoint, "half", half, sizeof half);
    assert_tensor(checkpoint, "counts", counts, sizeof counts);
    tl_checkpoint_close(checkpoint);

    tl_verify_report *report;
    assert_ok(tl_verify(engine, path, NULL, &report, &error));
    assert_int_equal(report->damage_count, 0);
    tl_free(report);
}

static void test_a_tlpack_loads_verifies_and_converts_both_ways(void **state) {
    (void)state;
    const char *paths[] = {STORED_SAMPLES "/tlpack-1/model.tlpack", scratch_path("model.safetensors"),
                           scratch_path("model.tlpack")};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        if (i) assert_ok(tl_convert(engine, paths[i - 1], paths[i], NULL, NULL, &error));
        assert_is_the_model(paths[i]);
    }
}

/* A store writes to its folder, so it gets a copy. */
static const char *copy_of_folder(const char *sample, const char *name) {
    static uint8_t bytes[1 << 18];
    char path[1024];
    glob_t entries = {0};
    text_print(path, sizeof path, STORED_SAMPLES "/%s/*/*.kv", sample);
    assert_int_equal(glob(path, 0, NULL, &entries), 0);
    assert_int_equal(mkdir(scratch_path(name), 0700), 0);
    for (size_t i = 0; i < entries.gl_pathc; i++) {
        FILE *file = fopen(entries.gl_pathv[i], "rb");
        assert_non_null(file);
        const size_t size = fread(bytes, 1, sizeof bytes, file);
        fclose(file);
        const char *inside = entries.gl_pathv[i] + sizeof STORED_SAMPLES + strlen(sample) + 1;
        text_print(path, sizeof path, "%s/%.2s", name, inside);
        assert_int_equal(mkdir(scratch_path(path), 0700), 0);
        text_print(path, sizeof path, "%s/%s", name, inside);
        scratch_file(path, bytes, size);
    }
    globfree(&entries);
    return scratch_path(name);
}

/* The block's two layers, one after the other, for the caller to free. */
static void *get_block(const char *const *folders, size_t count, const char *key, size_t first, size_t second) {
    const tl_kv_options options = {
        .size = sizeof options, .folders = folders, .folder_count = count, .name_space = {"stored", 6}, .min_free = 1};
    uint8_t *got = noise(first + second, 0);
    const tl_kv_part parts[] = {{.memory = {.device = cpu, .base = got}, .size = first},
                                {.memory = {.device = cpu, .base = got + first}, .size = second, .layer = 1}};
    const tl_kv_block block = {.key = {key, strlen(key)}, .parts = parts, .part_count = 2};
    tl_kv *store;
    tl_kv_job *job;
    tl_kv_result result;
    assert_ok(tl_kv_open(engine, &options, &store, &error));
    assert_ok(tl_kv_get(store, &block, 1, NULL, &job, &error));
    assert_ok(tl_kv_job_wait(job, TL_FOREVER, &result, &error));
    tl_kv_job_destroy(job);
    tl_kv_close(store);
    assert_string_equal(tl_kv_result_name(result), "ok");
    return got;
}

static void test_kv_entries_of_version_1_are_served(void **state) {
    (void)state;
    static const struct {
        const char *key;
        size_t first, second;
    } blocks[] = {{"start", 300, 5}, {"end", 512, 66000}};
    const char *folders[] = {copy_of_folder("kv-1/a", "a"), copy_of_folder("kv-1/b", "b")};
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        const size_t first = blocks[i].first;
        uint8_t *got = get_block(folders, 2, blocks[i].key, first, blocks[i].second);
        for (size_t at = 0; at < first + blocks[i].second; at++)
            assert_int_equal(got[at], (at < first ? at : at - first) * 7 % 251 + 2);
        free(got);
    }
}

static void test_a_kv_entry_of_version_2_is_served(void **state) {
    (void)state;
    enum { FIRST = 140000, SECOND = 3001 };
    const char *folder = copy_of_folder("kv-2", "compressed");
    uint16_t *got = get_block(&folder, 1, "compressed", sizeof(uint16_t[FIRST]), sizeof(uint16_t[SECOND]));
    for (size_t at = 0; at < FIRST + SECOND; at++) assert_int_equal(got[at], 0x3C00 + (at * 7 % 13 > 10) * 0x400);
    free(got);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_tlpack_loads_verifies_and_converts_both_ways),
        cmocka_unit_test(test_kv_entries_of_version_1_are_served),
        cmocka_unit_test(test_a_kv_entry_of_version_2_is_served),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
