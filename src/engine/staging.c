/* Staging buffers are made when first needed, on the worker that needs them, so that pinning one
 * overlaps the reads into others and its pages lie on that worker's NUMA node. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/state.h"

static void destroy_buffer(staging_buffer *self) {
    if (!self) return;
    tl_device *device = self->buffer->device;
    context_guard guard;
    if (self->on_gpu.registered && device->ops->enter(device, &guard, NULL) == TL_OK) {
        storage_deregister_gpu_buffer(&self->on_gpu);
        device->ops->leave(&guard);
    }
    device->ops->buffer_destroy(self->buffer);
    free(self);
}

static tl_status fetch_from_buffer(void *context, size_t at, size_t size, void *out, tl_error *error) {
    device_buffer *buffer = context;
    return buffer->device->ops->buffer_read(buffer, at, size, out, error);
}

static bool suits(const staging_buffer *self, const tl_device *device, bool on_device) {
    return self && self->buffer->device == device && self->buffer->on_device == on_device;
}

static void make_idle(staging *pool, staging_buffer *used) {
    if (!used) return;
    used->next = pool->idle;
    pool->idle = used;
}

/* A staging buffer that suits, and by choice the worker's own, which the caches nearest to it hold; else, if the pool
 * is full, the one that has been idle longest, to be replaced; else NULL. */
static staging_buffer *take_idle(const worker *self, const tl_device *device, bool on_device) {
    staging *pool = &self->engine->staging;
    staging_buffer **best = NULL;
    for (staging_buffer **link = &pool->idle; *link && !(best && (*best)->last_worker == self->number);
         link = &(*link)->next) {
        const bool last_resort = !(*link)->next && pool->count == pool->capacity;
        if (suits(*link, device, on_device) ? !best || (*link)->last_worker == self->number : !best && last_resort)
            best = link;
    }
    staging_buffer *found = best ? *best : NULL;
    if (found) *best = found->next;
    return found;
}

static tl_status make_buffer(worker *self, tl_device *device, bool on_device, staging_buffer **made, tl_error *error) {
    const tl_engine *engine = self->engine;
    staging_buffer *fresh = calloc(1, sizeof *fresh);
    if (!fresh) return OUT_OF_MEMORY(error);
    const double began = os_now();
    const tl_status status =
        device->ops->buffer_create(device, engine->settings.chunk_size, on_device, &fresh->buffer, error);
    if (status != TL_OK) {
        free(fresh);
        return status;
    }
    trace_add(engine->trace,
              &(trace_event){"pin", NULL, TRACE_WORKERS, self->number, began, os_now(), fresh->buffer->size});
    fresh->on_gpu = (storage_gpu_buffer){.bytes = fresh->buffer->bytes,
                                         .size = fresh->buffer->size,
                                         .fetch = fetch_from_buffer,
                                         .context = fresh->buffer};
    *made = fresh;
    return TL_OK;
}

tl_status staging_take(worker *self, tl_device *device, bool on_device, tl_error *error) {
    tl_engine *engine = self->engine;
    staging *pool = &engine->staging;
    request *job = &self->request;
    if (suits(job->staging_buffer, device, on_device)) return TL_OK;

    tl_status status = TL_OK;
    os_lock(&engine->lock);
    make_idle(pool, job->staging_buffer);
    job->staging_buffer = take_idle(self, device, on_device);
    if (!suits(job->staging_buffer, device, on_device)) {
        staging_buffer *replaced = job->staging_buffer;
        job->staging_buffer = NULL;
        if (!replaced) pool->peak = larger(pool->peak, ++pool->count);
        os_unlock(&engine->lock);
        destroy_buffer(replaced);
        status = make_buffer(self, device, on_device, &job->staging_buffer, error);
        os_lock(&engine->lock);
        if (job->staging_buffer)
            job->staging_buffer->number = pool->made++;
        else
            pool->count--;
    }
    if (job->staging_buffer) job->staging_buffer->last_worker = self->number;
    if (job->staging_buffer && job->staging_buffer->buffer->slower[0])
        transfer_warn(job->part->batch->transfer, job->staging_buffer->buffer->slower);
    os_unlock(&engine->lock);
    return status;
}

void staging_give_back(tl_engine *engine, staging_buffer *used) {
    make_idle(&engine->staging, used);
    engine->staging.reserved--;
}

void staging_leave_copying(tl_engine *engine, staging_buffer *used, batch *owner) {
    staging *pool = &engine->staging;
    used->next = NULL;
    used->batch = owner;
    owner->references++;
    *pool->copying_end = used;
    pool->copying_end = &used->next;
    used->sequence = pool->copies_started++;
}

tl_status staging_wait(const tl_engine *engine, staging_buffer *used, tl_error *error) {
    const tl_status status = used->decoding.work ? frames_finish(&used->decoding, error)
                                                 : used->buffer->device->ops->wait(used->buffer, error);
    trace_add(engine->trace,
              &(trace_event){"copy", NULL, TRACE_BUFFERS, used->number, used->copy_began, os_now(), used->bytes});
    return status;
}

void staging_reap(tl_engine *engine, staging_buffer **link) {
    staging_buffer *used = *link;
    *link = used->next;
    if (!*link) engine->staging.copying_end = link;

    /* It counts as busy, or a saturated PCIe link would draw in ever more workers and buffers. */
    engine->workers.busy++;
    os_unlock(&engine->lock);
    tl_error error;
    const tl_status status = staging_wait(engine, used, &error);
    os_lock(&engine->lock);
    engine->workers.busy--;

    batch *owner = used->batch;
    if (status == TL_OK)
        transfer_count_bytes(owner->transfer, used->bytes);
    else
        batch_fail(owner, &error);
    used->batch = NULL;
    staging_give_back(engine, used);
    batch_unref(owner);
}

void staging_destroy(staging_buffer *first) {
    while (first) {
        staging_buffer *next = first->next;
        destroy_buffer(first);
        first = next;
    }
}
