#include <math.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/move.h"
#include "os/system.h"

/* One window is being mapped, one registered, one copied and one checked. */
enum { MAX_RUNNING = 4 };

static const uint64_t MIN_WINDOW = 8 * MIB, MIN_TRANSFER = 128 * MIB;

/* Each release leaves PCIe idle while the next window is registered, which at this size costs 2%. */
static const uint64_t MAX_HELD = 2 * GIB;

/* How long the sight of an idle GPU counts. */
static const double IDLE_SECONDS = 0.01;

static const char *const GPU_BUSY = "the GPU is busy, and unregistering the pages would wait for it";

/* Windows start only while their GPU has lately been seen idle, by a clock that skips the releases. */
static double idle_clock(const window_pool *pool) {
    return os_now() - pool->seconds_releasing;
}

static uint64_t max_held(const tl_transfer *transfer) {
    return smaller(transfer->ram_available / 4, MAX_HELD);
}

static const char *objection_to(const tl_transfer *transfer) {
    if (larger(transfer->options.total_bytes, transfer->stats.bytes_queued) < MIN_TRANSFER) return "";
    if (transfer->ram_available && max_held(transfer) < WINDOW_BYTES) return "RAM has no room to pin it";
    return zero_copy_objection(&transfer->engine->windows.trial, transfer->engine->settings.threads);
}

bool zero_copy_is_allowed(const tl_transfer *transfer, const tl_device *device) {
    return transfer->options.io == TL_IO_AUTO && transfer->engine->settings.gds != TL_GDS_PREFER && device &&
           device->ops->buffer_register && device->identity.kind == TL_DEVICE_DISCRETE;
}

bool transfer_prefers_zero_copy(tl_transfer *transfer, const tl_device *device) {
    if (!zero_copy_is_allowed(transfer, device)) return false;
    os_lock(&transfer->engine->lock);
    const char *objection = objection_to(transfer);
    os_unlock(&transfer->engine->lock);
    return !objection;
}

bool file_suits_zero_copy(storage_file *file) {
    return storage_can_map(file) && file->size > MIN_WINDOW &&
           storage_cached_fraction(file, 0, file->size) >= MIN_CACHED_FRACTION;
}

/* Each of its calls to the driver, to allocate or to add a batch, would wait for a whole registration. A caller who
 * listens for batches never waits, and may add fewer bytes than it announced. */
static bool caller_is_adding(const batch *next) {
    const tl_transfer *transfer = next->transfer;
    return !next->listen && transfer->batches > 1 && !transfer->caller_waits &&
           transfer->stats.bytes_queued < transfer->options.total_bytes;
}

bool window_ready(const tl_engine *engine, const part *next) {
    const window_pool *pool = &engine->windows;
    const tl_transfer *transfer = next->batch->transfer;
    if (!next->mappable || !next->warm || next->waiting < MIN_WINDOW || objection_to(transfer)) return false;
    if (caller_is_adding(next->batch)) return false;
    if (pool->releasing || pool->awaited || pool->running >= MAX_RUNNING) return false;
    if (idle_clock(pool) > next->plan.segments[0].whole->memory.device->idle_until) return false;
    return pool->held_bytes + (pool->running + 1) * (uint64_t)WINDOW_BYTES <= max_held(transfer);
}

/* Called with the lock, which it gives up meanwhile. Returns whether the GPU was idle. */
static bool look_at_gpu(const move *self) {
    tl_transfer *transfer = self->transfer;
    os_unlock(&transfer->engine->lock);
    const bool idle = self->device->ops->is_idle(self->device);
    os_lock(&transfer->engine->lock);
    self->device->idle_until = idle ? idle_clock(&transfer->engine->windows) + IDLE_SECONDS : 0;
    return idle;
}

const char *window_observe_staged(const move *self, double cpu_seconds) {
    tl_transfer *transfer = self->transfer;
    tl_engine *engine = transfer->engine;
    os_lock(&engine->lock);
    zero_copy_observe_staged(&engine->windows.trial, self->chunk.bytes, cpu_seconds, engine->windows.running > 0);
    if (!objection_to(transfer)) transfer_measure_ram(transfer);
    const char *objection = objection_to(transfer);
    if (!objection && idle_clock(&engine->windows) > self->device->idle_until - IDLE_SECONDS / 2 && !look_at_gpu(self))
        objection = GPU_BUSY;
    os_unlock(&engine->lock);
    return objection ? objection : "";
}

static tl_status give_up(const move *self, uint64_t for_bytes, const char *why) {
    os_lock(&self->transfer->engine->lock);
    zero_copy_pause(&self->transfer->engine->windows.trial, for_bytes, why);
    os_unlock(&self->transfer->engine->lock);
    return TL_ERROR_UNSUPPORTED;
}

static tl_status map_window(move *self, window *made) {
    storage_file *file = self->worker->request.file;
    const uint64_t size = self->chunk.end - self->chunk.start;
    if (storage_cached_fraction(file, self->chunk.start, size) < MIN_CACHED_FRACTION)
        return give_up(self, 4 * (uint64_t)WINDOW_BYTES, "");
    if (storage_map(file, self->chunk.start, size, &made->mapping, NULL) != TL_OK)
        return give_up(self, GIB, "the file could not be mapped");
    return TL_OK;
}

static tl_status register_and_start(move *self, window *made, tl_error *error) {
    tl_engine *engine = self->transfer->engine;
    const device_ops *ops = self->device->ops;
    os_lock(&engine->windows.registering);
    const double began = os_now();
    tl_status status = ops->buffer_register(self->device, made->mapping.pages, made->mapping.size, &made->buffer, NULL);
    trace_add(engine->trace, &(trace_event){"register", NULL, TRACE_WORKERS, self->worker->number, began, os_now(),
                                            made->mapping.size});
    if (status == TL_OK) {
        self->bytes = self->signal = made->buffer;
        self->lead = made->mapping.lead;
        status = start_chunk(self, error);
    }
    os_unlock(&engine->windows.registering);
    return made->buffer ? status : give_up(self, 16 * GIB, "the driver refuses to register the file's pages");
}

/* An ordinary read, which checks that the file is still the version that was opened. */
static tl_status check_version(const move *self, tl_error *error) {
    uint8_t last[4096];
    const size_t size = smaller(sizeof last, self->chunk.end - self->chunk.start);
    return storage_read_bytes(self->worker->request.file, self->chunk.end - size, size, last, &self->worker->cancel,
                              error);
}

static void hold(const move *self, window *used, double began) {
    tl_transfer *transfer = self->transfer;
    tl_engine *engine = transfer->engine;
    window_pool *pool = &engine->windows;
    os_lock(&engine->lock);
    used->transfer = transfer;
    used->next = pool->held;
    pool->held = used;
    pool->held_bytes += used->mapping.size;
    transfer->windows++;

    const double now = os_now();
    zero_copy_observe_window(&pool->trial, self->chunk.bytes, now - fmax(began, pool->last_copy_ended),
                             engine->settings.threads);
    pool->last_copy_ended = now;
    look_at_gpu(self);
    os_unlock(&engine->lock);
}

tl_status move_window(move *self, tl_error *error) {
    window *made = calloc(1, sizeof *made);
    if (!made) return OUT_OF_MEMORY(error);
    self->began = os_now();
    tl_status status = map_window(self, made);
    if (status == TL_OK) status = register_and_start(self, made, error);
    if (!made->buffer) {
        os_file_unmap(&made->mapping);
        free(made);
        return status;
    }
    if (status == TL_OK) status = finish_chunk(self, error);
    hold(self, made, self->began);
    if (status == TL_OK || status == TL_ERROR_FORMAT) TRY(check_version(self, error)); /* a change explains damage */
    return status;
}

/* Called without the lock. Returns the seconds that it took. It first waits for the default stream, since a thread that
 * waits inside the driver's unregistering holds up every other thread's launches. */
static double unregister_all(const window *first) {
    const double began = os_now();
    const tl_device *awaited = first->buffer->device;
    for (const window *next = first; next; next = next->next) {
        tl_device *device = next->buffer->device;
        if (next == first || device != awaited) (void)device_wait_for_stream(device, NULL, NULL);
        awaited = device;
        device->ops->buffer_destroy(next->buffer);
    }
    return os_now() - began;
}

bool windows_release(tl_engine *engine) {
    window_pool *pool = &engine->windows;
    if (!pool->held || pool->running || pool->releasing || request_would_map(engine)) return false;
    window *first = pool->held;
    const uint64_t bytes = pool->held_bytes;
    pool->held = NULL;
    pool->releasing = true;
    workers_call(engine);
    os_unlock(&engine->lock);
    const double began = os_now(), seconds = unregister_all(first);
    trace_add(engine->trace, &(trace_event){"unregister", NULL, TRACE_BUFFERS, 0, began, began + seconds, bytes});

    os_lock(&engine->lock);
    pool->releasing = pool->awaited = false;
    pool->seconds_releasing += seconds;
    pool->held_bytes = 0;
    for (const window *next = first; next; next = next->next) {
        zero_copy_observe_release(&pool->trial, next->mapping.size,
                                  seconds * (double)next->mapping.size / (double)bytes);
    }
    workers_call(engine);
    while (first) {
        window *released = first;
        first = released->next;
        os_unlock(&engine->lock);
        os_file_unmap(&released->mapping);
        os_lock(&engine->lock);
        if (!--released->transfer->windows) os_broadcast(&released->transfer->changed);
        free(released);
    }
    return true;
}
