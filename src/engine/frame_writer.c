#include "engine/frame_writer.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "device/gpu_codec.h"
#include "engine/move.h"
#include "os/system.h"

/* Until it is encoded, a frame stands where it would if none could be compressed. */
tl_status frame_writer_expand(extent **extents, size_t *count, tl_error *error) {
    const extent *first = *extents, *end = first + *count;
    if (!*count || !first->writer) return TL_OK;
    const codec_ops *codec = first->writer->codec;
    size_t frames = 0;
    for (const extent *next = first; next < end; next++)
        frames += round_up(next->size, codec->max_frame_size) / codec->max_frame_size;
    extent *all = malloc(larger(frames, 1) * sizeof *all), *out = all;
    if (!all) return OUT_OF_MEMORY(error);

    uint64_t offset = first->writer->stored_at[0] = first->offset;
    for (const extent *next = first; next < end; next++) {
        for (uint64_t at = 0; at < next->size; at += codec->max_frame_size, offset += out++->size) {
            *out = *next;
            out->frame.number = (size_t)(out - all);
            out->frame.size = (uint32_t)smaller(next->size - at, codec->max_frame_size);
            out->frame.position = at;
            out->frame.total = next->size;
            out->offset = offset;
            out->size = codec->bound(out->frame.size);
        }
    }
    free(*extents);
    *extents = all;
    *count = frames;
    return TL_OK;
}

static codec_job job_for(const extent *frame, uint8_t *stored) {
    return (codec_job){.stored = stored,
                       .seed = frame->writer->seed + frame->frame.number,
                       .stored_size = (uint32_t)frame->size,
                       .frame_size = frame->frame.size,
                       .dtype = frame->from};
}

static tl_status encode_on_gpu(move *self, const codec_ops *codec, uint32_t *sizes, tl_error *error) {
    const plan *contents = &self->chunk.contents;
    for (size_t i = 0; i < contents->count; i++)
        self->worker->jobs[i] =
            job_for(contents->segments[i].whole, self->bytes->bytes + offset_in_buffer(self, &contents->segments[i]));
    gpu_work *work;
    TRY(frames_launch(self, codec, CODEC_ENCODE, &work, error));
    return gpu_encode_finish(work, sizes, error);
}

/* Each frame's bytes are gathered where its bound would lie, so packing never reaches those of the next. */
static tl_status encode_on_cpu(move *self, const codec_ops *codec, uint32_t *sizes, tl_error *error) {
    if (self->bytes->on_device) return FAIL(error, TL_ERROR_UNSUPPORTED, "the GPU has no kernel to compress it");
    TRY(copy_and_wait(self, error));
    uint8_t *encoded = malloc(codec->bound(codec->max_frame_size)), *out = self->bytes->bytes;
    if (!encoded) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < self->chunk.contents.count; out += sizes[i++]) {
        const segment *next = &self->chunk.contents.segments[i];
        codec_job job = job_for(next->whole, encoded);
        job.decoded = self->bytes->bytes + offset_in_buffer(self, next);
        sizes[i] = codec->encode(&job);
        memcpy(out, encoded, sizes[i]);
    }
    free(encoded);
    return TL_OK;
}

/* The chunk before is with a worker that has not begun its write, so the wait is short. A chunk that is tried again by
 * another I/O path keeps its place. */
static tl_status take_place(const move *self, frame_writer *writer, const uint32_t *sizes, tl_error *error) {
    const size_t first = self->chunk.contents.segments[0].whole->frame.number, count = self->chunk.contents.count;
    const storage_file *file = self->worker->request.file;
    for (; writer->placed < first; os_sleep(50e-6)) TRY(cancel_token_check(&self->worker->cancel, error));
    if (writer->placed > first) {
        if (!memcmp(writer->sizes + first, sizes, count * sizeof *sizes)) return TL_OK;
        return FAIL(error, TL_ERROR_ARGUMENT, "memory changed while it was written to %s", file->name);
    }
    writer->stored_at[first] = round_up(writer->stored_at[first], file->alignment);
    for (size_t i = 0; i < count; i++) {
        writer->sizes[first + i] = sizes[i];
        writer->stored_at[first + i + 1] = writer->stored_at[first + i] + sizes[i];
    }
    writer->placed = first + count;
    return TL_OK;
}

static tl_status keep_copy(const move *self, const frame_writer *writer, tl_error *error) {
    const uint64_t at = self->chunk.start - writer->stored_at[0], size = self->chunk.bytes;
    if (!writer->copy || at + size > writer->copy_size) return TL_OK;
    if (self->bytes->on_device) return self->device->ops->buffer_read(self->signal, 0, size, writer->copy + at, error);
    memcpy(writer->copy + at, self->bytes->bytes, size);
    return TL_OK;
}

tl_status frame_writer_encode(move *self, tl_error *error) {
    frame_writer *writer = self->worker->request.part->writer;
    const plan contents = self->chunk.contents;
    const extent *first = contents.segments[0].whole;
    const double began = os_now();
    uint32_t sizes[GPU_CODEC_LAUNCH_JOBS] = {0};
    self->lead = 0;
    self->chunk.start = first->offset; /* an earlier attempt may have changed it */
    const bool on_gpu = gpu_codec_wait_rows(self->device, writer->codec, CODEC_ENCODE, 0, NULL) == TL_OK;
    TRY((on_gpu ? encode_on_gpu : encode_on_cpu)(self, writer->codec, sizes, error));
    trace_add(self->worker->engine->trace, &(trace_event){"encode", NULL, TRACE_WORKERS, self->worker->number, began,
                                                          os_now(), self->chunk.delivered});

    uint64_t size = 0;
    for (size_t i = 0; i < contents.count; size += sizes[i++])
        if (sizes[i] - 1 >= contents.segments[i].whole->size)
            return FAIL(error, TL_ERROR_DEVICE, "%s failed to compress a frame", self->device->label);
    TRY(take_place(self, writer, sizes, error));

    /* Padding makes the write whole blocks. The device's memory is not cleared for that, so there it is left out. */
    const uint64_t padded = self->bytes->on_device ? size : round_up(size, first->file->alignment);
    if (padded > size) memset(self->bytes->bytes + size, 0, padded - size);
    self->chunk.start = writer->stored_at[first->frame.number];
    self->chunk.end = self->chunk.start + padded;
    self->chunk.bytes = size;
    return keep_copy(self, writer, error);
}
