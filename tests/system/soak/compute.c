/* Kernels on the caller's streams, whose results are compared with the CPU's. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "device/fence_set.h"
#include "device/gpu.h"
#include "device/gpu_codec.h"
#include "device/gpu_kernel.h"
#include "support/quantized.h"
#include "system/soak/activities.h"

typedef struct expansion {
    tl_quantized weight;
    tl_memory memory; /* the result, and then the parts */
    uint64_t count;
    float *expected;
} expansion;

/* Any bytes will do for the parts. */
static expansion expansion_make(actor *self, const quant_type *type, uint64_t rows, uint64_t columns) {
    tl_quantized on_host = {.size = sizeof on_host,
                            .scheme = type->scheme,
                            .rows = rows,
                            .columns = columns,
                            .block_rows = 128,
                            .block_columns = 64,
                            .bits = 4,
                            .nested_block = 256,
                            .transposed = type->scheme != TL_SCHEME_GGML && below(self, 2)};
    quantized_describe(&on_host, type->dtype, below(self, 2));
    expansion made = {.weight = on_host, .count = rows * columns, .expected = malloc(rows * columns * sizeof(float))};
    uint64_t at = made.count * sizeof(float), end = at;
    for (quant_part_index i = 0; i < PART_COUNT; i++) end += round_up(quantized_part(&on_host, i)->bytes, 256);
    MUST(tl_memory_allocate(self->site->device, end, &made.memory, &self->error));
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        tl_quantized_part *part = quantized_part(&on_host, i);
        if (!part->bytes) continue;
        part->address = self->site->truth->large + (size_t)16 * below(self, 1000);
        MUST(tl_memory_write(after(made.memory, at), part->address, part->bytes, &self->error));
        quantized_part(&made.weight, i)->address = (uint8_t *)made.memory.base + at;
        at += round_up(part->bytes, 256);
    }
    MUST(tl_dequantize(&on_host, TL_DTYPE_F32, (tl_memory){self->site->host, made.expected, 0, NULL}, TL_FOREVER,
                       &self->error));
    return made;
}

/* False if the GPU was too full for the kernels to load. */
static bool expand(actor *self, const expansion *work, unsigned times) {
    tl_status status = TL_OK;
    while (times-- && status == TL_OK)
        status = tl_dequantize(&work->weight, TL_DTYPE_F32, work->memory, TL_FOREVER, &self->error);
    const bool full = status != TL_OK && strstr(self->error.message, "out of memory");
    REQUIRE(status == TL_OK || (full && is_excused(TL_ERROR_DEVICE_FULL)), self->error.message);
    MUST(device_wait_for_stream(work->memory.device, work->memory.stream, &self->error));
    return status == TL_OK;
}

static void require_values(actor *self, const expansion *work) {
    float *found = (float *)read_back(self, work->memory, work->count * sizeof *found);
    for (size_t i = 0; i < work->count; i++)
        REQUIRE(found[i] == work->expected[i] || (isnan(found[i]) && isnan(work->expected[i])), "wrong values");
    free(found);
}

static void expansion_release(const expansion *self) {
    tl_memory_free(self->memory);
    free(self->expected);
}

void dequantize(actor *self) {
    unsigned count = 0;
    while (quant_types()[count].run) count++;
    const quant_type *type = &quant_types()[below(self, count)];
    const expansion work = expansion_make(self, type, 1 + below(self, 600), 256 + (uint64_t)256 * below(self, 4));
    if (expand(self, &work, 1)) require_values(self, &work);
    expansion_release(&work);
}

/* The mock's device memory is RAM that is resident only once it is written, which would look like slow growth. */
static void fill_scratch_space(actor *self) {
    enum { FRAMES = GPU_CODEC_SCRATCH / LOSSLESS_FRAME_BYTES };
    tl_device *device = self->site->device;
    codec_job jobs[FRAMES];
    uint32_t sizes[FRAMES];
    tl_memory frame;
    gpu_work *work;
    MUST(tl_memory_allocate(device, LOSSLESS_FRAME_BYTES, &frame, &self->error));
    for (size_t i = 0; i < FRAMES; i++)
        jobs[i] = (codec_job){.decoded = frame.base, .frame_size = LOSSLESS_FRAME_BYTES};
    MUST(gpu_codec_wait(device, &lossless_codec, CODEC_ENCODE, INFINITY, &self->error));
    MUST(gpu_codec_start(device, &lossless_codec, CODEC_ENCODE, NULL, jobs, FRAMES, &work, &self->error));
    MUST(gpu_encode_finish(work, sizes, &self->error));
    tl_memory_free(frame);
}

void load_kernels(actor *self) {
    if (self->site->truth->on_mock) fill_scratch_space(self);
    for (const quant_type *type = quant_types(); type->run; type++)
        (void)gpu_kernel_wait(self->site->device, type->kernels[0], 0, NULL);
    for (const quant_type *type = quant_types(); type->run; type++)
        MUST(gpu_kernel_wait(self->site->device, type->kernels[0], INFINITY, &self->error));
}

/* Makes one, or destroys the one that it is given. */
static tl_status swap_stream(tl_device *device, void **stream, tl_error *error) {
    const gpu_device *gpu = (gpu_device *)device;
    context_guard guard;
    TRY(gpu_enter(device, &guard, error));
    const gpu_result result = *stream ? gpu->driver->call.stream_destroy(*stream)
                                      : gpu->driver->call.stream_create(stream, GPU_STREAM_NON_BLOCKING);
    gpu_leave(&guard);
    return gpu_status(gpu, result, "use a stream on", error);
}

/* On the default stream, as PyTorch does, or on another. Zero-copy waits for the pauses in between. */
void compute(actor *self) {
    const bool on_mock = self->site->truth->on_mock, has_stream = below(self, 2);
    const uint64_t side = on_mock ? 256 : 4096;
    expansion work = expansion_make(self, quant_types(), side, side);
    if (has_stream) MUST(swap_stream(self->site->device, &work.memory.stream, &self->error));
    bool expanded = false;
    for (const double end = os_now() + below(self, 600) * 1e-3; os_now() < end; os_sleep(on_mock ? 0.01 : 0))
        expanded |= expand(self, &work, on_mock ? 2 : 200);
    if (expanded) require_values(self, &work);
    if (has_stream) MUST(swap_stream(self->site->device, &work.memory.stream, &self->error));
    expansion_release(&work);
    os_sleep(below(self, 100) * 1e-3);
}

/* It also takes what the others free meanwhile. */
void crowd(actor *self) {
    tl_memory taken[256];
    size_t count = 0;
    os_sleep(below(self, 500) * 1e-3);
    for (unsigned rounds = 1 + below(self, 30); rounds--; os_sleep(0.01))
        for (uint64_t size = 8 * GIB; size >= MIB; size /= 2)
            while (count < COUNT_OF(taken) &&
                   tl_memory_allocate(self->site->device, size, &taken[count], NULL) == TL_OK)
                count++;
    while (count) tl_memory_free(taken[--count]);
}
