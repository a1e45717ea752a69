#include "base/arithmetic.h"
#include "doctor/verdict.h"
#include "support/support.h"

/* An 8 GB model on a 2 GB/s disk, beside a GPU with 50 GB/s of PCIe bandwidth, which cached bytes load to at 40. */
static facts server(double cached) {
    return (facts){
        .has_source = true,
        .source = {.opened = true, .bytes = 8000000000, .cached = cached, .warm_up = {1e9, 0.5}, .rate = 2e9},
        .device = {.label = "cuda:0",
                   .kind = TL_DEVICE_DISCRETE,
                   .memory = 80000000000,
                   .pci = {16, 16, 32, 32},
                   .rate = 50e9,
                   .sample = {.all = {2e9, 0.07}, .rate = 40e9}},
        .machine = {.cores = 16, .topology = {16, 1}, .ram = {128000000000, 100000000000, false}},
    };
}

static void assert_verdict(const facts *known, const char *topic, double seconds, const char *fix) {
    const verdict got = verdict_for(known);
    assert_string_equal(got.bottleneck.topic, topic);
    assert_float_equal(got.expected_seconds, seconds, 0.001);
    if (!strstr(got.bottleneck.fix, fix)) fail_msg("\"%s\" is not in \"%s\"", fix, got.bottleneck.fix);
}

static void test_a_cached_load_pays_its_set_up_once(void **state) {
    (void)state;
    const facts known = server(1);
    assert_verdict(&known, "link", 0.07 + 6.0 / 40, "None is needed");
}

static void test_a_cold_load_waits_for_the_disk_and_the_page_cache(void **state) {
    (void)state;
    const facts cold = server(0), unknown = server(-1), half = server(0.5);
    assert_verdict(&cold, "storage", 4 / 0.85, "later ones come from the page cache");
    assert_verdict(&unknown, "storage", 4 / 0.85, "later ones come from the page cache");
    assert_verdict(&half, "storage", 0.07 + 2.0 / 40 + 2 / 0.85, "later ones come from the page cache");
}

static void test_a_burst_counts_only_for_the_bytes_that_it_lasted(void **state) {
    (void)state;
    facts known = server(1);
    known.source.direct = true;
    known.source.warm_up = (timed_bytes){4e9, 0.5};
    assert_verdict(&known, "storage", 0.5 + 2, "--io");
    known.source.bytes = 2000000000;
    assert_verdict(&known, "storage", 0.25, "--io");
}

static void test_a_container_too_small_to_cache_the_model_is_named(void **state) {
    (void)state;
    facts known = server(0);
    known.machine.ram = (os_ram){4000000000, 3000000000, true};
    assert_verdict(&known, "storage", 4, "container's memory limit");
}

static void test_a_remote_model_wants_a_local_cache(void **state) {
    (void)state;
    facts known = server(0);
    known.source.remote = true;
    known.source.header_seconds = 0.3;
    assert_verdict(&known, "network", 4.3, "--cache");
    known.source.mounted = true;
    known.source.mount = (os_mount){.kind = OS_MOUNT_NETWORK, .type = "fuse.sshfs"};
    assert_verdict(&known, "network", 4.3, "max_background");
    known.source.header_seconds = 5;
    assert_verdict(&known, "headers", 9, "Fewer files");
}

static void test_few_cpu_cores_point_to_their_limit(void **state) {
    (void)state;
    facts known = server(1);
    known.device.sample = (load_sample){.all = {2e9, 0.2}, .rate = 10e9};
    known.machine.cores = 2;
    assert_verdict(&known, "processors", 0.8, "CPU limit");
    strcpy(known.device.warning, "pinning was refused");
    assert_verdict(&known, "link", 0.8, "pinning");
}

static void assert_cached_load(const facts *known, const char *words) {
    static finding_list found;
    found.count = 0;
    describe_facts(known, &found);
    for (size_t i = 0; i < found.count; i++)
        if (!strcmp(found.items[i].topic, "cached load") && strstr(found.items[i].text, words)) return;
    fail_msg("no finding says \"%s\"", words);
}

static void test_the_path_of_a_cached_load_is_explained_and_shapes_the_advice(void **state) {
    (void)state;
    facts known = server(1);
    assert_cached_load(&known, "not known");
    known.device.sample = (load_sample){.all = {2e9, 0.1}, .rate = 20e9, .of_model = true, .zero_copy = 0.9};
    assert_cached_load(&known, "goes zero-copy (90%");
    assert_verdict(&known, "processors", 0.4, "XFS");
    known.source.mount.large_folios = true;
    assert_verdict(&known, "processors", 0.4, "drop it from the page cache");
    known.device.sample.zero_copy = 0;
    known.source.buffered = true;
    assert_cached_load(&known, "--io buffered");
    assert_verdict(&known, "processors", 0.4, "Leave --io at auto");
    strcpy(known.device.sample.why_staged, "the GPU is busy");
    assert_cached_load(&known, "staging buffers: the GPU is busy");
}

static void test_a_compressed_model_is_read_and_cached_at_its_stored_size(void **state) {
    (void)state;
    facts known = server(0);
    known.source.saving = 0.25;
    known.machine.ram.available = 7000000000;
    assert_verdict(&known, "storage", 3 / 0.85, "later ones come from the page cache");
}

static void test_a_narrow_slot_can_be_slower_than_the_disk(void **state) {
    (void)state;
    facts known = server(0);
    known.device.pci.lanes = 1;
    known.device.rate = 1e9;
    known.device.sample = (load_sample){0};
    assert_verdict(&known, "link", 8, "slot");
}

static void test_storage_that_could_not_be_timed_gives_no_time_unless_all_is_cached(void **state) {
    (void)state;
    facts known = server(0.5);
    known.source.rate = 0;
    known.source.warm_up = (timed_bytes){0};
    assert_verdict(&known, "storage", -1, "tensorlift bench");
    known.source.cached = 1;
    assert_verdict(&known, "link", 0.22, "None is needed");
}

static void test_a_load_that_cannot_finish_has_no_time(void **state) {
    (void)state;
    facts known = server(1);
    known.device.memory = 4000000000;
    assert_verdict(&known, "memory", -1, "--place");
    known.device.failure.code = TL_ERROR_TIMEOUT;
    assert_verdict(&known, "driver", -1, "--device cpu");
    known.device.kind = TL_DEVICE_CPU;
    assert_verdict(&known, "processors", -1, "less other work");
    known.source.failure.code = TL_ERROR_TIMEOUT;
    assert_verdict(&known, "storage", -1, "mount");
}

static void assert_estimate(const facts *known, model_format format, double size, const char *placement, double step) {
    static comfyui_facts comfyui = {.volume_count = 1};
    comfyui.volumes[0].source = known->source;
    const model_facts model = {.file.size = (uint64_t)size, .bytes = (uint64_t)size, .format = format};
    const model_estimate got = estimate_for(known, &comfyui, &model);
    assert_string_equal(got.placement, placement);
    assert_float_equal(got.step_seconds, step, 0.001);
    if (step >= 0) assert_true(got.load_seconds >= size / 2e9 && got.load_seconds < size / 1.6e9);
}

static void test_a_comfyui_model_fits_offloads_or_streams(void **state) {
    (void)state;
    facts known = server(1);
    known.device.memory = 12000000000; /* of which ComfyUI gives weights 9.2816 GB */
    known.machine.ram = (os_ram){48000000000, 20000000000, false};
    assert_estimate(&known, MODEL_STOCK, 9e9, "fits", 0);
    assert_estimate(&known, MODEL_STOCK, 14e9, "offloads", 4.7184 / 40);
    assert_estimate(&known, MODEL_GGUF, 14e9, "streams", 4.7184 / 40);
    assert_estimate(&known, MODEL_STOCK, 28e9, "streams", 18.7184 / 40);
    assert_estimate(&known, MODEL_STOCK, 40e9, "streams", 30.7184 / 2); /* beyond the page cache */
    known.device.kind = TL_DEVICE_CPU;
    assert_estimate(&known, MODEL_STOCK, 28e9, "fits", 0);
    assert_estimate(&known, MODEL_STOCK, 40e9, "streams", 30.0 / 2);
    known.device.failure.code = TL_ERROR_DEVICE;
    assert_estimate(&known, MODEL_STOCK, 9e9, "unknown", -1);
}

static void test_what_streams_is_what_the_node_pack_streams(void **state) {
    (void)state;
    static const struct {
        uint64_t size, vram, ram;
        bool streams;
    } rows[] = {
#include "support/streaming_rule.inc"
    };
    static const comfyui_facts comfyui;
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        facts known = server(1);
        known.device.kind = rows[i].vram ? TL_DEVICE_DISCRETE : TL_DEVICE_CPU;
        known.device.memory = (rows[i].vram * 1000000 + GIB * 8 / 10 + 400 * MIB) * 100 / 88; /* as ComfyUI does */
        known.machine.ram.total = rows[i].ram * 1000000;
        const model_facts packed = {.file.size = rows[i].size * 700000, .bytes = rows[i].size * 1000000};
        assert_int_equal(!strcmp(estimate_for(&known, &comfyui, &packed).placement, "streams"), rows[i].streams);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_cached_load_pays_its_set_up_once),
        cmocka_unit_test(test_a_cold_load_waits_for_the_disk_and_the_page_cache),
        cmocka_unit_test(test_a_burst_counts_only_for_the_bytes_that_it_lasted),
        cmocka_unit_test(test_a_container_too_small_to_cache_the_model_is_named),
        cmocka_unit_test(test_a_remote_model_wants_a_local_cache),
        cmocka_unit_test(test_few_cpu_cores_point_to_their_limit),
        cmocka_unit_test(test_the_path_of_a_cached_load_is_explained_and_shapes_the_advice),
        cmocka_unit_test(test_a_compressed_model_is_read_and_cached_at_its_stored_size),
        cmocka_unit_test(test_a_narrow_slot_can_be_slower_than_the_disk),
        cmocka_unit_test(test_storage_that_could_not_be_timed_gives_no_time_unless_all_is_cached),
        cmocka_unit_test(test_a_load_that_cannot_finish_has_no_time),
        cmocka_unit_test(test_a_comfyui_model_fits_offloads_or_streams),
        cmocka_unit_test(test_what_streams_is_what_the_node_pack_streams),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
