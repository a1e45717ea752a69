/* Frames that are decoded straight into their targets, by the CPU or by the mock GPU's kernels. */
#include <math.h>

#include "c/engine/rig.h"
#include "device/gpu_codec.h"
#include "storage/framed.h"
#include "support/packed.h"
#include "support/weights.h"

/* Frames of uneven sizes, so that none lies at a round offset. */
enum { FRAMES = 120, FRAME = RIG_BYTES / FRAMES / 2 * 2, DECODED = FRAMES * FRAME, SEED = 5 };

typedef struct coded {
    uint8_t *bytes;
    uint64_t decoded_at[FRAMES + 1], stored_at[FRAMES + 1];
} coded;

static coded encode(const rig *self) {
    fill_weights(self->bytes, DECODED, TL_DTYPE_BF16, TL_DTYPE_BF16, 1);
    coded out = {.bytes = malloc(FRAMES * (size_t)lossless_codec.bound(FRAME))};
    for (size_t i = 0; i < FRAMES; i++) {
        const codec_job job = {.stored = out.bytes + out.stored_at[i],
                               .stored_size = lossless_codec.bound(FRAME),
                               .decoded = self->bytes + out.decoded_at[i],
                               .frame_size = FRAME,
                               .seed = SEED + i,
                               .dtype = TL_DTYPE_BF16};
        out.decoded_at[i + 1] = out.decoded_at[i] + FRAME;
        out.stored_at[i + 1] = out.stored_at[i] + lossless_codec.encode(&job);
    }
    return out;
}

static storage_file *open_coded(const rig *self, const coded *from) {
    tl_error error;
    storage_file *stored, *file;
    const char *path = scratch_file("frames", from->bytes, from->stored_at[FRAMES]);
    assert_ok(storage_open(engine_storage(self->engine), path, NULL, NULL, &stored, &error));
    const frame_table table = {stored, &lossless_codec, SEED, FRAMES, from->decoded_at, from->stored_at, NULL};
    assert_ok(framed_open(&table, &file, &error));
    storage_release(stored);
    return file;
}

/* Returns the bytes that were read from storage. */
static uint64_t load(const rig *self, storage_file *file, uint64_t offset, uint64_t size, tl_transfer_options options) {
    tl_error error;
    tl_stats *stats;
    memset(rig_view(self), 0, RIG_BYTES);
    tl_transfer *transfer = rig_start(self, file, offset, size, options);
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    assert_ok(tl_transfer_stats(transfer, &stats, &error));
    assert_true(stats->bytes == size && stats->bytes_queued == size);
    uint64_t read = 0;
    for (size_t i = 0; i < stats->path_count; i++) read += stats->paths[i]->bytes;
    tl_free(stats);
    rig_finish(self, transfer, offset, size);
    assert_true(!offset || all_zero(rig_view(self), offset));
    assert_true(all_zero(rig_view(self) + offset + size, RIG_BYTES - offset - size));
    return read;
}

static void load_ranges(const char *device) {
    rig self = rig_open(device, (tl_engine_options){.threads = 1});
    const coded from = encode(&self);
    storage_file *file = open_coded(&self, &from);
    assert_int_equal(load(&self, file, 0, DECODED, PLAIN), from.stored_at[FRAMES]);
    assert_int_equal(load(&self, file, FRAME + 3, FRAME, PLAIN), from.stored_at[3] - from.stored_at[1]);
    load(&self, file, 7, 100, PLAIN);
    load(&self, file, 1, DECODED - 2, (tl_transfer_options){.total_bytes = GIB});
    storage_release(file);
    free(from.bytes);
    rig_close(&self);
}

static void test_a_range_reads_only_its_frames_and_writes_only_its_bytes(void **state) {
    (void)state;
    load_ranges("cpu");
    load_ranges("cuda:0");
    assert_true(mock_cuda()->count("cuLaunchKernel") > 0);
}

static void test_the_cpu_decodes_for_a_gpu_that_cannot(void **state) {
    (void)state;
    const char *const faults[] = {"cuModuleLoadData", "cuMemAlloc:0:2", "cuStreamCreateWithPriority",
                                  "cuMemHostRegister,cuMemHostAlloc"};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        rig self = rig_open("cuda:0", (tl_engine_options){0});
        const coded from = encode(&self);
        storage_file *file = open_coded(&self, &from);
        self.driver->set("FAIL", faults[i]);
        load(&self, file, 0, DECODED, PLAIN);
        assert_int_equal(self.driver->count("cuLaunchKernel"), 0);
        storage_release(file);
        free(from.bytes);
        rig_close(&self);
    }
}

static void test_a_load_does_not_wait_for_kernels_that_a_busy_gpu_cannot_load(void **state) {
    (void)state;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    const coded from = encode(&self);
    storage_file *file = open_coded(&self, &from);
    self.memory.stream = self.driver->stream_create(0);
    self.driver->hold(NULL, true);
    load(&self, file, 0, 10 * FRAME, PLAIN);
    assert_int_equal(self.driver->count("cuLaunchKernel"), 0);
    self.driver->hold(NULL, false);
    load(&self, file, 0, 10 * FRAME, PLAIN);
    assert_true(self.driver->count("cuLaunchKernel") > 0);
    self.driver->stream_destroy(self.memory.stream);
    storage_release(file);
    free(from.bytes);
    rig_close(&self);
}

static void expect_failure(const char *device, const char *fault, tl_status status, const char *words) {
    tl_error error;
    rig self = rig_open(device, (tl_engine_options){0});
    const coded from = encode(&self);
    if (!fault) from.bytes[from.stored_at[77] + 5000] ^= 1;
    storage_file *file = open_coded(&self, &from);
    self.driver->set("FAIL", fault);
    tl_transfer *transfer = rig_start(&self, file, 0, DECODED, PLAIN);
    storage_release(file);
    assert_fails(tl_transfer_wait(transfer, 60, &error), status, words);
    assert_int_equal(self.driver->count("pending"), 0);
    tl_transfer_destroy(transfer);
    free(from.bytes);
    rig_close(&self);
}

static void test_a_damaged_frame_is_named(void **state) {
    (void)state;
    expect_failure("cpu", NULL, TL_ERROR_FORMAT, "is damaged: frame 77,");
    expect_failure("cuda:0", NULL, TL_ERROR_FORMAT, "is damaged: frame 77,");
}

static void test_a_failed_driver_call_leaves_nothing_running(void **state) {
    (void)state;
    const char *const faults[] = {"cuLaunchKernel:6", "cuStreamWaitEvent:6", "cuMemcpyHtoDAsync:6", "cuEventRecord:6"};
    for (size_t i = 0; i < COUNT_OF(faults); i++) expect_failure("cuda:0", faults[i], TL_ERROR_DEVICE, "cuda:0");
}

/* Returns the device's memory that is left beside the rig's own, once the checkpoint has closed. */
static size_t left_after_loading(const rig *self, file_image packed, bool closes_beside_kernels) {
    tl_error error;
    tl_checkpoint *checkpoint;
    tl_transfer *transfer;
    const size_t launches = self->driver->count("cuLaunchKernel");
    assert_ok(tl_checkpoint_open_memory(self->engine, packed.bytes, packed.size, &checkpoint, &error));
    assert_ok(tl_transfer_create(self->engine, NULL, &transfer, &error));
    assert_ok(tl_load(transfer, checkpoint, &(tl_target){.memory = self->memory, .bytes = MIB}, 1, &error));
    assert_ok(tl_transfer_wait(transfer, 60, &error));
    tl_transfer_destroy(transfer);
    assert_true(self->driver->count("cuLaunchKernel") > launches);
    self->driver->hold(NULL, closes_beside_kernels);
    tl_checkpoint_close(checkpoint);
    self->driver->hold(NULL, false);
    return self->driver->count("allocated") - RIG_BYTES;
}

static void test_closing_a_tlpack_frees_the_scratch_space_unless_the_gpu_is_busy_or_encodes(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    const file_image original = weights_image(MIB), packed = tlpack_image(original, LOSSLESS_FRAME_BYTES, SEED);
    assert_int_equal(left_after_loading(&self, packed, false), 0);
    assert_int_equal(left_after_loading(&self, packed, true), GPU_CODEC_SCRATCH);
    assert_int_equal(left_after_loading(&self, packed, false), 0);
    assert_ok(gpu_codec_wait(self.memory.device, &lossless_codec, CODEC_ENCODE, INFINITY, &error));
    assert_int_equal(left_after_loading(&self, packed, false), GPU_CODEC_SCRATCH);
    free(original.bytes);
    free(packed.bytes);
    rig_close(&self);
}

static void test_trimming_never_harms_a_load(void **state) {
    (void)state;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    const coded from = encode(&self);
    storage_file *file = open_coded(&self, &from);
    self.memory.stream = self.driver->stream_create(0);
    load(&self, file, 0, FRAME, PLAIN);
    self.driver->hold(self.memory.stream, true);
    tl_transfer *transfer = rig_start(&self, file, 0, DECODED, PLAIN);
    engine_trim_devices(self.engine);
    assert_int_equal(self.driver->count("allocated"), RIG_BYTES + GPU_CODEC_SCRATCH);
    gpu_codec_trim(self.memory.device); /* as when the batch is added just after the engine was seen idle */
    assert_int_equal(self.driver->count("allocated"), RIG_BYTES);

    self.driver->pause(true);
    self.driver->hold(self.memory.stream, false);
    await_that(self.driver->count("pending") > 0);
    gpu_codec_trim(self.memory.device);
    assert_int_equal(self.driver->count("allocated"), RIG_BYTES + GPU_CODEC_SCRATCH);
    self.driver->pause(false);
    rig_finish(&self, transfer, 0, DECODED);
    self.driver->stream_destroy(self.memory.stream);
    storage_release(file);
    free(from.bytes);
    rig_close(&self);
}

static void test_decoding_on_a_busy_stream_holds_up_no_load(void **state) {
    (void)state;
    tl_error error;
    rig self = rig_open("cuda:0", (tl_engine_options){0});
    const coded from = encode(&self);
    storage_file *file = open_coded(&self, &from);
    load(&self, file, 0, FRAME, PLAIN); /* whose event the next launch reuses */

    tl_memory stored, decoded;
    assert_ok(tl_memory_allocate(self.memory.device, from.stored_at[1], &stored, &error));
    assert_ok(tl_memory_allocate(self.memory.device, FRAME, &decoded, &error));
    assert_ok(tl_memory_write(stored, from.bytes, from.stored_at[1], &error));
    const codec_job job = {.stored = stored.base,
                           .stored_size = (uint32_t)from.stored_at[1],
                           .decoded = decoded.base,
                           .frame_size = FRAME,
                           .size = FRAME,
                           .seed = SEED};
    gpu_work *work;
    void *stream = self.driver->stream_create(0);
    self.driver->hold(stream, true);
    assert_ok(gpu_decode_on_stream(self.memory.device, &lossless_codec, &job, 1, stream, &work, &error));
    rig_finish(&self, rig_start(&self, file, 0, DECODED, PLAIN), 0, DECODED);
    self.driver->hold(stream, false);
    assert_ok(gpu_decode_finish(work, &(uint64_t){0}, &error));

    self.driver->stream_destroy(stream);
    tl_memory_free(stored);
    tl_memory_free(decoded);
    storage_release(file);
    free(from.bytes);
    rig_close(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_range_reads_only_its_frames_and_writes_only_its_bytes),
        cmocka_unit_test(test_the_cpu_decodes_for_a_gpu_that_cannot),
        cmocka_unit_test(test_a_load_does_not_wait_for_kernels_that_a_busy_gpu_cannot_load),
        cmocka_unit_test(test_a_damaged_frame_is_named),
        cmocka_unit_test(test_a_failed_driver_call_leaves_nothing_running),
        cmocka_unit_test(test_closing_a_tlpack_frees_the_scratch_space_unless_the_gpu_is_busy_or_encodes),
        cmocka_unit_test(test_trimming_never_harms_a_load),
        cmocka_unit_test(test_decoding_on_a_busy_stream_holds_up_no_load),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
