/* Reads a cached chunk a little at a time, and inspects or converts each step while the core's own cache has it. */
#include "base/arithmetic.h"
#include "engine/move.h"

static const uint64_t STEP = 256 * KIB;

static bool all_are_converted_ranges(const plan *contents) {
    for (size_t i = 0; i < contents->count; i++)
        if (contents->segments[i].whole->row || !extent_reshapes(contents->segments[i].whole)) return false;
    return true;
}

bool goes_in_steps(const move *self) {
    const batch *owner = self->batch;
    const tl_io mode = self->worker->request.io.mode;
    if (!self->cached || mode != TL_IO_BUFFERED || volume_is_remote(self->worker->request.file->kind)) return false;
    if (!move_has_large_segments(self)) return false;
    if (!owner->reshapes) return owner->inspects;
    return self->device && !self->device->ops->host_memory && all_are_converted_ranges(&self->chunk.contents);
}

static tl_status read_step(const move *self, const segment *step, uint8_t *out, tl_error *error) {
    request *job = &self->worker->request;
    job->io.offset = step->whole->offset + step->from;
    job->io.size = step->to - step->from;
    job->io.buffer = out;
    return storage_read(job->file, &job->io, error);
}

/* What is converted is read into the same place each time, so only the results ever leave that cache. */
tl_status read_in_steps(move *self, tl_error *error) {
    uint8_t *bytes = self->worker->request.staging_buffer->buffer->bytes;
    uint8_t *result = bytes + move_results(self);
    for (size_t i = 0; i < self->chunk.contents.count; i++) {
        const segment *next = &self->chunk.contents.segments[i];
        const uint64_t size = next->whole->inspect ? round_up(STEP, larger(next->whole->unit, 1)) : STEP;
        for (segment step = *next; step.from < next->to; step.from = step.to) {
            step.to = smaller(step.from + size, next->to);
            if (self->batch->reshapes) {
                TRY(read_step(self, &step, bytes, error));
                segment_reshape(&step, bytes, result);
                result += extent_result_offset(step.whole, step.to - step.from);
            } else {
                TRY(read_step(self, &step, bytes + offset_in_buffer(self, &step), error));
                TRY(inspect_segment(self, &step, error));
            }
        }
    }
    return TL_OK;
}
