/* Staging buffers are made when first needed, on the worker that needs them, so that pinning one
 * overlaps the reads into others and its pages lie on that worker's NUMA node. */
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/state.h"

/* Each call to pin holds the driver for 0.5 ms, plus 0.02 ms a MiB. So a long load from the page cache gets its 2
 * buffers for each core in a few groups, which as many workers clear at once. */
enum { GROUPS = 4, MIN_CHUNKS_FOR_GROUPS = 64 };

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
        const bool last_resort = !(*link)->next && pool->count >= pool->capacity;
        if (suits(*link, device, on_device) ? !best || (*link)->last_worker == self->number : !best && last_resort)
            best = link;
    }
    staging_buffer *found = best ? *best : NULL;
    if (found) *best = found->next;
    return found;
}

/* A group's memory is freed only with its last buffer, so the idle ones go together. Returns the list. */
static staging_buffer *take_group(staging *pool, staging_buffer *first) {
    first->next = NULL;
    for (staging_buffer **link = &pool->idle; *link;) {
        staging_buffer *each = *link;
        if (each->group != first->group) {
            link = &each->next;
            continue;
        }
        *link = each->next;
        each->next = first->next;
        first->next = each;
        pool->count--;
    }
    return first;
}

/* Takes `buffer`, even on failure. */
static tl_status add_to_list(device_buffer *buffer, staging_buffer **list, tl_error *error) {
    staging_buffer *fresh = calloc(1, sizeof *fresh);
    if (!fresh) {
        buffer->device->ops->buffer_destroy(buffer);
        return OUT_OF_MEMORY(error);
    }
    fresh->next = *list;
    fresh->buffer = buffer;
    fresh->on_gpu = (storage_gpu_buffer){
        .bytes = buffer->bytes, .size = buffer->size, .fetch = fetch_from_buffer, .context = buffer};
    *list = fresh;
    return TL_OK;
}

/* Lists `count` new buffers; or on failure fewer. */
static tl_status make_buffers(const worker *self, tl_device *device, bool on_device, size_t count,
                              staging_buffer **list, tl_error *error) {
    const size_t size = self->engine->settings.chunk_size;
    const double began = os_now();
    device_buffer *whole, *slice;
    TRY(device->ops->buffer_create(device, count * size, on_device, &whole, error));
    trace_add(self->engine->trace,
              &(trace_event){"pin", NULL, TRACE_WORKERS, self->number, began, os_now(), count * size});
    if (count == 1) return add_to_list(whole, list, error);
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && status == TL_OK; i++)
        if ((status = device->ops->buffer_slice(whole, i * size, size, &slice, error)) == TL_OK)
            status = add_to_list(slice, list, error);
    device->ops->buffer_destroy(whole);
    return status;
}

/* How many buffers the request should make; 0 if it should wait for those that others are making. */
static size_t count_to_make(const worker *self, const tl_device *device, bool on_device) {
    const tl_engine *engine = self->engine;
    const staging *pool = &engine->staging;
    const tl_transfer *transfer = self->request.part->batch->transfer;
    const uint64_t bytes = larger(transfer->options.total_bytes, transfer->stats.bytes_queued);
    const size_t wanted = smaller(2 * (size_t)engine->settings.threads, pool->capacity * 2 / 3);
    const bool grouped = device->ops->buffer_slice && !on_device && self->request.kind == REQUEST_WARM &&
                         bytes >= MIN_CHUNKS_FOR_GROUPS * engine->settings.chunk_size;
    if (grouped && pool->count + wanted / GROUPS <= wanted) return larger(wanted / GROUPS, 1);
    return !pool->promised || (!grouped && pool->count < pool->capacity);
}

/* Gives the request one of them, and leaves the rest idle. Unlocks meanwhile. */
static tl_status replace_or_add(worker *self, tl_device *device, bool on_device, staging_buffer *replaced,
                                tl_error *error) {
    tl_engine *engine = self->engine;
    staging *pool = &engine->staging;
    const size_t count = replaced ? 1 : count_to_make(self, device, on_device);
    if (replaced)
        replaced = take_group(pool, replaced);
    else
        pool->peak = larger(pool->peak, pool->count += count);
    pool->promised += count - 1;
    os_unlock(&engine->lock);
    staging_destroy(replaced);
    staging_buffer *made = NULL;
    const tl_status status = make_buffers(self, device, on_device, count, &made, error);
    os_lock(&engine->lock);

    pool->promised -= count - 1;
    pool->count -= count;
    for (const unsigned group = pool->made; made; pool->count++) {
        staging_buffer *each = made;
        made = each->next;
        each->number = pool->made++;
        each->group = group;
        make_idle(pool, self->request.staging_buffer);
        self->request.staging_buffer = each;
    }
    os_broadcast(&pool->pinned);
    return self->request.staging_buffer ? TL_OK : status;
}

tl_status staging_take(worker *self, tl_device *device, bool on_device, tl_error *error) {
    tl_engine *engine = self->engine;
    staging *pool = &engine->staging;
    request *job = &self->request;
    if (suits(job->staging_buffer, device, on_device)) return TL_OK;

    os_lock(&engine->lock);
    make_idle(pool, job->staging_buffer);
    job->staging_buffer = NULL;
    staging_buffer *found;
    while (!(found = take_idle(self, device, on_device)) && !count_to_make(self, device, on_device))
        os_wait(&pool->pinned, &engine->lock);
    const bool suitable = suits(found, device, on_device);
    if (suitable) job->staging_buffer = found;
    const tl_status status = suitable ? TL_OK : replace_or_add(self, device, on_device, found, error);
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
