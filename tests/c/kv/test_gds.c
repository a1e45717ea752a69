/* The store on the mock cuFile and CUDA. */
#include "c/kv/fixture.h"

#include <dlfcn.h>

#include "codec/rows.h"
#include "device/gpu_kernel.h"
#include "support/gds_machine.h"
#include "support/mock.h"
#include "support/mock/cufile.h"

static const mock_driver *cuda;
static cufile_tally *tally;

static int begin(void **state) {
    (void)state;
    cuda = mock_cuda();
    tally = dlsym(mock_library("libcufile.so.0"), "mock_cufile_tally");
    gds_machine_make();
    setenv("MOCK_CUFILE_WAY", "nvidia-fs", 1);
    set_up_fixture("cuda:0", (tl_engine_options){.chunk_size = MIB});
    layers = 8, layer_size = 9 * 18432;
    element = 0;
    return 0;
}

static int end(void **state) {
    tear_down_fixture(state);
    return tally->handles || tally->buffers || cuda->count("allocated");
}

static uint64_t bytes_read_by(const char *io) {
    tl_stats *stats;
    uint64_t bytes = 0;
    assert_ok(tl_engine_stats(engine, &stats, &error));
    for (size_t i = 0; i < stats->path_count; i++)
        if (!stats->paths[i]->written && !strcmp(stats->paths[i]->io, io)) bytes += stats->paths[i]->bytes;
    tl_free(stats);
    return bytes;
}

static void test_what_gds_delivers_is_read_back_and_verified(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device});
    assert_put(store, "ab", "oo");
    assert_get(store, "ab", "oo");
    assert_int_equal(bytes_read_by("gds"), 2 * layers * layer_size);
    flip_byte(path_of('b'), 300000);
    assert_get(store, "ab", "od");
    tl_kv_close(store);
}

static void test_trusting_gds_skips_the_check_on_gets_alone(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device, .trust_gds = true});
    tl_kv *without_gds = open_store((tl_kv_options){.trust_gds = true});
    assert_put(store, "ab", "oo");
    assert_get(store, "a", "o");
    flip_byte(path_of('b'), 300000);
    const work get = start(store, 'g', "b");
    tl_kv_result result;
    assert_ok(tl_kv_job_wait(get.job, 60, &result, &error));
    assert_true(result == TL_KV_OK && !holds_its_bytes(&get, 0, get.block_size));
    tl_kv_job_destroy(get.job);
    tl_memory_free(get.memory);
    assert_get(without_gds, "ab", "od");
    tl_kv_close(store);
    tl_kv_close(without_gds);
}

static void test_frames_are_verified_on_the_gpu_even_if_gds_is_trusted(void **state) {
    (void)state;
    element = TL_DTYPE_BF16;
    tl_kv *store = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device, .trust_gds = true});
    assert_put(store, "ab", "oo");
    assert_get(store, "ab", "oo");
    assert_in_range(bytes_read_by("gds"), 2 * layers * layer_size * 11 / 16, 2 * layers * layer_size * 3 / 4);
    flip_byte(path_of('b'), 300000);
    assert_get(store, "ab", "od");
    tl_kv_close(store);

    store = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device, .ram = 2 * MIB});
    assert_put(store, "c", "o");
    assert_get(store, "ac", "oo");
    assert_int_equal(stats_of(store)->ram_hits, 1);
    tl_kv_close(store);
}

static void test_the_cpu_does_the_work_until_the_kernels_load_or_if_they_cannot(void **state) {
    (void)state;
    element = TL_DTYPE_BF16;
    cuda->set("FAIL", "cuLinkCreate:0:218");
    assert_fails(gpu_kernel_wait(device, ROWS_KERNEL, 60, &error), TL_ERROR_DEVICE, "error 218");
    cuda->set("FAIL", NULL);
    tl_kv *plain = open_store((tl_kv_options){0}), *store = open_store((tl_kv_options){.ram = 4 * MIB});
    assert_put(plain, "a", "o");
    assert_put(store, "b", "o");
    assert_get(plain, "ab", "oo");
    for (int round = 0; round < 2; round++) assert_get(store, "ab", "oo");
    assert_int_equal(stats_of(store)->ram_hits, 3);
    assert_true(stats_of(store)->ram_bytes < 2 * layers * layer_size * 3 / 4);
    flip_byte(path_of('b'), 300000);
    assert_get(plain, "ab", "od");

    /* GPUDirect Storage leaves the CPU out, so it can only write and read version 1. */
    tl_kv *direct = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device});
    assert_put(direct, "c", "o");
    assert_get(direct, "ac", "!o");
    assert_last_error(direct, "io=auto would work: it is compressed");
    tl_kv_close(direct);
    tl_kv_close(plain);
    tl_kv_close(store);
}

static void test_ram_works_beside_gds(void **state) {
    (void)state;
    tl_kv *store = open_store((tl_kv_options){.io = TL_IO_GDS, .device = device, .ram = 2 * MIB});
    assert_put(store, "ab", "oo");
    assert_get(store, "ab", "oo");
    assert_int_equal(stats_of(store)->ram_hits, 1);
    tl_kv_close(store);
}

static void test_opening_fails_with_the_reason_if_any_folder_lacks_gds(void **state) {
    (void)state;
    tl_kv *store;
    const char *folders[] = {folder, scratch_path("indirect")};
    tl_kv_options options = {.folders = folders, .folder_count = 2, .io = TL_IO_GDS, .device = device};
    assert_fails(try_to_open(options, &store), TL_ERROR_UNSUPPORTED, "compatibility mode");
    assert_non_null(strstr(error.message, folders[1]));
    assert_int_equal(files_in(folders[0], "").count + files_in(folders[1], "").count, 0);

    options.io = TL_IO_CUFILE;
    store = open_store(options);
    assert_put(store, "abcdef", "oooooo");
    assert_get(store, "abcdef", "oooooo");
    assert_true(bytes_read_by("cufile") > 0);
    tl_kv_close(store);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, begin, end)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_what_gds_delivers_is_read_back_and_verified),
        TEST(test_trusting_gds_skips_the_check_on_gets_alone),
        TEST(test_frames_are_verified_on_the_gpu_even_if_gds_is_trusted),
        TEST(test_the_cpu_does_the_work_until_the_kernels_load_or_if_they_cannot),
        TEST(test_ram_works_beside_gds),
        TEST(test_opening_fails_with_the_reason_if_any_folder_lacks_gds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
