/* An engine's life, and the devices that it owns. */
#include <stdlib.h>
#include <string.h>

#include "device/gpu_codec.h"
#include "device/gpu_kernel.h"
#include "engine/settings.h"
#include "engine/state.h"
#include "os/system.h"

tl_status engine_check(const tl_engine *engine, tl_error *error) {
    if (!engine) return FAIL(error, TL_ERROR_ARGUMENT, "the engine is NULL");
    if (engine->process == os_process_id()) return TL_OK;
    return FAIL(error, TL_ERROR_FORKED, "this engine belongs to the parent process: make a new one after a fork");
}

const tl_engine_options *engine_settings(const tl_engine *engine) {
    return &engine->settings;
}

storage *engine_storage(const tl_engine *engine) {
    return engine->storage;
}

static tl_status set_up(tl_engine *self, const tl_engine_options *options, tl_error *error) {
    TRY(settings_read(options, &self->settings, &self->strings, error));
    self->staging.capacity = self->settings.staging / self->settings.chunk_size;
    TRY(tl_device_open(self, "cpu", &self->host, error));
    TRY(storage_create(&self->settings, &self->storage, error));
    return self->settings.trace ? trace_open(self->settings.trace, &self->trace, error) : TL_OK;
}

tl_status tl_engine_create(const tl_engine_options *options, tl_engine **engine, tl_error *error) {
    tl_engine *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->process = os_process_id();
    self->references = 1;
    self->staging.copying_end = &self->staging.copying;
    os_mutex_init(&self->opening);
    os_mutex_init(&self->lock);
    os_mutex_init(&self->windows.registering);
    os_condition_init(&self->workers.changed);
    os_condition_init(&self->watchdog.wake);
    os_condition_init(&self->poller.wake);
    for (size_t i = 0; i < MAX_PINNERS; i++) os_condition_init(&self->pinned.threads[i].wake);
    os_condition_init(&self->pinned.advanced);
    os_condition_init(&self->staging.pinned);

    const tl_status status = set_up(self, options, error);
    if (status == TL_OK)
        *engine = self;
    else
        tl_engine_destroy(self);
    return status;
}

static bool used_by_stuck_worker(const tl_engine *self, const tl_device *device) {
    for (const worker *next = self->workers.all; next; next = next->next)
        if (next->detached && next->request.staging_buffer && next->request.staging_buffer->buffer->device == device)
            return true;
    return false;
}

static void close_devices(tl_device *first) {
    while (first) {
        tl_device *next = first->next;
        first->ops->close(first);
        first = next;
    }
}

/* Takes out the devices that can close now: all but those with a buffer that a stuck worker may still write to. */
static tl_device *take_unused_devices(tl_engine *self) {
    tl_device *unused = NULL;
    for (tl_device **link = &self->devices; *link;) {
        tl_device *device = *link;
        if (used_by_stuck_worker(self, device)) {
            link = &device->next;
        } else {
            *link = device->next;
            device->next = unused;
            unused = device;
        }
    }
    return unused;
}

/* What is left of a device that the caller lent stays for good, since the caller may have destroyed it by now. */
static void release_late(tl_engine *self) {
    for (staging_buffer *next = self->staging.idle, *after; next; next = after) {
        after = next->next;
        next->next = NULL;
        if (!next->buffer->device->adopted) staging_destroy(next);
    }
    for (tl_device *next = self->devices, *after; next; next = after) {
        after = next->next;
        if (!next->adopted) next->ops->close(next);
    }
}

void engine_drop_reference(tl_engine *engine) {
    const bool last = --engine->references == 0;
    os_unlock(&engine->lock);
    if (!last) return;

    task_drain(engine);
    if (engine->storage) storage_destroy(engine->storage);
    release_late(engine);
    for (worker *next = engine->workers.all, *after; next; next = after) {
        after = next->next;
        worker_free(next);
    }
    if (engine->stand_in) worker_free(engine->stand_in);
    for (io_queue *next = engine->scheduler.io_queues, *after; next; next = after) {
        after = next->next;
        free(next);
    }
    trace_close(engine->trace);
    stats_release(&engine->stats);
    arena_release(&engine->strings);
    os_condition_destroy(&engine->watchdog.wake);
    os_condition_destroy(&engine->poller.wake);
    for (size_t i = 0; i < MAX_PINNERS; i++) os_condition_destroy(&engine->pinned.threads[i].wake);
    os_condition_destroy(&engine->pinned.advanced);
    os_condition_destroy(&engine->staging.pinned);
    os_condition_destroy(&engine->workers.changed);
    os_mutex_destroy(&engine->lock);
    os_mutex_destroy(&engine->opening);
    os_mutex_destroy(&engine->windows.registering);
    free(engine);
}

void tl_engine_destroy(tl_engine *engine) {
    if (!engine || engine_check(engine, NULL) != TL_OK)
        return; /* a child has none of its threads, and its locks may be held */
    os_lock(&engine->lock);
    workers_stop(engine);
    helper_stop(engine, &engine->watchdog);
    helper_stop(engine, &engine->poller);
    pinned_stop(engine);
    staging_buffer *idle = engine->staging.idle;
    engine->staging.idle = NULL;
    tl_device *unused = take_unused_devices(engine);
    os_unlock(&engine->lock);

    if (engine->storage) storage_stop(engine->storage);
    staging_destroy(idle);
    close_devices(unused);
    (void)trace_flush(engine->trace, NULL);
    os_lock(&engine->lock);
    engine_drop_reference(engine);
}

/* Devices are added at the head, and stay until the engine ends. */
static tl_device *first_device(tl_engine *engine) {
    os_lock(&engine->opening);
    tl_device *first = engine->devices;
    os_unlock(&engine->opening);
    return first;
}

void tl_engine_prepare_exit(tl_engine *engine) {
    static const double MAX_SECONDS = 10; /* loading waits for the program's kernels, which may hang */
    if (engine_check(engine, NULL) != TL_OK) return;
    const double deadline = os_now() + MAX_SECONDS;
    for (tl_device *next = first_device(engine); next; next = next->next) gpu_kernels_stop(next, deadline - os_now());
}

/* A batch that is waiting has been promised that space. */
void engine_trim_devices(tl_engine *engine) {
    if (engine_check(engine, NULL) != TL_OK) return;
    os_lock(&engine->lock);
    const tl_transfer *busy = engine->transfers;
    while (busy && !busy->open) busy = busy->next;
    os_unlock(&engine->lock);
    for (tl_device *next = busy ? NULL : first_device(engine); next; next = next->next) gpu_codec_trim(next);
}

static void own_device(tl_engine *engine, tl_device *device) {
    device->engine = engine;
    device->next = engine->devices;
    engine->devices = device;
}

void engine_adopt_device(tl_engine *engine, tl_device *device) {
    device->adopted = true;
    os_lock(&engine->opening);
    own_device(engine, device);
    os_unlock(&engine->opening);
}

static tl_status open_once(tl_engine *engine, const device_identity *wanted, tl_device **device, tl_error *error) {
    for (*device = engine->devices; *device; *device = (*device)->next)
        if (!(*device)->adopted && (*device)->ops == wanted->ops && (*device)->identity.index == wanted->index)
            return TL_OK;
    TRY(wanted->ops->open(wanted, device, error));
    own_device(engine, *device);
    return TL_OK;
}

tl_status tl_device_open(tl_engine *engine, const char *name, tl_device **device, tl_error *error) {
    device_identity wanted;
    TRY(engine_check(engine, error));
    if (engine->host && name && strcmp(name, "cpu") == 0) { /* describing it again would read a dozen files */
        *device = engine->host;
        return TL_OK;
    }
    TRY(device_select(name, &wanted, error));
    if (wanted.fallback[0]) {
        os_lock(&engine->lock);
        text_print(engine->fallback, sizeof engine->fallback, "%s", wanted.fallback);
        os_unlock(&engine->lock);
    }
    os_lock(&engine->opening);
    const tl_status status = open_once(engine, &wanted, device, error);
    os_unlock(&engine->opening);
    return status;
}
