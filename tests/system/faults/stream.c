/* Streaming: a block that is acquired has the right bytes, and a streamer that has failed can go on. */
#include <string.h>

#include "device/fence_set.h"
#include "system/faults/model.h"

/* Each block is the long tensor from another row on, and the device has room for two of the three. */
enum { BLOCKS = 3, TENSOR = 1, ROWS = 32, STEPS = 2, WITH_RAM = 1, ROUTED = 2 };

static uint64_t block_size(void) {
    return ROWS * model_tensors[TENSOR].shape[1] * sizeof(float);
}

static tl_target block_target(size_t block, tl_range slice[2]) {
    slice[0] = (tl_range){block * ROWS, (block + 1) * ROWS, 1};
    slice[1] = (tl_range){0, model_tensors[TENSOR].shape[1], 1};
    return (tl_target){.tensor = TENSOR, .slice = slice, .bytes = block_size()};
}

static tl_status use(tl_streamer *streamer, size_t first, size_t block, tl_error *error) {
    tl_memory memory;
    TRY(tl_streamer_acquire(streamer, first + block, TL_FOREVER, &memory, error));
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

static tl_status run_model(tl_streamer *streamer, tl_checkpoint *checkpoint, tl_error *error) {
    tl_range slices[BLOCKS][2];
    tl_target targets[BLOCKS];
    tl_block blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        targets[i] = block_target(i, slices[i]);
        blocks[i] = (tl_block){.name = "block", .targets = &targets[i], .target_count = 1};
    }
    size_t first;
    tl_streamer_report *report;
    TRY(tl_streamer_add(streamer, "model", checkpoint, blocks, BLOCKS, &first, error));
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
    if (status == TL_OK) status = (routed ? run_tables : run_model)(streamer, checkpoint, error);
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
    return status;
}

const scenario stream_scenarios[] = {
    {"stream/storage", "cpu", "model.gguf", .reaches = "pread", .attempt = stream},
    {"stream/ram", "cuda:0", "model.gguf", WITH_RAM, .reaches = "cuMemcpyDtoHAsync_v2", .attempt = stream},
    {"stream/routed", "cuda:0", "model.gguf", ROUTED, .reaches = "cuMemcpyDtoDAsync_v2", .attempt = stream},
    {"stream/vulkan", LAVAPIPE, "model.gguf", WITH_RAM, .reaches = "vkQueueSubmit", .attempt = stream},
    {0},
};
