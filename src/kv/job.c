/* A job's public functions. All but kv_job_complete run on the caller's thread. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/options.h"
#include "kv/store.h"

/* Unfinished keys of one kind, beyond which the next job is busy. */
enum { MAX_OPEN_KEYS = 1 << 18 };

static tl_status name_key(const tl_kv *store, tl_kv_key key, kv_name *name, tl_error *error) {
    if (key.size && !key.bytes) return FAIL(error, TL_ERROR_ARGUMENT, "its key is NULL");
    *name = kv_name_of(&store->name_space, key);
    return TL_OK;
}

/* Recorded now, since the caller may go on to queue more work, or to capture a graph. */
static tl_status add_fence(tl_kv_job *self, const tl_memory *memory, tl_error *error) {
    tl_device *device = memory->device;
    if (device->engine != self->store->engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "%s was opened on another engine", device->label);
    return fence_set_add(&self->fences, device, memory->stream, error);
}

static bool same_shape(const tl_kv_block *a, const tl_kv_block *b) {
    return a->parts == b->parts && a->part_count == b->part_count && !a->pages == !b->pages &&
           a->page_count == b->page_count;
}

static tl_status read_block(kv_item *item, const tl_kv_block *block, uint64_t dtypes, tl_error *error) {
    tl_kv_job *job = item->job;
    TRY(name_key(job->store, block->key, &item->name, error));
    if (item > job->items && same_shape(block, block - 1) && item[-1].shape->header.dtypes == dtypes) {
        item->shape = item[-1].shape;
    } else {
        kv_shape *shape;
        TRY(kv_shape_read(block, dtypes, &job->memory, &shape, error));
        TRY(add_fence(job, &block->parts->memory, error));
        const bool compressible = kv_shape_is_compressible(shape);
        const bool needs_kernels = compressible || (job->kind == KV_GET && io_is_on_device(job->store->options.io));
        if (needs_kernels && kv_load_kernels(job->store, block->parts->memory.device) && compressible)
            kv_shape_compress(shape);
        item->shape = shape;
    }
    if (!block->pages) return TL_OK;
    if (!(item->pages = calloc(block->page_count, sizeof *item->pages))) return OUT_OF_MEMORY(error);
    memcpy(item->pages, block->pages, block->page_count * sizeof *item->pages);
    return TL_OK;
}

static tl_status read_options(tl_kv_job *self, const tl_kv_job_options *given, const uint64_t **dtypes,
                              tl_error *error) {
    tl_kv_job_options options;
    TRY(options_read(&options, sizeof options, given, "tl_kv_job_options", error));
    if (!(options.timeout >= 0)) return FAIL(error, TL_ERROR_ARGUMENT, "a job's timeout cannot be negative");
    self->timeout = options.timeout > 0 ? options.timeout : self->store->options.timeout;
    *dtypes = options.dtypes;
    self->prefix = options.prefix && self->kind == KV_LOOKUP;
    if (options.parent.bytes && self->kind == KV_PUT)
        self->parent = kv_name_of(&self->store->name_space, options.parent);
    return TL_OK;
}

/* One of `blocks` and `keys` is given. */
static tl_status read_items(tl_kv_job *self, const tl_kv_block *blocks, const uint64_t *dtypes, const tl_kv_key *keys,
                            tl_error *error) {
    if (self->count && !blocks && !keys) return FAIL(error, TL_ERROR_ARGUMENT, "the array of keys or blocks is NULL");
    if (!(self->items = calloc(larger(self->count, 1), sizeof *self->items))) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < self->count; i++) {
        kv_item *item = &self->items[i];
        *item = (kv_item){.job = self, .result = TL_KV_PENDING};
        const tl_status status = blocks ? read_block(item, &blocks[i], dtypes ? dtypes[i] : 0, error)
                                        : name_key(self->store, keys[i], &item->name, error);
        if (status == TL_OK) continue;
        error_prefix(error, "cannot use block %zu: ", i);
        return status;
    }
    return blocks && self->count ? kv_pin_ram(self->store, blocks->parts->memory.device, error) : TL_OK;
}

/* An empty queue takes a block of any size. */
static void admit(tl_kv *store, tl_kv_job *self) {
    kv_counts *counts = &store->stats.counts[self->kind];
    for (; self->admitted < self->count && counts->open_keys < MAX_OPEN_KEYS; self->admitted++) {
        const kv_shape *shape = self->items[self->admitted].shape;
        const uint64_t size = shape ? shape->bytes : 0, queued = store->stats.queued_bytes + self->bytes;
        if (self->kind == KV_PUT && queued && queued + size > store->options.queue) break;
        self->bytes += size;
    }
    for (size_t i = self->admitted; i < self->count; i++) {
        self->items[i].result = TL_KV_BUSY;
        self->items[i].state = KV_ITEM_DONE;
    }
    self->unfinished = self->first_miss = self->admitted;
    if (self->kind == KV_PUT) store->stats.queued_bytes += self->bytes;
    counts->open_keys += self->admitted;
    self->began = kv_now(store);
    if (!counts->open_jobs++) counts->busy_since = self->began;
    kv_insert_before(&store->loop.new_jobs, &self->link);
    kv_loop_wake(store);
}

static void release(tl_kv_job *self) {
    fence_set_release(&self->fences);
    if (self->has_event) os_event_destroy(&self->event);
    os_condition_destroy(&self->changed);
    arena_release(&self->memory);
    for (size_t i = 0; self->items && i < self->count; i++) free(self->items[i].pages);
    free(self->items);
    free(self);
}

static tl_status submit(tl_kv *store, kv_kind kind, const tl_kv_block *blocks, const tl_kv_key *keys, size_t count,
                        const tl_kv_job_options *options, tl_kv_job **job, tl_error *error) {
    TRY(engine_check(store->engine, error));
    tl_kv_job *self = malloc(sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    *self = (tl_kv_job){.store = store, .kind = kind, .count = count};
    os_condition_init(&self->changed);
    const uint64_t *dtypes = NULL;
    tl_status status = read_options(self, options, &dtypes, error);
    if (status == TL_OK) status = read_items(self, blocks, dtypes, keys, error);
    if (status != TL_OK) {
        release(self);
        return status;
    }
    self->stream_was_busy = self->fences.waiting;
    os_lock(&store->lock);
    admit(store, self);
    os_unlock(&store->lock);
    *job = self;
    return TL_OK;
}

tl_status tl_kv_put(tl_kv *store, const tl_kv_block *blocks, size_t count, const tl_kv_job_options *options,
                    tl_kv_job **job, tl_error *error) {
    return submit(store, KV_PUT, blocks, NULL, count, options, job, error);
}

tl_status tl_kv_get(tl_kv *store, const tl_kv_block *blocks, size_t count, const tl_kv_job_options *options,
                    tl_kv_job **job, tl_error *error) {
    return submit(store, KV_GET, blocks, NULL, count, options, job, error);
}

tl_status tl_kv_lookup(tl_kv *store, const tl_kv_key *keys, size_t count, const tl_kv_job_options *options,
                       tl_kv_job **job, tl_error *error) {
    return submit(store, KV_LOOKUP, NULL, keys, count, options, job, error);
}

/* Keys are looked up in parallel, so in a prefix a result stands only if all earlier keys were found. */
static tl_kv_result result_after(const kv_item *item, uint32_t layer, tl_kv_result before) {
    if (item->job->prefix && before != TL_KV_OK) return before == TL_KV_PENDING ? before : TL_KV_SKIPPED;
    return item->result == TL_KV_PENDING && item->layers_ready > layer ? TL_KV_OK : item->result;
}

void kv_job_complete(tl_kv_job *job) {
    tl_kv *store = job->store;
    kv_counts *counts = &store->stats.counts[job->kind];
    os_lock(&store->lock);
    tl_kv_result result = TL_KV_OK;
    for (size_t i = 0; i < job->count; i++)
        counts->results[result = result_after(&job->items[i], UINT32_MAX, result)]++;
    counts->bytes += job->moved_bytes;
    store->stats.totals.ram_hits += job->ram_hits;
    const double now = kv_now(store);
    counts->jobs++;
    counts->seconds += now - job->began;
    counts->busy_seconds += now - counts->busy_since;
    counts->busy_since = now;
    counts->open_jobs--;
    counts->open_keys -= job->admitted;
    if (job->kind == KV_PUT) store->stats.queued_bytes -= job->bytes;

    job->ended = true;
    if (job->has_event) os_event_set(&job->event);
    os_broadcast(&job->changed);
    os_unlock(&store->lock);
}

/* `checked` counts the items already known to be ready. */
static bool has_layer(const tl_kv_job *self, uint32_t layer, size_t *checked) {
    if (self->ended || layer == UINT32_MAX) return self->ended;
    while (*checked < self->count && result_after(&self->items[*checked], layer, TL_KV_OK) != TL_KV_PENDING) ++*checked;
    return *checked == self->count;
}

static tl_status wait_for(tl_kv_job *self, uint32_t layer, double seconds, tl_kv_result *results, tl_error *error) {
    tl_kv *store = self->store;
    TRY(engine_check(store->engine, error));
    const double deadline = seconds < 0 ? INFINITY : os_now() + seconds;
    size_t checked = 0;
    bool ready;
    os_lock(&store->lock);
    self->layer_waiters += layer != UINT32_MAX;
    while (!(ready = has_layer(self, layer, &checked)) && os_now() < deadline)
        os_wait_until(&self->changed, &store->lock, deadline);
    self->layer_waiters -= layer != UINT32_MAX;
    for (size_t i = 0; results && i < self->count; i++)
        results[i] = result_after(&self->items[i], layer, i ? results[i - 1] : TL_KV_OK);
    os_unlock(&store->lock);
    return ready ? TL_OK : TL_PENDING;
}

tl_status tl_kv_job_wait(tl_kv_job *job, double seconds, tl_kv_result *results, tl_error *error) {
    return wait_for(job, UINT32_MAX, seconds, results, error);
}

tl_status tl_kv_job_wait_layer(tl_kv_job *job, uint32_t layer, double seconds, tl_kv_result *results, tl_error *error) {
    if (job->kind != KV_GET) return FAIL(error, TL_ERROR_ARGUMENT, "only a get has layers to wait for");
    return wait_for(job, layer, seconds, results, error);
}

tl_status tl_kv_job_descriptor(tl_kv_job *job, intptr_t *descriptor, tl_error *error) {
    tl_kv *store = job->store;
    TRY(engine_check(store->engine, error));
    os_lock(&store->lock);
    const tl_status status = job->has_event ? TL_OK : os_event_create(&job->event, error);
    if (status == TL_OK && !job->has_event && job->ended) os_event_set(&job->event);
    job->has_event = status == TL_OK;
    *descriptor = job->event.readable;
    os_unlock(&store->lock);
    return status;
}

void tl_kv_job_cancel(tl_kv_job *job) {
    tl_kv *store = job->store;
    if (engine_check(store->engine, NULL) != TL_OK) return;
    atomic_store(&job->cancelled, true);
    os_lock(&store->lock);
    if (!job->ended) kv_loop_wake(store);
    os_unlock(&store->lock);
}

void tl_kv_job_destroy(tl_kv_job *job) {
    if (!job) return;
    tl_kv_job_cancel(job);
    if (tl_kv_job_wait(job, TL_FOREVER, NULL, NULL) == TL_OK) release(job);
}
