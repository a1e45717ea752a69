#include "engine/short_path.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/state.h"

bool tl_path_is_local(tl_engine *engine, const char *path) {
    return engine_check(engine, NULL) == TL_OK && path && storage_is_local(engine->storage, path);
}

/* From a part's first byte to its last, or UINT64_MAX if any is for other than host memory. */
static uint64_t span_in_host_memory(const part *self) {
    uint64_t end = 0;
    for (const segment *next = self->plan.segments; next < self->plan.segments + self->plan.count; next++) {
        const tl_device *device = next->whole->memory.device;
        if (!device || !device->ops->host_memory) return UINT64_MAX;
        end = larger(end, extent_file_offset(next->whole, next->to - 1) + 1);
    }
    return end - self->plan.segments[0].whole->offset;
}

/* Cold reads, and the writes of a large file, are faster with many in flight. */
static bool is_quick(const part *self, uint64_t span) {
    storage_file *file = self->file;
    if (volume_is_remote(file->kind) || file->check || !(file->has_modes || file->memory)) return false;
    if (self->batch->way == IO_WRITE) return file->size <= SHORT_PATH_BYTES;
    return file->kind == VOLUME_RAM || self->batch->transfer->awaited ||
           storage_cached_fraction(file, self->plan.segments[0].whole->offset, span) >= 1;
}

bool short_path_suits(const batch *added) {
    const tl_transfer *transfer = added->transfer;
    if (transfer->options.io != TL_IO_AUTO && transfer->options.io != TL_IO_BUFFERED) return false;

    /* An event loop listens, and a stream's reads overlap its caller's computing. */
    if (added->bytes > SHORT_PATH_BYTES || added->fenced || added->listen || transfer->repeated) return false;
    uint64_t left = SHORT_PATH_BYTES;
    for (const part *next = added->parts; next < added->parts + added->part_count; next++) {
        const uint64_t span = span_in_host_memory(next);
        if (span > left || !is_quick(next, span)) return false;
        left -= span;
    }
    return true;
}

/* It is in no list of the pool's, so nothing calls, cancels or abandons it. */
static worker *take_stand_in(tl_engine *engine) {
    worker *self = engine->stand_in;
    engine->stand_in = NULL;
    if (self || !(self = calloc(1, sizeof *self))) return self;
    self->engine = engine;
    self->number = MAX_WORKERS;
    self->node = -1;
    os_condition_init(&self->wake);
    return self;
}

static void give_back_stand_in(worker *self) {
    if (self->engine->stand_in)
        worker_free(self);
    else
        self->engine->stand_in = self;
}

/* The lock is held from the end of one request to the start of the next, so one free staging buffer serves them all. */
tl_status short_path_run(batch *added, tl_error *error) {
    const tl_transfer *transfer = added->transfer;
    tl_engine *engine = transfer->engine;
    worker *self = engine->staging.reserved < engine->staging.capacity ? take_stand_in(engine) : NULL;
    added->on_caller = self != NULL;
    const tl_status status = schedule_batch(added, error);
    if (!self) return status;

    for (size_t i = 0; status == TL_OK && i < added->part_count; i++)
        while (added->parts[i].plan.count && !transfer->failure.code) {
            request_take(self, &added->parts[i]);
            worker_run_request(self);
        }
    if (status == TL_OK) batch_unref(added);
    give_back_stand_in(self);
    workers_call(engine); /* other work may have been waiting for that buffer, or for a CPU core */
    return status;
}

tl_status short_path_run_task(engine_task *task, const tl_interrupt *interrupt, tl_error *error) {
    cancel_token cancel = {.interrupt = interrupt && interrupt->check ? interrupt : NULL, .alive_at = os_now()};
    tl_error failure;
    failure.code = task->run(task, task->engine->storage, &cancel, &failure);
    if (cancel_token_is_set(&cancel)) return FAIL(error, TL_ERROR_CANCELLED, "interrupted");
    return failure.code ? error_copy(error, &failure) : TL_OK;
}
