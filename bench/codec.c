/* The lossless codec. Every frame is decoded and compared with its input.
 *
 *     codec cpu            GB/s of tensor bytes on one core, by its CPU time, on Gaussian weights
 *     codec cuda:0         the same on a GPU, by the size of a launch, with the jobs in pinned memory
 *     codec CHECKPOINT...  how many times smaller its weights get: as stored, and cast to other dtypes */
#include <stdio.h>
#include <stdlib.h>

#include <tensorlift/tensorlift.h>

#include "../tests/support/weights.h"
#include "base/arithmetic.h"
#include "base/text.h"
#include "codec/lossless.h"
#include "device/gpu.h"
#include "device/gpu_kernel.h"

enum { FRAME = LOSSLESS_FRAME_BYTES, SLOT = FRAME + LOSSLESS_HEADER_BYTES, SAMPLE_FRAMES = 32, TRIALS = 7 };

static const struct form {
    const char *name;
    tl_dtype dtype, origin;
} forms[] = {
    {"BF16", TL_DTYPE_BF16, TL_DTYPE_F32}, {"scaled FP8", TL_DTYPE_F8_E4M3, TL_DTYPE_F32},
    {"FP16", TL_DTYPE_F16, TL_DTYPE_F32},  {"FP16 from BF16", TL_DTYPE_F16, TL_DTYPE_BF16},
    {"F32", TL_DTYPE_F32, TL_DTYPE_F32},   {"F32 from BF16", TL_DTYPE_F32, TL_DTYPE_BF16},
};

static tl_error error;

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "error: %s %s\n", what, error.message);
    exit(1);
}
#define MUST(call) require((call) == 0, #call)

static void *allocate(size_t size) {
    void *bytes = calloc(size + 1, 1);
    require(bytes, "out of memory");
    return bytes;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_rates(const char *what, double rates[TRIALS]) {
    qsort(rates, TRIALS, sizeof *rates, by_value);
    printf("  %s %7.2f (%.2f-%.2f)", what, rates[TRIALS / 2] / 1e9, rates[0] / 1e9, rates[TRIALS - 1] / 1e9);
}

static void describe(codec_job *jobs, size_t count, uint8_t *stored, uint8_t *decoded, tl_dtype dtype) {
    for (size_t i = 0; i < count; i++)
        jobs[i] = (codec_job){stored + i * SLOT, decoded + i * FRAME, i, SLOT, FRAME, 0, FRAME, dtype};
}

static void time_cpu(const lossless_loops *loops, const struct form *form, uint8_t *weights) {
    uint8_t *stored = allocate(SAMPLE_FRAMES * SLOT), *decoded = allocate(SAMPLE_FRAMES * FRAME);
    double encoding[TRIALS], decoding[TRIALS];
    codec_job jobs[SAMPLE_FRAMES];
    for (size_t trial = 0; trial < TRIALS; trial++) {
        describe(jobs, SAMPLE_FRAMES, stored, weights, form->dtype);
        const double start = os_thread_seconds();
        for (size_t i = 0; i < SAMPLE_FRAMES; i++) jobs[i].stored_size = lossless_encode_with(loops, &jobs[i]);
        const double middle = os_thread_seconds();
        for (size_t i = 0; i < SAMPLE_FRAMES; i++) {
            jobs[i].decoded = decoded + i * FRAME;
            require(lossless_decode_with(loops, &jobs[i]), "a frame is damaged");
        }
        decoding[trial] = SAMPLE_FRAMES * FRAME / (os_thread_seconds() - middle);
        encoding[trial] = SAMPLE_FRAMES * FRAME / (middle - start);
        MUST(memcmp(decoded, weights, SAMPLE_FRAMES * FRAME));
    }
    printf("%-15s %-8s", form->name, loops->name);
    print_rates("decode", decoding);
    print_rates("encode", encoding);
    printf("\n");
    free(stored);
    free(decoded);
}

enum { MAX_FRAMES = 1024, LAUNCHES = 8 };
typedef struct rig {
    gpu_device *gpu;
    gpu_stream stream;
    gpu_address weights, slots, packed, decoded;
    struct {
        codec_job jobs[MAX_FRAMES];
        uint32_t sizes[MAX_FRAMES], damaged;
        uint8_t check[SAMPLE_FRAMES * FRAME];
    } * pinned;
} rig;

static void time_launches(const rig *self, codec_direction direction, const codec_batch *batch) {
    double rates[TRIALS];
    for (size_t trial = 0; trial < TRIALS; trial++) {
        const double start = os_now();
        for (size_t i = 0; i < LAUNCHES; i++)
            MUST(gpu_kernels_launch(&self->gpu->base, self->stream, &lossless_codec, direction, batch, &error));
        MUST(self->gpu->driver->call.stream_wait(self->stream));
        rates[trial] = (double)LAUNCHES * batch->count * FRAME / (os_now() - start);
    }
    print_rates(direction == CODEC_DECODE ? "decode" : "encode and pack", rates);
}

static void time_gpu(const rig *self, const struct form *form, const uint8_t *weights) {
    const gpu_driver *driver = self->gpu->driver;
    const size_t sample = SAMPLE_FRAMES * FRAME;
    for (size_t at = 0; at < (size_t)MAX_FRAMES * FRAME; at += sample)
        MUST(driver->call.copy_to_device((uint8_t *)self->weights + at, weights, sample, self->stream));
    static const uint32_t counts[] = {16, 32, 64, 256, MAX_FRAMES};
    for (const uint32_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        codec_job *jobs = self->pinned->jobs;
        printf("%-15s %3u MiB", form->name, *count * FRAME >> 20);
        describe(jobs, *count, self->slots, self->weights, form->dtype);
        time_launches(self, CODEC_ENCODE, &(codec_batch){jobs, self->pinned->sizes, self->packed, *count});
        describe(jobs, *count, self->packed, self->decoded, form->dtype);
        for (size_t i = 0; i < *count; i++) {
            jobs[i].stored_size = self->pinned->sizes[i];
            if (i) jobs[i].stored = jobs[i - 1].stored + jobs[i - 1].stored_size;
        }
        self->pinned->damaged = CODEC_NO_DAMAGE;
        time_launches(self, CODEC_DECODE, &(codec_batch){jobs, &self->pinned->damaged, NULL, *count});
        printf("\n");
        require(self->pinned->damaged == CODEC_NO_DAMAGE, "a frame is damaged");
        for (size_t at = 0, size = smaller(sample, *count * FRAME); at < *count * FRAME; at += size) {
            MUST(driver->call.copy_to_host(self->pinned->check, (uint8_t *)self->decoded + at, size, self->stream));
            MUST(driver->call.stream_wait(self->stream));
            MUST(memcmp(self->pinned->check, weights, size));
        }
    }
}

/* What it allocates lasts until the process ends. */
static void open_gpu(rig *self, tl_device *device) {
    for (codec_direction direction = 0; direction < CODEC_DIRECTIONS; direction++) {
        const double start = os_now();
        MUST(gpu_kernels_wait(device, &lossless_codec, direction, INFINITY, &error));
        printf("%s loaded %s in %.0f ms\n", device->identity.name, lossless_codec.kernels[direction],
               1e3 * (os_now() - start));
    }
    context_guard guard;
    MUST(gpu_enter(device, &guard, &error));
    self->gpu = (gpu_device *)device;
    const gpu_driver *driver = self->gpu->driver;
    MUST(driver->call.stream_create(&self->stream, GPU_STREAM_NON_BLOCKING));
    MUST(driver->call.host_allocate((void **)&self->pinned, sizeof *self->pinned, 0));
    gpu_address *buffers[] = {&self->weights, &self->slots, &self->packed, &self->decoded};
    for (size_t i = 0; i < COUNT_OF(buffers); i++) MUST(driver->call.allocate(buffers[i], (size_t)MAX_FRAMES * SLOT));
}

static void measure_rates(tl_device *device) {
    rig on_gpu = {0};
    if (device->ops != &cpu_ops) open_gpu(&on_gpu, device);
    uint8_t *weights = allocate(SAMPLE_FRAMES * FRAME);
    for (const struct form *form = forms; form < forms + COUNT_OF(forms); form++) {
        fill_weights(weights, SAMPLE_FRAMES * FRAME, form->dtype, form->origin, 1);
        if (on_gpu.gpu) time_gpu(&on_gpu, form, weights);
        for (const lossless_loops *const *loops = lossless_instruction_sets; *loops && !on_gpu.gpu; loops++)
            if (!(*loops)->usable || (*loops)->usable()) time_cpu(*loops, form, weights);
    }
    free(weights);
}

static uint64_t stored_size(uint8_t *bytes, uint64_t size, tl_dtype dtype) {
    static uint8_t stored[SLOT], decoded[FRAME];
    uint64_t total = 0;
    for (uint64_t at = 0; at < size; at += FRAME) {
        const uint32_t part = (uint32_t)smaller(size - at, FRAME);
        codec_job job = {stored, bytes + at, at, SLOT, part, 0, part, dtype};
        total += job.stored_size = lossless_codec.encode(&job);
        job.decoded = decoded;
        require(lossless_codec.decode(&job) && !memcmp(decoded, bytes + at, part), "a frame does not decode");
    }
    return total;
}

static void *load(tl_device *cpu, tl_checkpoint *checkpoint, size_t tensor, tl_dtype dtype, uint64_t size) {
    const tl_target target = {
        .tensor = tensor, .dtype = dtype, .bytes = size, .memory = {.device = cpu, .base = allocate(size)}};
    tl_transfer *transfer;
    MUST(tl_transfer_create(cpu->engine, NULL, &transfer, &error));
    MUST(tl_load(transfer, checkpoint, &target, 1, &error));
    MUST(tl_transfer_wait(transfer, TL_FOREVER, &error));
    tl_transfer_destroy(transfer);
    return target.memory.base;
}

/* With one scale for the tensor, in place. */
static void scale_to_fp8(void *bytes, uint64_t count) {
    const float *values = bytes;
    float largest = 1e-30F;
    for (uint64_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(values[i]));
    for (uint64_t i = 0; i < count; i++) ((uint8_t *)bytes)[i] = to_e4m3(values[i] * (448 / largest));
}

static void measure_ratios(tl_device *cpu, const char *source) {
    static const tl_dtype casts[] = {TL_DTYPE_STORED, TL_DTYPE_BF16, TL_DTYPE_F16, TL_DTYPE_F8_E4M3};
    tl_checkpoint *checkpoint;
    MUST(tl_checkpoint_open(cpu->engine, source, NULL, &checkpoint, &error));
    const tl_checkpoint_info *info = tl_checkpoint_describe(checkpoint);
    printf("%s\n", source);
    for (const tl_dtype *cast = casts; cast < casts + COUNT_OF(casts); cast++) {
        uint64_t before = 0, after = 0;
        for (size_t i = 0; i < info->tensor_count; i++) {
            const tl_tensor *tensor = info->tensors[i];
            const bool fp8 = *cast == TL_DTYPE_F8_E4M3;
            if (*cast && (!tensor->convertible || (fp8 && tensor->rank != 2))) continue;
            const uint64_t count = tensor->bytes / tl_dtype_describe(tensor->dtype)->block_bytes;
            const uint64_t size = fp8 ? count : *cast ? 2 * count : tensor->bytes;
            uint8_t *bytes = load(cpu, checkpoint, i, fp8 ? TL_DTYPE_F32 : *cast, fp8 ? 4 * count : size);
            if (fp8) scale_to_fp8(bytes, count);
            before += size;
            after += stored_size(bytes, size, *cast ? *cast : tensor->dtype);
            free(bytes);
        }
        if (after)
            printf("  %-8s %.3f\n", *cast ? tl_dtype_describe(*cast)->name : "stored", (double)before / (double)after);
    }
    tl_checkpoint_close(checkpoint);
}

int main(int count, char **arguments) {
    require(count > 1, "usage: codec cpu | cuda:N | CHECKPOINT...");
    tl_engine *engine;
    MUST(tl_engine_create(NULL, &engine, &error));
    for (char **word = arguments + 1; *word; word++) {
        const bool is_device = !strcmp(*word, "cpu") || text_starts_with(*word, "cuda:");
        tl_device *device;
        MUST(tl_device_open(engine, is_device ? *word : "cpu", &device, &error));
        is_device ? measure_rates(device) : measure_ratios(device, *word);
    }
    tl_engine_destroy(engine);
}
