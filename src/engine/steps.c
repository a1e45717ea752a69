/* Reads a cached window a little at a time, and inspects or converts each step while the core's own cache has it. */
#include "base/arithmetic.h"
#include "engine/move.h"

static const uint64_t STEP = 256 * KIB;

static bool all_are_converted_ranges(const plan *contents) {
    for (size_t i = 0; i < contents->count; i++)
        if (contents->pieces[i].whole->row || !span_reshapes(contents->pieces[i].whole)) return false;
    return true;
}

bool goes_in_steps(const move *self, tl_io mode) {
    const batch *owner = self->batch;
    if (!self->cached || mode != TL_IO_BUFFERED || volume_is_remote(self->worker->request.file->kind)) return false;
    if (owner->way == TO_STORAGE || !move_has_large_pieces(self)) return false;
    if (!owner->reshapes) return owner->inspects;
    return self->device && !self->device->ops->host_memory && all_are_converted_ranges(&self->window.contents);
}

static tl_status read_step(const move *self, const piece *step, uint8_t *out, tl_error *error) {
    request *job = &self->worker->request;
    job->io.offset = step->whole->offset + step->from;
    job->io.size = step->to - step->from;
    job->io.buffer = out;
    return storage_read(job->file, &job->io, error);
}

/* What is converted is read into the same place each time, so only the results ever leave that cache. */
tl_status read_in_steps(move *self, tl_error *error) {
    uint8_t *bytes = self->worker->request.slot->buffer->bytes;
    uint8_t *result = bytes + move_results(self);
    for (size_t i = 0; i < self->window.contents.count; i++) {
        const piece *next = &self->window.contents.pieces[i];
        const uint64_t size = next->whole->inspect ? round_up(STEP, larger(next->whole->unit, 1)) : STEP;
        for (piece step = *next; step.from < next->to; step.from = step.to) {
            step.to = smaller(step.from + size, next->to);
            if (self->batch->reshapes) {
                TRY(read_step(self, &step, bytes, error));
                piece_reshape(&step, bytes, result);
                result += span_result_offset(step.whole, step.to - step.from);
            } else {
                TRY(read_step(self, &step, bytes + place_in_slot(self, &step), error));
                TRY(inspect_piece(self, &step, error));
            }
        }
    }
    self->stepped = true;
    return TL_OK;
}
