/* Between a staging buffer and the caller's memory or callback. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/move.h"
#include "engine/region.h"
#include "os/system.h"

size_t offset_in_buffer(const move *self, const segment *part_of) {
    return self->lead + (extent_file_offset(part_of->whole, part_of->from) - self->chunk.start);
}

size_t move_results(const move *self) {
    return self->worker->engine->settings.chunk_size / 2;
}

static device_copy copy_of(const move *self, const segment *next) {
    const extent *whole = next->whole;
    return (device_copy){.at = offset_in_buffer(self, next),
                         .size = extent_result_offset(whole, next->to - next->from),
                         .base = whole->memory.base,
                         .offset = whole->memory.offset + extent_result_offset(whole, next->from)};
}

/* Lists the chunk's copies. What is gathered or converted leaves from the staging buffer's second half. */
static void list_copies(move *self) {
    size_t output = move_results(self);
    for (size_t i = 0; i < self->chunk.contents.count; i++) {
        const segment *next = &self->chunk.contents.segments[i];
        device_copy *copy = &self->worker->copies[i];
        *copy = copy_of(self, next);
        if (!extent_reshapes(next->whole)) continue;
        copy->at = output;
        output += copy->size;
    }
}

static void reshape(move *self) {
    const worker *owner = self->worker;
    uint8_t *bytes = self->bytes->bytes;
    const double began = os_now();
    list_copies(self);
    for (size_t i = 0; i < self->chunk.contents.count; i++) {
        const segment *next = &self->chunk.contents.segments[i];
        if (extent_reshapes(next->whole))
            segment_reshape(next, bytes + offset_in_buffer(self, next), bytes + owner->copies[i].at);
    }
    trace_add(owner->engine->trace,
              &(trace_event){"reshape", NULL, TRACE_WORKERS, owner->number, began, os_now(), self->chunk.bytes});
}

static void scatter_on_host(const move *self) {
    const worker *owner = self->worker;
    const uint8_t *bytes = self->bytes->bytes;
    const double began = os_now();
    for (size_t i = 0; i < self->chunk.contents.count; i++) {
        const segment *next = &self->chunk.contents.segments[i];
        const device_copy copy = copy_of(self, next);
        uint8_t *out = (uint8_t *)copy.base + copy.offset;
        segment_prepare_memory(next);
        segment_reshape(next, bytes + copy.at, out);
    }
    trace_add(owner->engine->trace,
              &(trace_event){"copy", NULL, TRACE_WORKERS, owner->number, began, os_now(), self->chunk.bytes});
}

void segment_prepare_memory(const segment *self) {
    const extent *whole = self->whole;
    uint8_t *result = (uint8_t *)whole->memory.base + whole->memory.offset;
    const uint64_t size = extent_result_offset(whole, self->to - self->from);
    if (size >= 64 * KIB) os_pages_will_fill(result + extent_result_offset(whole, self->from), size);
}

static void withdraw(tl_transfer *transfer, const delivery *offered) {
    delivery **link = &transfer->deliveries;
    while (*link != offered) link = &(*link)->next;
    *link = offered->next;
}

/* The worker waits with its staging buffer, and meanwhile gives its place to another, so that reads go on. */
static tl_status hand_to_caller(move *self, tl_error *error) {
    worker *owner = self->worker;
    tl_engine *engine = owner->engine;
    tl_transfer *transfer = self->transfer;
    const size_t count = self->chunk.contents.count;
    for (size_t i = 0; i < count; i++) {
        const device_copy *copy = &owner->copies[i];
        owner->delivered[i] = (tl_piece){copy->base, copy->offset, self->bytes->bytes + copy->at, copy->size};
    }
    delivery offered = {.segments = owner->delivered, .count = count, .done = &owner->wake};

    os_lock(&engine->lock);
    delivery **link = &transfer->deliveries;
    while (*link) link = &(*link)->next;
    *link = &offered;
    request_count(owner, -1);
    workers_call(engine);
    os_broadcast(&transfer->changed);
    while (offered.state == DELIVERY_TAKEN || (offered.state == DELIVERY_WAITING && !transfer->failure.code))
        os_wait(&owner->wake, &engine->lock);
    if (offered.state == DELIVERY_WAITING) withdraw(transfer, &offered);
    request_count(owner, 1);
    const tl_status status = transfer->failure.code ? error_copy(error, &transfer->failure) : TL_OK;
    os_unlock(&engine->lock);
    return status;
}

static tl_status start_copies(move *self, size_t count, tl_error *error) {
    const device_ops *ops = self->device->ops;
    const device_copy *copies = self->worker->copies;
    const bool upwards = self->batch->way == IO_READ;
    if (self->bytes != self->signal) return ops->copy_pinned(self->signal, self->bytes, upwards, copies, count, error);
    return (upwards ? ops->upload : ops->download)(self->signal, copies, count, error);
}

/* Adds a scattered segment's runs to the list of copies, which is sent off whenever it is full. */
static tl_status list_runs(move *self, const segment *next, size_t *count, tl_error *error) {
    worker *owner = self->worker;
    const extent *whole = next->whole;
    const region packed = {.base = whole->memory.base, .offset = whole->memory.offset, .size = whole->size, .rows = 1};
    region_cursor cursor = region_seek(whole->regions ? whole->regions : &packed, whole->frame.position + next->from);
    const size_t size = whole->frame.size ? whole->frame.size : next->to - next->from;
    for (size_t at = offset_in_buffer(self, next), end = at + size; at < end;) {
        if (*count == MAX_SEGMENTS) {
            TRY(start_copies(self, *count, error));
            TRY(self->device->ops->wait(self->signal, error));
            *count = 0;
        }
        const region_run run = region_next(&cursor, end - at);
        owner->copies[(*count)++] = (device_copy){.at = at, .size = run.size, .base = run.base, .offset = run.offset};
        at += run.size;
    }
    return TL_OK;
}

bool has_frames(const move *self) {
    return self->worker->request.part->framed != NULL;
}

tl_status start_chunk(move *self, tl_error *error) {
    const double began = os_now();
    staging_buffer *used = self->worker->request.staging_buffer;
    if (used) {
        used->bytes = self->chunk.delivered;
        used->copy_began = began;
    }
    if (has_frames(self)) return frames_decode(self, used ? &used->decoding : &self->decoding, error);

    const plan *contents = &self->chunk.contents;
    size_t count = self->batch->scatters ? 0 : contents->count;
    if (!self->batch->scatters) list_copies(self);
    for (size_t i = 0; self->batch->scatters && i < contents->count; i++)
        TRY(list_runs(self, &contents->segments[i], &count, error));
    TRY(start_copies(self, count, error));
    trace_add(self->worker->engine->trace,
              &(trace_event){"submit", NULL, TRACE_WORKERS, self->worker->number, began, os_now(), self->chunk.bytes});
    return TL_OK;
}

tl_status scatter(move *self, tl_error *error) {
    if (self->batch->way == IO_DISCARD) return TL_OK;
    if (!self->device) {
        list_copies(self);
        return hand_to_caller(self, error);
    }
    const bool on_host = self->device->ops->host_memory;
    if (on_host && !self->batch->scatters && !has_frames(self)) {
        scatter_on_host(self);
        return TL_OK;
    }
    TRY(start_chunk(self, error));
    return on_host ? TL_OK : TL_PENDING;
}

tl_status finish_chunk(move *self, tl_error *error) {
    staging_buffer *used = self->worker->request.staging_buffer;
    if (used) return staging_wait(self->worker->engine, used, error);
    return self->decoding.work ? frames_finish(&self->decoding, error) : self->device->ops->wait(self->signal, error);
}

tl_status copy_and_wait(move *self, tl_error *error) {
    TRY(start_chunk(self, error));
    return finish_chunk(self, error);
}

/* With GPUDirect Storage the staging buffer is on the device, so the segment is read back first. */
static tl_status inspect_on_device(const move *self, const segment *next, tl_error *error) {
    const device_ops *ops = self->device->ops;
    const size_t size = next->to - next->from;
    void *copy = malloc(size);
    if (!copy) return OUT_OF_MEMORY(error);
    tl_status status = ops->buffer_read(self->signal, offset_in_buffer(self, next), size, copy, error);
    if (status == TL_OK) status = next->whole->inspect(next->whole->inspect_context, next->from, copy, size, error);
    free(copy);
    return status;
}

tl_status inspect_segment(const move *self, const segment *next, tl_error *error) {
    const extent *whole = next->whole;
    const device_buffer *buffer = self->bytes;
    if (!whole->inspect) return TL_OK;
    if (buffer->on_device) return inspect_on_device(self, next, error);
    return whole->inspect(whole->inspect_context, next->from, buffer->bytes + offset_in_buffer(self, next),
                          next->to - next->from, error);
}

tl_status transform_on_cpu(move *self, tl_error *error) {
    for (size_t i = 0; self->batch->inspects && i < self->chunk.contents.count; i++)
        TRY(inspect_segment(self, &self->chunk.contents.segments[i], error));
    const bool on_host = self->device && self->device->ops->host_memory; /* scatter reshapes straight into the target */
    if (self->batch->reshapes && self->batch->way == IO_READ && !on_host) reshape(self);
    return TL_OK;
}
