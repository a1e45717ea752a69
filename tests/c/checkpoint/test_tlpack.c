#include "support/scripted.h"

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "checkpoint/unpack.h"
#include "storage/framed.h"
#include "support/packed.h"

enum { LARGE = 5 << 20, SMALL = 6000, SMALL_FRAME = 2048 };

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

static file_image packed_weights(size_t size, size_t frame_size, uint64_t seed) {
    const file_image original = weights_image(size), packed = tlpack_image(original, frame_size, seed);
    free(original.bytes);
    return packed;
}

/* Closes the checkpoint. */
static tl_status load(tl_checkpoint *from, tl_io io, void *out, size_t size, tl_error *error) {
    tl_transfer *transfer;
    const tl_transfer_options options = {.size = sizeof options, .io = io};
    assert_int_equal(tl_transfer_create(engine, &options, &transfer, error), TL_OK);
    tl_status status =
        tl_load(transfer, from, &(tl_target){.memory = {.device = cpu, .base = out}, .bytes = size}, 1, error);
    if (status == TL_OK) status = tl_transfer_wait(transfer, TL_FOREVER, error);
    tl_transfer_destroy(transfer);
    tl_checkpoint_close(from);
    return status;
}

static tl_status load_small(file_image packed, tl_error *error) {
    static uint8_t out[SMALL];
    tl_checkpoint *checkpoint;
    TRY(tl_checkpoint_open_memory(engine, packed.bytes, packed.size, &checkpoint, error));
    return load(checkpoint, TL_IO_AUTO, out, SMALL, error);
}

static void test_a_file_of_any_name_loads_as_its_original_on_every_path(void **state) {
    (void)state;
    tl_error error;
    const file_image original = weights_image(LARGE), packed = tlpack_image(original, LOSSLESS_FRAME_BYTES, 7);
    const char *path = scratch_file("model", packed.bytes, packed.size);
    for (tl_io io = TL_IO_AUTO; io <= TL_IO_DIRECT; io++) {
        tl_checkpoint *checkpoint;
        assert_ok(tl_checkpoint_open(engine, path, NULL, &checkpoint, &error));
        const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
        assert_string_equal(info->format, "safetensors");
        assert_int_equal(info->compressed_bytes, packed.size);
        assert_int_equal(info->original_bytes, original.size);
        uint8_t *out = noise(LARGE, 2);
        const tl_status status = load(checkpoint, io, out, LARGE, &error);
        if (io != TL_IO_DIRECT || status != TL_ERROR_UNSUPPORTED) {
            assert_ok(status);
            assert_memory_equal(out, original.bytes + original.size - LARGE, LARGE);
        }
        free(out);
    }
    free(original.bytes);
    free(packed.bytes);
}

static void test_a_run_that_cuts_frames_fetches_each_stored_byte_once(void **state) {
    (void)state;
    tl_error error;
    const file_image original = weights_image(LARGE), packed = tlpack_image(original, 100000, 7);
    script source = {.bytes = packed.bytes};
    storage_file *file = scripted_file(&source, packed.size, VOLUME_OBJECT, "server");
    assert_ok(unpack_file(&file, &(file_start){"", packed.bytes, packed.size, packed.size}, NULL, &error));
    uint8_t *out = noise(original.size, 2);
    storage_io io = {.run_end = original.size};
    for (size_t step = 1; io.offset < original.size; io.offset += io.size, step = step * 3 + 1) {
        io.size = smaller(step, original.size - io.offset);
        io.buffer = out + io.offset;
        assert_ok(storage_read(file, &io, &error));
    }
    storage_end_run(file, &io);
    assert_memory_equal(out, original.bytes, original.size);
    assert_int_equal(source.bytes_read, packed.size - TLPACK_HEADER_BYTES);
    assert_int_equal(source.backward_steps, 0);
    assert_int_equal(source.open_runs, 0);
    storage_release(file);
    assert_true(source.closed);
    free(out);
    free(original.bytes);
    free(packed.bytes);
}

static void test_any_flipped_byte_and_any_lost_end_is_an_error(void **state) {
    (void)state;
    tl_error error;
    const file_image packed = packed_weights(SMALL, SMALL_FRAME, 7);
    assert_ok(load_small(packed, &error));
    for (size_t at = 0; at < packed.size; at++) {
        packed.bytes[at] ^= (uint8_t)(1U << at % 8);
        assert_fails(load_small(packed, &error), TL_ERROR_FORMAT, at < 8 ? "" : "damaged");
        packed.bytes[at] ^= (uint8_t)(1U << at % 8);
        if (at >= 8) assert_fails(load_small((file_image){packed.bytes, at, at}, &error), TL_ERROR_FORMAT, "cut short");
    }
    free(packed.bytes);
}

static void test_a_frame_of_another_file_is_refused(void **state) {
    (void)state;
    tl_error error;
    const file_image packed = packed_weights(SMALL, SMALL_FRAME, 7), other = packed_weights(SMALL, SMALL_FRAME, 99);
    assert_int_equal(packed.size, other.size);
    memcpy(packed.bytes + TLPACK_HEADER_BYTES, other.bytes + TLPACK_HEADER_BYTES, packed.size / 2);
    assert_fails(load_small(packed, &error), TL_ERROR_FORMAT, "frame 0, at byte 48, fails its check");
    free(packed.bytes);
    free(other.bytes);
}

static void test_a_table_that_lies_is_refused_despite_its_checksum(void **state) {
    (void)state;
    tl_error error;
    static const struct {
        int32_t decoded, stored;
        const char *words;
    } lies[] = {{-SMALL_FRAME, 0, "impossible"}, {LOSSLESS_FRAME_BYTES, 0, "impossible"},
                {0, -8, "impossible"},           {0, 1 << 20, "impossible"},
                {0, -16, "describes"},           {1, 0, "its header says"}};
    for (size_t i = 0; i < COUNT_OF(lies); i++) {
        const file_image packed = packed_weights(SMALL, SMALL_FRAME, 7);
        tlpack_header container;
        assert_ok(tlpack_parse_header(&(file_start){"", packed.bytes, packed.size, packed.size}, &container, &error));
        tlpack_entry *table = (void *)(packed.bytes + packed.size - tlpack_table_bytes(&container));
        table->decoded += (uint32_t)lies[i].decoded;
        table->stored += (uint32_t)lies[i].stored;
        tlpack_seal_table(&container, table);
        assert_fails(load_small(packed, &error), TL_ERROR_FORMAT, lies[i].words);
        container.frame_count = UINT64_MAX / 8;
        tlpack_write_header(&container, packed.bytes);
        assert_fails(load_small(packed, &error), TL_ERROR_FORMAT, "limit of 16000000 frames");
        free(packed.bytes);
    }
}

static void test_a_later_version_asks_for_an_upgrade(void **state) {
    (void)state;
    tl_error error;
    const file_image packed = packed_weights(SMALL, SMALL_FRAME, 7);
    packed.bytes[8] = 2;
    memcpy(packed.bytes + 40, &(uint64_t){checksum(packed.bytes, 40)}, 8);
    assert_fails(load_small(packed, &error), TL_ERROR_UNSUPPORTED, "version 2");
    free(packed.bytes);
}

static void test_one_inside_another_is_refused(void **state) {
    (void)state;
    tl_error error;
    const file_image inner = packed_weights(SMALL, SMALL_FRAME, 7), outer = tlpack_image(inner, SMALL_FRAME, 8);
    assert_fails(load_small(outer, &error), TL_ERROR_FORMAT, "inside another");
    free(inner.bytes);
    free(outer.bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_file_of_any_name_loads_as_its_original_on_every_path),
        cmocka_unit_test(test_a_run_that_cuts_frames_fetches_each_stored_byte_once),
        cmocka_unit_test(test_any_flipped_byte_and_any_lost_end_is_an_error),
        cmocka_unit_test(test_a_frame_of_another_file_is_refused),
        cmocka_unit_test(test_a_table_that_lies_is_refused_despite_its_checksum),
        cmocka_unit_test(test_a_later_version_asks_for_an_upgrade),
        cmocka_unit_test(test_one_inside_another_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
