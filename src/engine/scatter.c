/* Between a slot and the caller's memory or callback. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/move.h"
#include "engine/region.h"
#include "os/system.h"

size_t move_lead(const move *self) {
    const request *job = &self->worker->request;
    return job->part->unstaged ? self->window.start : self->window.start % job->file->alignment;
}

size_t place_in_slot(const move *self, const piece *part_of) {
    return move_lead(self) + (span_file_offset(part_of->whole, part_of->from) - self->window.start);
}

size_t move_results(const move *self) {
    return self->worker->engine->settings.chunk_size / 2;
}

static device_copy copy_of(const move *self, const piece *next) {
    const span *whole = next->whole;
    return (device_copy){.at = place_in_slot(self, next),
                         .size = span_result_offset(whole, next->to - next->from),
                         .base = whole->memory.base,
                         .offset = whole->memory.offset + span_result_offset(whole, next->from)};
}

/* Lists the window's copies. Results that have to be gathered or converted are made in the slot's second half. */
static void list_copies(move *self) {
    worker *owner = self->worker;
    const device_slot *buffer = owner->request.slot->buffer;
    const double began = self->batch->reshapes ? os_now() : 0;
    size_t output = move_results(self);
    for (size_t i = 0; i < self->window.contents.count; i++) {
        const piece *next = &self->window.contents.pieces[i];
        device_copy *copy = &owner->copies[i];
        *copy = copy_of(self, next);
        if (!span_reshapes(next->whole)) continue;
        if (!self->stepped) piece_reshape(next, buffer->bytes + copy->at, buffer->bytes + output);
        copy->at = output;
        output += copy->size;
    }
    if (self->batch->reshapes && !self->stepped)
        trace_add(owner->engine->trace,
                  &(trace_event){"reshape", NULL, TRACE_WORKERS, owner->number, began, os_now(), self->window.bytes});
}

static void scatter_on_host(const move *self) {
    const worker *owner = self->worker;
    const uint8_t *bytes = owner->request.slot->buffer->bytes;
    const double began = os_now();
    for (size_t i = 0; i < self->window.contents.count; i++) {
        const piece *next = &self->window.contents.pieces[i];
        const device_copy copy = copy_of(self, next);
        uint8_t *out = (uint8_t *)copy.base + copy.offset;
        piece_prepare_memory(next);
        piece_reshape(next, bytes + copy.at, out);
    }
    trace_add(owner->engine->trace,
              &(trace_event){"copy", NULL, TRACE_WORKERS, owner->number, began, os_now(), self->window.bytes});
}

void piece_prepare_memory(const piece *self) {
    const span *whole = self->whole;
    uint8_t *result = (uint8_t *)whole->memory.base + whole->memory.offset;
    const uint64_t size = span_result_offset(whole, self->to - self->from);
    if (size >= 64 * KIB) os_pages_will_fill(result + span_result_offset(whole, self->from), size);
}

static void withdraw(tl_transfer *transfer, const delivery *offered) {
    delivery **link = &transfer->deliveries;
    while (*link != offered) link = &(*link)->next;
    *link = offered->next;
}

/* The worker waits with its slot, and meanwhile gives its place to another, so that reads go on. */
static tl_status hand_to_caller(move *self, tl_error *error) {
    worker *owner = self->worker;
    tl_engine *engine = owner->engine;
    tl_transfer *transfer = self->transfer;
    const size_t count = self->window.contents.count;
    for (size_t i = 0; i < count; i++) {
        const device_copy *copy = &owner->copies[i];
        owner->delivered[i] =
            (tl_piece){copy->base, copy->offset, owner->request.slot->buffer->bytes + copy->at, copy->size};
    }
    delivery offered = {.pieces = owner->delivered, .count = count, .done = &owner->wake};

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
    const request *job = &self->worker->request;
    const device_ops *ops = self->device->ops;
    const device_copy *copies = self->worker->copies;
    const bool upwards = self->batch->way == TO_MEMORY;
    if (job->part->unstaged)
        return ops->copy_pinned(job->slot->buffer, job->file->pinned, upwards, copies, count, error);
    return (upwards ? ops->upload : ops->download)(job->slot->buffer, copies, count, error);
}

/* Adds a scattered piece's runs to the list of copies, which is sent off whenever it is full. */
static tl_status list_runs(move *self, const piece *next, size_t *count, tl_error *error) {
    worker *owner = self->worker;
    const span *whole = next->whole;
    const region packed = {.base = whole->memory.base, .offset = whole->memory.offset, .size = whole->size, .rows = 1};
    region_cursor cursor = region_seek(whole->regions ? whole->regions : &packed, next->from);
    for (size_t at = place_in_slot(self, next), end = at + (next->to - next->from); at < end;) {
        if (*count == MOST_PIECES) {
            TRY(start_copies(self, *count, error));
            TRY(self->device->ops->wait(owner->request.slot->buffer, error));
            *count = 0;
        }
        const region_run run = region_next(&cursor, end - at);
        owner->copies[(*count)++] = (device_copy){.at = at, .size = run.size, .base = run.base, .offset = run.offset};
        at += run.size;
    }
    return TL_OK;
}

static tl_status start_window(move *self, tl_error *error) {
    const plan *contents = &self->window.contents;
    size_t count = self->batch->scatters ? 0 : contents->count;
    if (!self->batch->scatters) list_copies(self);
    slot *used = self->worker->request.slot;
    used->bytes = self->window.bytes;
    used->copy_began = os_now();
    for (size_t i = 0; self->batch->scatters && i < contents->count; i++)
        TRY(list_runs(self, &contents->pieces[i], &count, error));
    TRY(start_copies(self, count, error));
    trace_add(self->worker->engine->trace, &(trace_event){"submit", NULL, TRACE_WORKERS, self->worker->number,
                                                          used->copy_began, os_now(), used->bytes});
    return TL_OK;
}

tl_status scatter(move *self, tl_error *error) {
    if (!self->device) {
        list_copies(self);
        return hand_to_caller(self, error);
    }
    const bool on_host = self->device->ops->host_memory;
    if (on_host && !self->batch->scatters) {
        scatter_on_host(self);
        return TL_OK;
    }
    TRY(start_window(self, error));
    return on_host ? TL_OK : TL_PENDING;
}

tl_status copy_and_wait(move *self, tl_error *error) {
    TRY(start_window(self, error));
    return slot_wait(self->worker->engine, self->worker->request.slot, error);
}

/* With GPUDirect Storage the slot is on the device, so the piece is read back first. */
static tl_status inspect_on_device(const move *self, const piece *next, tl_error *error) {
    const device_ops *ops = self->device->ops;
    const size_t size = next->to - next->from;
    void *copy = malloc(size);
    if (!copy) return OUT_OF_MEMORY(error);
    tl_status status = ops->slot_read(self->worker->request.slot->buffer, place_in_slot(self, next), size, copy, error);
    if (status == TL_OK) status = next->whole->inspect(next->whole->inspect_context, next->from, copy, size, error);
    free(copy);
    return status;
}

tl_status inspect_piece(const move *self, const piece *next, tl_error *error) {
    const span *whole = next->whole;
    const device_slot *buffer = self->worker->request.slot->buffer;
    if (!whole->inspect) return TL_OK;
    if (buffer->on_device) return inspect_on_device(self, next, error);
    return whole->inspect(whole->inspect_context, next->from, buffer->bytes + place_in_slot(self, next),
                          next->to - next->from, error);
}

tl_status inspect(const move *self, tl_error *error) {
    for (size_t i = 0; self->batch->inspects && i < self->window.contents.count; i++)
        TRY(inspect_piece(self, &self->window.contents.pieces[i], error));
    return TL_OK;
}
