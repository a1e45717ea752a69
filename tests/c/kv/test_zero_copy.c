/* Gets by DMA from the page cache, on the mock driver. */
#include "c/kv/fixture.h"

#include <math.h>
#include <stdatomic.h>

#include "device/gpu_codec.h"
#include "engine/state.h"
#include "support/mock.h"

/* Enough for zero-copy, though only the first is stored. */
static const char KEYS[] = "abcdef";

static const mock_driver *cuda;
static tl_kv *store;
static atomic_bool busy_once_mapped;

WRAP(int, os_file_map, os_file file, uint64_t offset, size_t size, os_mapping *mapping) {
    if (busy_once_mapped) cuda->hold(NULL, true);
    return __real_os_file_map(file, offset, size, mapping);
}

/* As if one slow core had been timed, and the GPU had just been seen idle. A get stages its first chunk. */
static void store_an_entry(void) {
    skip_unless_cache_can_be_watched();
    cuda = mock_cuda();
    set_up_fixture("cuda:0", (tl_engine_options){.threads = 1});
    layers = 8, layer_size = 3 * MIB, element = TL_DTYPE_BF16;
    store = open_store((tl_kv_options){0});
    assert_ok(gpu_codec_wait_rows(device, &lossless_codec, CODEC_DECODE, INFINITY, &error));
    assert_put(store, "a", "o");
    FILE *entry = fopen(path_of('a'), "rb");
    for (char block[1 << 16]; fread(block, 1, sizeof block, entry) == sizeof block;) continue;
    fclose(entry);
    assert_get(store, "a", "o"); /* which pins the staging buffers */

    engine->windows.trial.staged = (rate_meter){(double)GIB, 1};
    device->idle_until = INFINITY;
}

static void close_store(void) {
    tl_kv_close(store);
    tear_down_fixture(NULL);
}

static bool went_by_zero_copy(void) {
    tl_stats *stats;
    bool found = false;
    assert_ok(tl_engine_stats(engine, &stats, &error));
    for (size_t i = 0; i < stats->path_count; i++) found |= !strcmp(stats->paths[i]->io, "zero-copy");
    tl_free(stats);
    return found;
}

static void test_a_cached_entry_needs_no_cpu_copy_and_is_still_verified(void **state) {
    (void)state;
    store_an_entry();
    assert_get(store, KEYS, "oaaaaa");
    assert_true(went_by_zero_copy());

    flip_byte(path_of('a'), 12 << 20);
    device->idle_until = INFINITY;
    cuda->reset();
    assert_get(store, KEYS, "daaaaa");
    assert_true(cuda->count("cuMemHostRegister_v2") && !is_on_disk('a'));
    close_store();
}

static void test_waiting_to_unpin_holds_up_no_other_job(void **state) {
    (void)state;
    store_an_entry();
    void *stream = cuda->stream_create(0);
    busy_once_mapped = true;
    const work get = start_on(stream, store, 'g', KEYS, (tl_kv_job_options){0});
    assert_ok(tl_kv_job_wait_layer(get.job, 7, 60, NULL, &error));
    assert_lookup(store, "ab", "oa");
    assert_fails(tl_kv_job_wait(get.job, 0.01, NULL, &error), TL_PENDING, "");
    busy_once_mapped = false;
    cuda->hold(NULL, false);
    assert_string_equal(finish(get), "oaaaaa");
    cuda->stream_destroy(stream);
    close_store();
}

static void test_a_get_beside_a_running_model_is_staged(void **state) {
    (void)state;
    store_an_entry();
    void *stream = cuda->stream_create(0);
    cuda->hold(stream, true);
    const work get = start_on(stream, store, 'g', KEYS, (tl_kv_job_options){0});
    cuda->hold(stream, false);
    assert_string_equal(finish(get), "oaaaaa");
    assert_false(went_by_zero_copy());
    cuda->stream_destroy(stream);
    close_store();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_cached_entry_needs_no_cpu_copy_and_is_still_verified),
        cmocka_unit_test(test_waiting_to_unpin_holds_up_no_other_job),
        cmocka_unit_test(test_a_get_beside_a_running_model_is_staged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
