/* A transfer as its caller sees it. */
#include <math.h>
#include <stdlib.h>

#include "base/options.h"
#include "engine/settings.h"
#include "engine/short_path.h"
#include "engine/state.h"

static const uint64_t EVERY_BATCH = UINT64_MAX;

tl_status tl_transfer_create(tl_engine *engine, const tl_transfer_options *options, tl_transfer **transfer,
                             tl_error *error) {
    tl_transfer_options chosen;
    TRY(engine_check(engine, error));
    TRY(options_read(&chosen, sizeof chosen, options, "tl_transfer_options", error));
    TRY(io_check(chosen.io, error));
    if (chosen.priority < TL_PRIORITY_BACKGROUND || chosen.priority > TL_PRIORITY_URGENT)
        return FAIL(error, TL_ERROR_ARGUMENT, "%d is not a tl_priority", (int)chosen.priority);
    if (!chosen.io) chosen.io = engine->settings.io;

    tl_transfer *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->engine = engine;
    self->options = chosen;
    self->open_end = &self->open;
    self->stats.transfers = 1;
    os_condition_init(&self->changed);

    os_lock(&engine->lock);
    self->next = engine->transfers;
    engine->transfers = self;
    os_unlock(&engine->lock);
    *transfer = self;
    return TL_OK;
}

tl_engine *transfer_engine(const tl_transfer *transfer) {
    return transfer->engine;
}

tl_io transfer_io(const tl_transfer *transfer) {
    return transfer->options.io;
}

void transfer_hide(tl_transfer *transfer) {
    transfer->hidden = true;
}

void transfer_expect_repeat(tl_transfer *transfer) {
    transfer->repeated = true;
}

void transfer_expect_wait(tl_transfer *transfer) {
    transfer->awaited = true;
}

void transfer_add_warnings(tl_transfer *transfer, const char *const *warnings, size_t count) {
    os_lock(&transfer->engine->lock);
    for (size_t i = 0; i < count; i++) transfer_warn(transfer, warnings[i]);
    os_unlock(&transfer->engine->lock);
}

static void unlock_and_free_finished(tl_transfer *self) {
    batch *finished = self->finished;
    self->finished = NULL;
    os_unlock(&self->engine->lock);
    batch_free_all(self->engine, finished);
}

tl_status transfer_add(tl_transfer *transfer, direction way, extent *extents, size_t count, tl_error *error) {
    return transfer_add_apart(transfer, way, extents, count, NULL, NULL, error);
}

tl_status transfer_add_apart(tl_transfer *transfer, direction way, extent *extents, size_t count,
                             batch_listener *listen, void *context, tl_error *error) {
    tl_engine *engine = transfer->engine;
    tl_status status = engine_check(engine, error);
    if (status != TL_OK) {
        free(extents);
        return status;
    }
    batch *added;
    TRY(batch_build(transfer, way, extents, count, &added, error));
    added->listen = listen;
    added->listen_context = context;
    const bool is_short = short_path_suits(added);
    os_lock(&engine->lock);
    status = (is_short ? short_path_run : schedule_batch)(added, error);
    unlock_and_free_finished(transfer);
    if (status != TL_OK) batch_free_all(engine, added);
    return status;
}

static void cancel(tl_transfer *self, const char *message) {
    tl_error cause;
    error_set(&cause, TL_ERROR_CANCELLED, "%s", message);
    transfer_fail(self, &cause);
}

/* Runs the callback on one worker's segments, if any are waiting and no other thread is doing so. */
static bool deliver(tl_transfer *self) {
    delivery *next = self->deliveries;
    if (!next || self->delivering || self->failure.code) return false;
    self->deliveries = next->next;
    self->delivering = true;
    next->state = DELIVERY_TAKEN;
    os_unlock(&self->engine->lock);
    bool wanted = true;
    for (size_t i = 0; wanted && i < next->count; i++)
        wanted = self->options.receive(self->options.context, &next->segments[i]);
    os_lock(&self->engine->lock);

    if (!wanted) cancel(self, "the callback stopped the transfer");
    next->state = DELIVERY_DONE;
    os_signal(next->done);
    self->delivering = false;
    os_broadcast(&self->changed);
    return true;
}

/* After a failure every batch counts, since the error promises that all of the memory is left alone. */
static bool has_ended(const tl_transfer *self, uint64_t number) {
    if (number == EVERY_BATCH || self->failure.code) return !self->open && !self->windows;
    const batch *next = self->open;
    while (next && next->number < number) next = next->next;
    return !next || next->number != number;
}

static tl_status await(tl_transfer *self, uint64_t number, double seconds, tl_error *error) {
    if (number != EVERY_BATCH && number >= self->batches)
        return FAIL(error, TL_ERROR_ARGUMENT, "the transfer has no batch with that number yet");
    const double deadline = seconds < 0 ? INFINITY : os_now() + seconds;
    while (!has_ended(self, number)) {
        const bool delivered = deliver(self);
        if (!(os_now() < deadline) && !has_ended(self, number)) return TL_PENDING;
        self->caller_waits = true;
        if (!delivered) os_wait_until(&self->changed, &self->engine->lock, deadline);
    }
    return self->failure.code ? error_copy(error, &self->failure) : TL_OK;
}

/* A trace that cannot be written is no reason to lose a load. */
static void flush_trace(tl_transfer *self) {
    tl_error error;
    if (trace_flush(self->engine->trace, &error) != TL_OK)
        transfer_add_warnings(self, &(const char *){error.message}, 1);
}

tl_status tl_transfer_wait_batch(tl_transfer *transfer, uint64_t number, double seconds, tl_error *error) {
    TRY(engine_check(transfer->engine, error));
    os_lock(&transfer->engine->lock);
    const tl_status status = await(transfer, number, seconds, error);
    const bool idle = !transfer->open;
    unlock_and_free_finished(transfer);
    if (idle) flush_trace(transfer);
    return status;
}

tl_status tl_transfer_wait(tl_transfer *transfer, double seconds, tl_error *error) {
    return tl_transfer_wait_batch(transfer, EVERY_BATCH, seconds, error);
}

tl_status transfer_finish(tl_transfer *transfer, const tl_interrupt *interrupt, tl_error *error) {
    while (interrupt && interrupt->check) {
        const tl_status status = tl_transfer_wait(transfer, TICK_SECONDS, error);
        if (status != TL_PENDING) return status;
        if (interrupt->check(interrupt->context)) {
            tl_transfer_cancel(transfer);
            break;
        }
    }
    return tl_transfer_wait(transfer, TL_FOREVER, error);
}

void tl_transfer_cancel(tl_transfer *transfer) {
    if (engine_check(transfer->engine, NULL) != TL_OK) return;
    os_lock(&transfer->engine->lock);
    cancel(transfer, "the transfer was cancelled");
    os_unlock(&transfer->engine->lock);
}

static tl_status snapshot(tl_engine *engine, stats_counters *counts, tl_stats **stats, tl_error *error) {
    TRY(engine_check(engine, error));
    os_lock(&engine->lock);
    counts->staging_bytes = engine->staging.peak * engine->settings.chunk_size;
    const tl_status status = stats_snapshot(counts, os_now(), stats, error);
    os_unlock(&engine->lock);
    return status;
}

tl_status tl_transfer_stats(tl_transfer *transfer, tl_stats **stats, tl_error *error) {
    return snapshot(transfer->engine, &transfer->stats, stats, error);
}

tl_status tl_engine_stats(tl_engine *engine, tl_stats **stats, tl_error *error) {
    return snapshot(engine, &engine->stats, stats, error);
}

void tl_transfer_destroy(tl_transfer *transfer) {
    if (!transfer || engine_check(transfer->engine, NULL) != TL_OK) return;
    tl_engine *engine = transfer->engine;
    os_lock(&engine->lock);
    if (transfer->open) cancel(transfer, "the transfer was cancelled");
    (void)await(transfer, EVERY_BATCH, TL_FOREVER, NULL);
    tl_transfer **link = &engine->transfers;
    while (*link != transfer) link = &(*link)->next;
    *link = transfer->next;
    unlock_and_free_finished(transfer);

    stats_release(&transfer->stats);
    os_condition_destroy(&transfer->changed);
    free(transfer);
}
