#include "engine/frames.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "device/gpu_codec.h"
#include "engine/move.h"
#include "engine/region.h"
#include "os/system.h"
#include "storage/framed.h"

/* Smaller parts of a frame are left to the file's `read`, which decodes it once for all of them. */
static const uint64_t MIN_PARTIAL_BYTES = 32 * KIB;

static bool covers_whole_frames(const extent *self) {
    const frame_table *table = self->file->frames;
    const uint64_t end = self->offset + self->size;
    return table->decoded_at[frame_holding(table, self->offset)] == self->offset &&
           table->decoded_at[frame_holding(table, end - 1) + 1] == end;
}

/* The last GPU that was asked, and its answer. */
typedef struct last_gpu {
    const tl_device *device;
    bool scatters, decodes;
} last_gpu;

/* The kernel cannot load while the program's own run, which may be for minutes. Scattered extents come from an event
 * loop, which must not wait at all. */
static bool gpu_decodes(tl_device *device, const codec_ops *codec, bool scatters) {
    static const double PATIENCE_SECONDS = 0.25;
    if (scatters) return gpu_codec_wait_rows(device, codec, CODEC_DECODE, 0, NULL) == TL_OK;
    tl_status status;
    do status = gpu_codec_wait(device, codec, CODEC_DECODE, PATIENCE_SECONDS, NULL);
    while (status == TL_PENDING && device->ops->is_idle(device));
    return status == TL_OK;
}

static bool can_expand(const tl_engine *engine, const extent *self, last_gpu *last) {
    const frame_table *table = self->file->frames;
    tl_device *device = self->memory.device;
    if (!table || !self->size || !device || extent_reshapes(self) || self->inspect) return false;
    if (self->offset > self->file->size || self->size > self->file->size - self->offset) return false;
    if (self->size < MIN_PARTIAL_BYTES && !covers_whole_frames(self)) return false;

    const storage_file *stored = table->stored;
    const uint64_t largest = table->codec->bound(table->codec->max_frame_size) + stored->alignment;
    if (stored->kind == VOLUME_SEQUENTIAL || (!stored->pinned && largest > engine->settings.chunk_size)) return false;
    if (device->ops->host_memory) return true;
    const bool scatters = self->regions != NULL;
    if (device != last->device || scatters != last->scatters)
        *last = (last_gpu){device, scatters, gpu_decodes(device, table->codec, scatters)};
    return last->decodes;
}

static size_t frames_in(const extent *self) {
    const frame_table *table = self->file->frames;
    return frame_holding(table, self->offset + self->size - 1) - frame_holding(table, self->offset) + 1;
}

static extent *expand(const extent *whole, extent *out) {
    if (whole->memory.device->ops->host_memory && whole->memory.base)
        os_pages_prefer_huge((char *)whole->memory.base + whole->memory.offset, whole->size);
    const frame_table *table = whole->file->frames;
    const uint64_t end = whole->offset + whole->size;
    size_t frame = frame_holding(table, whole->offset);
    for (uint64_t at = whole->offset; at < end; at = table->decoded_at[++frame], out++) {
        *out = (extent){.file = table->stored,
                        .offset = table->stored_at[frame],
                        .size = frame_stored_size(table, frame),
                        .memory = whole->memory,
                        .unfenced = whole->unfenced,
                        .regions = whole->regions,
                        .region_count = whole->region_count,
                        .frame = {.of = whole->file,
                                  .number = frame,
                                  .skip = (uint32_t)(at - table->decoded_at[frame]),
                                  .size = (uint32_t)(smaller(end, table->decoded_at[frame + 1]) - at),
                                  .position = at - whole->offset,
                                  .total = whole->size}};
        out->memory.offset += at - whole->offset;
    }
    return out;
}

tl_status frames_expand(const tl_engine *engine, extent **extents, size_t *count, tl_error *error) {
    last_gpu last = {0};
    size_t added = 0, expanded = 0;
    for (extent *next = *extents; next < *extents + *count; next++) {
        if (!can_expand(engine, next, &last)) continue;
        next->frame.of = next->file;
        added += frames_in(next);
        expanded++;
    }
    if (!expanded) return TL_OK;
    extent *all = calloc(*count - expanded + added, sizeof *all), *out = all;
    if (!all) return OUT_OF_MEMORY(error);
    for (const extent *next = *extents; next < *extents + *count; next++) {
        if (next->frame.of)
            out = expand(next, out);
        else
            *out++ = *next;
    }
    free(*extents);
    *extents = all;
    *count = (size_t)(out - all);
    return TL_OK;
}

static codec_job job_for(const move *self, const segment *next) {
    const extent *whole = next->whole;
    const frame_table *table = whole->frame.of->frames;
    const size_t frame = whole->frame.number;
    return (codec_job){.stored = self->bytes->bytes + offset_in_buffer(self, next),
                       .seed = table->seed + frame,
                       .stored_size = (uint32_t)whole->size,
                       .frame_size = (uint32_t)(table->decoded_at[frame + 1] - table->decoded_at[frame]),
                       .skip = whole->frame.skip,
                       .size = whole->frame.size};
}

/* Where a frame's bytes are, or NULL if they are not in one piece. */
static uint8_t *address_of(const extent *frame) {
    if (!frame->regions) return (uint8_t *)frame->memory.base + frame->memory.offset;
    region_cursor cursor = region_seek(frame->regions, frame->frame.position);
    const region_run run = region_next(&cursor, frame->frame.size);
    return run.size == frame->frame.size ? (uint8_t *)run.base + run.offset : NULL;
}

static void scatter_frame(const extent *frame, const uint8_t *bytes) {
    region_cursor cursor = region_seek(frame->regions, frame->frame.position);
    for (uint64_t at = 0; at < frame->frame.size;) {
        const region_run run = region_next(&cursor, frame->frame.size - at);
        memcpy((uint8_t *)run.base + run.offset, bytes + at, run.size);
        at += run.size;
    }
}

static tl_status decode_one(const move *self, const segment *next, tl_error *error) {
    const frame_table *table = next->whole->frame.of->frames;
    codec_job job = job_for(self, next);
    job.decoded = address_of(next->whole);
    uint8_t *packed = job.decoded ? NULL : (job.decoded = malloc(job.size));
    if (!job.decoded) return OUT_OF_MEMORY(error);
    if (!next->whole->regions) segment_prepare_memory(next);
    const bool sound = table->codec->decode(&job);
    if (sound && packed) scatter_frame(next->whole, packed);
    free(packed);
    return sound ? TL_OK : frame_damaged(table, next->whole->frame.number, error);
}

typedef struct row_list {
    codec_rows *items;
    size_t count, capacity;
} row_list;

static bool list_rows(const extent *frame, row_list *rows) {
    region_cursor cursor = region_seek(frame->regions, frame->frame.position);
    for (uint64_t left = frame->frame.size, count, stride; left;) {
        if (!ARRAY_RESERVE(rows->items, rows->capacity, rows->count + 1)) return false;
        const region_run run = region_next_rows(&cursor, left, &count, &stride);
        rows->items[rows->count++] =
            (codec_rows){(uint8_t *)run.base + run.offset, NULL, stride, (uint32_t)run.size, (uint32_t)count};
        left -= count * run.size;
    }
    return true;
}

tl_status frames_launch(const move *self, const codec_ops *codec, codec_direction way, gpu_work **work,
                        tl_error *error) {
    const plan *contents = &self->chunk.contents;
    codec_job *jobs = self->worker->jobs;
    row_list rows = {0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < contents->count && status == TL_OK; i++) {
        jobs[i].decoded = address_of(contents->segments[i].whole);
        if (!jobs[i].decoded && !list_rows(contents->segments[i].whole, &rows)) status = OUT_OF_MEMORY(error);
    }
    if (status == TL_OK)
        status =
            gpu_codec_start_rows(self->device, codec, way, self->bytes, jobs, contents->count, rows.items, work, error);
    free(rows.items);
    return status;
}

static tl_status decode_on_cpu(const move *self, tl_error *error) {
    const plan *contents = &self->chunk.contents;
    const double began = os_now();
    for (size_t i = 0; i < contents->count; i++) TRY(decode_one(self, &contents->segments[i], error));
    trace_add(self->worker->engine->trace,
              &(trace_event){"decode", NULL, TRACE_WORKERS, self->worker->number, began, os_now(), self->chunk.bytes});
    return TL_OK;
}

tl_status frames_decode(move *self, decoding *started, tl_error *error) {
    if (self->device->ops->host_memory) return decode_on_cpu(self, error);
    const plan *contents = &self->chunk.contents;
    codec_job *jobs = self->worker->jobs;
    for (size_t i = 0; i < contents->count; i++) jobs[i] = job_for(self, &contents->segments[i]);
    started->table = contents->segments[0].whole->frame.of->frames;
    const double began = os_now();
    TRY(frames_launch(self, started->table->codec, CODEC_DECODE, &started->work, error));
    trace_add(self->worker->engine->trace,
              &(trace_event){"submit", NULL, TRACE_WORKERS, self->worker->number, began, os_now(), self->chunk.bytes});
    return TL_OK;
}

tl_status frames_finish(decoding *started, tl_error *error) {
    uint64_t seed;
    const tl_status status = gpu_decode_finish(started->work, &seed, error);
    started->work = NULL;
    return status == TL_ERROR_FORMAT ? frame_damaged(started->table, seed - started->table->seed, error) : status;
}
