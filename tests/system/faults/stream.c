/* Streaming: a block that is acquired has the right bytes, and a streamer that has failed can go on. */
#include <string.h>

#include "device/fence_set.h"
#include "device/gpu_codec.h"
#include "os/thread.h"
#include "stream/pace.h"
#include "support/support.h"
#include "system/faults/inject.h"
#include "system/faults/model.h"

/* Each block is the long tensor from another row on, and the device has room for two of the three. */
enum { BLOCKS = 3, TENSOR = 1, ROWS = 32, STEPS = 2, LARGE_BLOCKS = 4 };
enum { WITH_RAM = 1, ROUTED, COMPRESSED };

static uint64_t block_size(void) {
    return ROWS * model_tensors[TENSOR].shape[1] * sizeof(float);
}

static tl_target block_target(size_t block, tl_range slice[2]) {
    slice[0] = (tl_range){block * ROWS, (block + 1) * ROWS, 1};
    slice[1] = (tl_range){0, model_tensors[TENSOR].shape[1], 1};
    return (tl_target){.tensor = TENSOR, .slice = slice, .bytes = block_size()};
}

/* Only large models are compressed, so there each block's rows follow a gap, which nothing reads. */
static const uint64_t GAP = 128 * MIB;
static uint64_t gap;

static tl_status use(tl_streamer *streamer, size_t first, size_t block, tl_error *error) {
    tl_memory memory;
    TRY(tl_streamer_acquire(streamer, first + block, TL_FOREVER, &memory, error));
    memory.offset += gap;
    const uint8_t *stored = model_bytes(OLD) + model_offset(TENSOR) + block * block_size();
    require(memcmp(view_of(memory, block_size()), stored, block_size()) == 0, "wrong bytes");
    return tl_streamer_release(streamer, first + block, NULL, false, error);
}

/* Goes on after a failure, as a caller may, and returns the first. */
static tl_status step_through(tl_streamer *streamer, size_t first, tl_error *error) {
    tl_status status = TL_OK;
    for (size_t i = 0; i < STEPS * BLOCKS; i++) {
        const tl_status used = use(streamer, first, i % BLOCKS, status == TL_OK ? error : &(tl_error){0});
        if (status == TL_OK) status = used;
    }
    return status;
}

static tl_status add_model(tl_streamer *streamer, tl_checkpoint *checkpoint, size_t count, size_t *first,
                           tl_error *error) {
    tl_range slices[LARGE_BLOCKS][2];
    tl_target targets[LARGE_BLOCKS];
    tl_block blocks[LARGE_BLOCKS];
    for (size_t i = 0; i < count; i++) {
        targets[i] = block_target(i, slices[i]);
        targets[i].memory.offset = gap;
        blocks[i] = (tl_block){.name = "block", .targets = &targets[i], .target_count = 1};
    }
    return tl_streamer_add(streamer, "model", checkpoint, blocks, count, first, error);
}

/* The GPU always waits, however long the checks take. Otherwise nothing need be worth compressing. */
WRAP(void, pace_add, pace *self, uint64_t bytes, double seconds, double idle_seconds) {
    (void)seconds, (void)idle_seconds;
    __real_pace_add(self, bytes, 1, 1);
}

/* Until blocks are compressed in that tier, which after a fault they need never be; and then once more. */
static tl_status step_until(tl_streamer *streamer, size_t first, tl_tier tier, tl_error *error) {
    const double deadline = os_now() + 60;
    for (unsigned more = 2; more;) {
        for (size_t i = 0; i < LARGE_BLOCKS; i++) TRY(use(streamer, first, i, error));
        tl_streamer_report *report;
        TRY(tl_streamer_stats(streamer, &report, error));
        bool there = false;
        for (size_t i = 0; i < LARGE_BLOCKS; i++) there |= report->blocks[i]->current == tier;
        tl_free(report);
        if (there || inject_struck(NULL))
            more--;
        else
            require(os_now() < deadline, "nothing was compressed");
    }
    return TL_OK;
}

/* RAM has no room for a plain block. Two slots and the scratch space leave the device none for a compressed one. */
static tl_status run_compressed(tl_streamer *streamer, tl_checkpoint *checkpoint, tl_error *error) {
    size_t first;
    gap = GAP;
    TRY(tl_streamer_resize(streamer, (tl_budget){3 * GAP + 8 * MIB, TL_NO_BYTES}, error));
    TRY(add_model(streamer, checkpoint, LARGE_BLOCKS, &first, error));
    TRY(step_until(streamer, first, TL_TIER_COMPRESSED, error));
    TRY(tl_streamer_resize(streamer, (tl_budget){2 * (GAP + block_size()) + GPU_CODEC_SCRATCH, 8 * MIB}, error));
    return step_until(streamer, first, TL_TIER_RAM, error);
}

static tl_status run_model(tl_streamer *streamer, tl_checkpoint *checkpoint, tl_error *error) {
    size_t first;
    tl_streamer_report *report;
    TRY(add_model(streamer, checkpoint, BLOCKS, &first, error));
    TRY(step_through(streamer, first, error));
    TRY(tl_streamer_stats(streamer, &report, error));
    const bool streamed = report->bytes_from_storage + report->bytes_from_ram > BLOCKS * block_size();
    tl_free(report);
    require(streamed, "the model fits, and nothing was streamed");
    TRY(tl_streamer_trim(streamer, (tl_budget){0}, error));
    TRY(use(streamer, first, 1, error));
    return tl_streamer_remove(streamer, first, error);
}

static tl_status use_part(tl_streamer *streamer, size_t table, size_t part, tl_error *error) {
    tl_memory memory;
    TRY(tl_streamer_acquire_parts(streamer, table, &part, 1, NULL, NULL, &memory, error));
    const tl_status status = device_wait_for_stream(memory.device, NULL, error);
    const size_t at = part * block_size();
    const uint8_t *stored = model_bytes(OLD) + model_offset(TENSOR) + at;
    require(status || memcmp((const uint8_t *)view_of(memory, at + block_size()) + at, stored, block_size()) == 0,
            "wrong bytes");
    const tl_status released = tl_streamer_release(streamer, table, NULL, false, status ? &(tl_error){0} : error);
    return status ? status : released;
}

/* Two tables whose parts are those blocks. The device has room for one table, and one cached part. */
static tl_status run_tables(tl_streamer *streamer, tl_checkpoint *checkpoint, tl_error *error) {
    tl_range slices[BLOCKS][2];
    tl_target targets[BLOCKS];
    size_t owners[BLOCKS], first;
    for (size_t i = 0; i < BLOCKS; i++) {
        targets[i] = block_target(i, slices[i]);
        targets[i].memory.offset = i * block_size();
        owners[i] = i;
    }
    const tl_block table = {.targets = targets, .target_count = BLOCKS, .parts = BLOCKS, .target_parts = owners};
    TRY(tl_streamer_add(streamer, "model", checkpoint, (tl_block[]){table, table}, 2, &first, error));
    tl_status status = TL_OK;
    for (size_t i = 0; i < 4; i++) {
        const tl_status used = use_part(streamer, first, i % 3 ? 2 : 1, status == TL_OK ? error : &(tl_error){0});
        if (status == TL_OK) status = used;
    }
    return status ? status : use(streamer, first, 0, error);
}

static tl_status stream(const run *self, tl_error *error) {
    const bool routed = self->scenario->variant == ROUTED;
    const tl_streamer_options options = {.size = sizeof options,
                                         .budget = {.vram = (routed ? BLOCKS + 1 : BLOCKS - 1) * block_size(),
                                                    .ram = self->scenario->variant ? 8 * MIB : TL_NO_BYTES}};
    tl_checkpoint *checkpoint;
    tl_streamer *streamer = NULL;
    TRY(tl_checkpoint_open(self->engine, model_source(self).text, NULL, &checkpoint, error));
    tl_status status = tl_streamer_create(self->device, &options, &streamer, error);
    const bool compressed = self->scenario->variant == COMPRESSED;
    if (status == TL_OK)
        status = (routed ? run_tables : compressed ? run_compressed : run_model)(streamer, checkpoint, error);
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
    return status;
}

const scenario stream_scenarios[] = {
    {"stream/storage", "cpu", "model.gguf", .reaches = "pread", .attempt = stream},
    {"stream/ram", "cuda:0", "model.gguf", WITH_RAM, .reaches = "cuMemcpyDtoHAsync_v2", .attempt = stream},
    {"stream/routed", "cuda:0", "model.gguf", ROUTED, .reaches = "cuMemcpyDtoDAsync_v2", .attempt = stream},
    {"stream/compressed", "cuda:0", "model.gguf", COMPRESSED, .reaches = "cuLaunchKernel", .attempt = stream},
    {"stream/vulkan", LAVAPIPE, "model.gguf", WITH_RAM, .reaches = "vkQueueSubmit", .attempt = stream},
    {0},
};
