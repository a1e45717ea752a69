#include "stream/packed.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "device/gpu_codec.h"
#include "engine/engine.h"
#include "storage/framed.h"
#include "stream/residency.h"

static uint64_t seed_of(const stream_block *block) {
    return (uint64_t)block->number << 32;
}

static size_t count_frames(const stream_block *block) {
    size_t count = 0;
    for (size_t i = 0; i < block->target_count; i++)
        count += round_up(block->targets[i].bytes, LOSSLESS_FRAME_BYTES) / LOSSLESS_FRAME_BYTES;
    return count;
}

static void list_jobs(const stream_block *block, uint8_t *stored, codec_job *jobs) {
    const tl_memory *slot = &block->slot->memory;
    const tl_checkpoint_info *info = tl_checkpoint_describe(block->model->checkpoint);
    size_t frame = 0;
    for (const tl_target *next = block->targets; next < block->targets + block->target_count; next++) {
        const tl_dtype dtype = next->dtype == TL_DTYPE_STORED ? info->tensors[next->tensor]->dtype : next->dtype;
        for (uint64_t at = 0; at < next->bytes; at += LOSSLESS_FRAME_BYTES, frame++) {
            const uint32_t size = (uint32_t)smaller(next->bytes - at, LOSSLESS_FRAME_BYTES);
            jobs[frame] = (codec_job){.stored = stored,
                                      .decoded = (uint8_t *)slot->base + slot->offset + next->memory.offset + at,
                                      .seed = seed_of(block) + frame,
                                      .stored_size = stored ? block->copy.frames.sizes[frame] : 0,
                                      .frame_size = size,
                                      .size = size,
                                      .dtype = dtype};
            if (stored) stored += jobs[frame].stored_size;
        }
    }
}

void packed_start(stream_block *block, const device_buffer *into) {
    block_frames *self = &block->copy.frames;
    if (!self->sizes) {
        self->count = count_frames(block);
        self->sizes = arena_allocate(&block->model->memory, 2 * self->count + 1, sizeof *self->sizes);
    }
    codec_job *jobs = self->sizes && self->count ? malloc(self->count * sizeof *jobs) : NULL;
    if (!jobs) return;
    list_jobs(block, into ? into->bytes : NULL, jobs);
    (void)gpu_codec_start(block->slot->memory.device, &lossless_codec, CODEC_ENCODE, into, jobs, self->count,
                          &self->work, NULL);
    free(jobs);
}

bool packed_finish(stream_block *block) {
    block_frames *self = &block->copy.frames;
    uint32_t *latest = self->bytes ? self->sizes + self->count : self->sizes;
    const tl_status status = gpu_encode_finish(self->work, latest, NULL);
    self->work = NULL;
    if (status != TL_OK) return false;
    if (self->bytes) return memcmp(latest, self->sizes, self->count * sizeof *latest) == 0;
    for (size_t i = 0; i < self->count; i++) self->bytes += self->sizes[i];
    return true;
}

device_buffer packed_device_buffer(tl_memory memory) {
    uint8_t *bytes = (uint8_t *)memory.base + memory.offset;
    return (device_buffer){
        .device = memory.device, .bytes = bytes + -(uintptr_t)bytes % CODEC_ALIGNMENT, .on_device = true};
}

/* The engine would make an extent of each frame, which on the caller's thread takes a fifth of a small step. */
tl_status packed_decode(stream_block *block, tl_error *error) {
    const size_t count = block->copy.frames.count;
    const tl_memory *slot = &block->slot->memory;
    codec_job *jobs = malloc(count * sizeof *jobs);
    if (!jobs) return OUT_OF_MEMORY(error);
    list_jobs(block, packed_device_buffer(block->copy.on_device.memory).bytes, jobs);
    const tl_status status =
        gpu_decode_on_stream(slot->device, &lossless_codec, jobs, count, slot->stream, &block->decoding, error);
    free(jobs);
    return status;
}

tl_status packed_finish_decoding(stream_block *block, tl_error *error) {
    uint64_t seed;
    const tl_status status = block->decoding ? gpu_decode_finish(block->decoding, &seed, error) : TL_OK;
    block->decoding = NULL;
    if (status != TL_ERROR_FORMAT) return status;
    return FAIL(error, TL_ERROR_DEVICE, "something has overwritten the compressed weights of \"%s\" on %s", block->name,
                block->slot->memory.device->label);
}

tl_status packed_open(const stream_block *block, storage_file *stored, storage_file **decoded, tl_error *error) {
    const block_frames *self = &block->copy.frames;
    uint64_t *decoded_at = calloc(2 * (self->count + 1), sizeof *decoded_at);
    if (!decoded_at) return OUT_OF_MEMORY(error);
    uint64_t *stored_at = decoded_at + self->count + 1;
    size_t frame = 0;
    for (const tl_target *next = block->targets; next < block->targets + block->target_count; next++)
        for (uint64_t at = 0; at < next->bytes; at += LOSSLESS_FRAME_BYTES, frame++) {
            decoded_at[frame + 1] = decoded_at[frame] + smaller(next->bytes - at, LOSSLESS_FRAME_BYTES);
            stored_at[frame + 1] = stored_at[frame] + self->sizes[frame];
        }
    const frame_table table = {stored, &lossless_codec, seed_of(block), self->count, decoded_at, stored_at, NULL};
    const tl_status status = framed_open(&table, decoded, error);
    free(decoded_at);
    return status;
}

tl_status packed_load(tl_transfer *transfer, const stream_block *block, storage_file *decoded, tl_error *error) {
    extent *extents = malloc(block->target_count * sizeof *extents);
    if (!extents) return OUT_OF_MEMORY(error);
    uint64_t offset = 0;
    for (size_t i = 0; i < block->target_count; offset += block->targets[i++].bytes) {
        extents[i] =
            (extent){.file = decoded, .offset = offset, .size = block->targets[i].bytes, .memory = block->slot->memory};
        extents[i].memory.offset += block->targets[i].memory.offset;
    }
    return transfer_add(transfer, IO_READ, extents, block->target_count, error);
}
