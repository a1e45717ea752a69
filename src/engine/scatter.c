/* Between a slot and the caller's memory or callback. */
#include "base/arithmetic.h"
#include "engine/move.h"
#include "os/system.h"

size_t move_lead(const move *self) {
    return self->window.start % self->worker->request.file->alignment;
}

static size_t place_in_slot(const move *self, const piece *part_of) {
    return move_lead(self) + (span_file_offset(part_of->whole, part_of->from) - self->window.start);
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
    size_t output = owner->engine->settings.chunk_size / 2;
    for (size_t i = 0; i < self->window.contents.count; i++) {
        const piece *next = &self->window.contents.pieces[i];
        device_copy *copy = &owner->copies[i];
        *copy = copy_of(self, next);
        if (!span_reshapes(next->whole)) continue;
        piece_reshape(next, buffer->bytes + copy->at, buffer->bytes + output);
        copy->at = output;
        output += copy->size;
    }
    if (self->batch->reshapes)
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

static tl_status start_copies(move *self, bool upwards, tl_error *error) {
    slot *used = self->worker->request.slot;
    const device_ops *ops = self->device->ops;
    used->bytes = self->window.bytes;
    used->copy_began = os_now();
    return (upwards ? ops->upload : ops->download)(used->buffer, self->worker->copies, self->window.contents.count,
                                                   error);
}

tl_status scatter(move *self, tl_error *error) {
    if (self->device && self->device->ops->host_memory) {
        scatter_on_host(self);
        return TL_OK;
    }
    list_copies(self);
    if (!self->device) return hand_to_caller(self, error);
    TRY(start_copies(self, true, error));
    return TL_PENDING;
}

tl_status gather(move *self, tl_error *error) {
    list_copies(self);
    TRY(start_copies(self, false, error));
    return slot_wait(self->worker->engine, self->worker->request.slot, error);
}
