#include <math.h>
#include <stdlib.h>

#include "base/arithmetic.h"
#include "engine/state.h"

static void free_buffer(void *context) {
    device_buffer *buffer = context;
    buffer->device->ops->buffer_destroy(buffer);
}

tl_status pinned_allocate(tl_device *device, uint64_t size, storage_file **file, tl_error *error) {
    TRY(engine_check(device->engine, error));
    tl_device *owner = device->ops->copy_pinned ? device : device->engine->host;
    device_buffer *buffer;
    TRY(owner->ops->buffer_create(owner, size, false, &buffer, error));
    const tl_status status = storage_own_memory(buffer->bytes, size, free_buffer, buffer, file, error);
    if (status != TL_OK)
        free_buffer(buffer);
    else if (owner->ops->copy_pinned)
        (*file)->pinned = buffer;
    return status;
}

static void *pin_until_stopped(void *argument) {
    tl_engine *engine = argument;
    pinned_pool *pool = &engine->pinned;
    os_lock(&engine->lock);
    helper *self = &pool->threads[pool->named++];
    while (!self->stopping) {
        self->called = false;
        pinned_block *block = pool->queue;
        if (!block) {
            helper_sleep(engine, self, INFINITY);
            continue;
        }
        pool->queue = block->next;
        block->pinning = true;
        os_unlock(&engine->lock);
        os_thread_move_to_node(block->device->numa_node, 1);
        storage_file *file;
        if (pinned_allocate(block->device, block->size, &file, &block->failure) == TL_OK)
            block->file = file;
        else
            block->failed = true;
        os_lock(&engine->lock);
        block->pinning = false;
        os_broadcast(&pool->advanced);
    }
    os_unlock(&engine->lock);
    return NULL;
}

/* The link that points to `block`, or the end of the queue. */
static pinned_block **find_link(pinned_pool *pool, const pinned_block *block) {
    pinned_block **link = &pool->queue;
    while (*link && *link != block) link = &(*link)->next;
    return link;
}

pinned_block *pinned_request(tl_device *device, uint64_t size) {
    tl_engine *engine = device->engine;
    pinned_pool *pool = &engine->pinned;
    pinned_block *block = calloc(1, sizeof *block);
    if (!block) return NULL;
    block->device = device;
    block->size = size;
    os_lock(&engine->lock);
    const size_t wanted = pool->queue ? clamped(engine->settings.threads / 3, 1, MAX_PINNERS) : 1;
    tl_status status = TL_OK;
    for (size_t i = 0; i < wanted && status == TL_OK; i++)
        status = helper_start(engine, &pool->threads[i], "tensorlift-pin", pin_until_stopped, &block->failure);
    block->failed = !pool->threads[0].started;
    if (!block->failed) *find_link(pool, NULL) = block;
    for (size_t i = 0; i < MAX_PINNERS; i++) helper_call(&pool->threads[i]);
    os_unlock(&engine->lock);
    return block;
}

/* All are told first, since a thread's place in the array need not be the one that holds its handle. */
void pinned_stop(tl_engine *engine) {
    helper *threads = engine->pinned.threads;
    for (size_t i = 0; i < MAX_PINNERS; i++) {
        threads[i].stopping = true;
        helper_call(&threads[i]);
    }
    for (size_t i = 0; i < MAX_PINNERS; i++) helper_stop(engine, &threads[i]);
}

void pinned_wait(pinned_block *block) {
    tl_engine *engine = block->device->engine;
    os_lock(&engine->lock);
    while (!block->file && !block->failed) os_wait(&engine->pinned.advanced, &engine->lock);
    os_unlock(&engine->lock);
}

void pinned_release(pinned_block *block) {
    tl_engine *engine = block->device->engine;
    pinned_pool *pool = &engine->pinned;
    os_lock(&engine->lock);
    while (block->pinning) os_wait(&pool->advanced, &engine->lock);
    pinned_block **link = find_link(pool, block);
    if (*link) *link = block->next;
    os_unlock(&engine->lock);
    storage_release(block->file);
    free(block);
}
