#include "stream/pools.h"

#include "base/arithmetic.h"
#include "device/fence_set.h"
#include "stream/copies.h"
#include "stream/tables.h"

/* Slabs are small enough to follow a budget closely, and large enough for pinning to be quick. */
static const uint64_t MAX_SLAB_BYTES = 64 * MIB;
enum { MIN_SLABS = 256 };

/* Tables count as sparse until they have been used whole so often, since a prompt comes before the first token. */
enum { TRIAL_PASSES = 3 };

part_pool *pool_after(const residency *self, const part_pool *pool) {
    if (pool && pool->next) return pool->next;
    const stream_model *model = pool ? pool->model->next : self->models;
    while (model && !model->pools) model = model->next;
    return model ? model->pools : NULL;
}

part_pool *pool_for(stream_model *model, uint64_t cell_bytes, size_t parts, bool is_lookup) {
    for (part_pool *next = model->pools; next; next = next->next)
        if (next->cell_bytes == cell_bytes && next->is_lookup == is_lookup && next->has_single_parts == (parts == 1) &&
            next->part_count + parts <= MAX_CACHED_PARTS)
            return next;
    part_pool *pool = arena_allocate(&model->memory, 1, sizeof *pool);
    if (!pool) return NULL;
    *pool = (part_pool){.next = model->pools,
                        .model = model,
                        .is_lookup = is_lookup,
                        .has_single_parts = parts == 1,
                        .cell_bytes = cell_bytes};
    return model->pools = pool;
}

static size_t all_slabs(const part_pool *pool) {
    return (pool->part_count + pool->slab_cells - 1) / pool->slab_cells;
}

static uint32_t cells_in(const part_pool *pool, size_t slabs) {
    return (uint32_t)smaller((uint64_t)slabs * pool->slab_cells, pool->part_count);
}

static uint64_t slab_bytes(const part_pool *pool, size_t number) {
    return (cells_in(pool, number + 1) - cells_in(pool, number)) * pool->cell_bytes;
}

bool pool_allocate(part_pool *pool) {
    arena *memory = &pool->model->memory;
    pool->slab_cells = (uint32_t)larger(smaller(MAX_SLAB_BYTES / pool->cell_bytes, pool->part_count / MIN_SLABS), 1);
    pool->slabs = arena_allocate(memory, all_slabs(pool), sizeof *pool->slabs);
    return pool->slabs && part_cache_init(&pool->caches[IN_DEVICE], pool->part_count, memory) &&
           part_cache_init(&pool->caches[IN_RAM], pool->part_count, memory);
}

/* A lookup has no slot, so one that is often needed whole is better off as an ordinary block. */
bool pool_is_sparse(const part_pool *pool) {
    if (!pool->has_single_parts && pool->whole_uses < TRIAL_PASSES * pool->table_count) return true;
    return pool->sparse_uses > (pool->is_lookup ? 4 * pool->whole_uses : 0);
}

bool pool_prefers_routing(const residency *self, const part_pool *pool) {
    const bool is_tight = self->budget.vram < pool->model->needs.min_budget + pool->largest_table;
    return pool_is_sparse(pool) || (is_tight && !pool->is_lookup && !pool->has_single_parts && pool->is_nested);
}

tl_status pools_finish_copies(residency *self, tl_error *error) {
    const device_ops *ops = self->device->ops;
    if (self->parts_queued && ops->stream_wait) TRY(ops->stream_wait(self->device, self->parts_stream, error));
    self->parts_queued = false;
    return TL_OK;
}

tl_status pools_follow_stream(residency *self, void *stream, tl_error *error) {
    if (stream != self->parts_stream) TRY(pools_finish_copies(self, error));
    self->parts_stream = stream;
    self->parts_queued = true;
    return TL_OK;
}

void pool_cancel_fetches(residency *self, part_pool *pool) {
    while (pool->fetching) {
        stream_block *block = pool->fetching;
        pool->fetching = block->table->next_fetching;
        block->table->is_fetching = false;
        if (block_is_fetching(block)) residency_evict(self, block);
    }
}

static void free_slab(residency *self, part_pool *pool, cache_level level) {
    const size_t number = --pool->slab_count[level];
    slab *last = &pool->slabs[number];
    part_cache_resize(&pool->caches[level], (uint32_t)smaller(pool->caches[level].cell_count, cells_in(pool, number)));
    if (level == IN_DEVICE) {
        residency_free(self, &last->on_device);
        return;
    }
    pool_cancel_fetches(self, pool);
    (void)pools_finish_copies(self, NULL);
    self->used.ram -= last->ram->size;
    pinned_release(last->ram);
    last->ram = NULL;
}

bool pools_free_slab(residency *self, cache_level level, bool even_planned) {
    EACH_POOL (next, self) {
        if (next->slab_count[level] <= (even_planned ? 0 : next->max_slabs[level])) continue;
        free_slab(self, next, level);
        return true;
    }
    return false;
}

void pool_empty(residency *self, part_pool *pool) {
    for (cache_level level = IN_DEVICE; level < CACHE_LEVELS; level++)
        while (pool->slab_count[level]) free_slab(self, pool, level);
}

/* Experts take their shares first, if they fit whole: few of an embedding's rows are ever in use. */
static void share(residency *self, cache_level level, uint64_t budget) {
    uint64_t experts = 0, lookups = 0;
    EACH_POOL (next, self)
        if (next->routed) *(next->is_lookup ? &lookups : &experts) += next->part_count * next->cell_bytes;
    EACH_POOL (next, self) {
        next->max_slabs[level] = 0;
        if (!next->routed) continue;
        const double part = budget < experts  ? (double)budget / (double)(experts + lookups)
                            : next->is_lookup ? (double)(budget - experts) / (double)lookups
                                              : 1;
        next->max_slabs[level] = part >= 1 ? all_slabs(next) : (size_t)(part * next->part_count) / next->slab_cells;
    }
}

void pools_set_budget(residency *self, tl_budget budget) {
    share(self, IN_DEVICE, budget.vram);
    share(self, IN_RAM, self->device->ops->copy_pinned ? budget.ram : 0);
}

void pool_pin(residency *self, part_pool *pool) {
    size_t *count = &pool->slab_count[IN_RAM];
    const part_cache *cache = &pool->caches[IN_RAM];
    while (*count < pool->max_slabs[IN_RAM]) {
        if (pool->is_lookup && (cache->cell_count < cells_in(pool, *count) || !part_cache_is_full(cache))) return;
        const uint64_t size = slab_bytes(pool, *count);
        copies_evict_ram(self, self->budget.ram - smaller(size, self->budget.ram), false);
        pinned_block *ram = self->used.ram + size <= self->budget.ram ? pinned_request(self->device, size) : NULL;
        if (!ram) break;
        self->used.ram += size;
        pool->slabs[(*count)++].ram = ram;
    }
    pool->max_slabs[IN_RAM] = smaller(pool->max_slabs[IN_RAM], *count);
}

static bool take_pinned_slab(residency *self, const part_pool *pool, size_t number) {
    if (number == pool->slab_count[IN_RAM]) return false;
    const pinned_block *ram = pool->slabs[number].ram;
    if (ram->failed)
        (void)text_list_warn(&self->warnings, NULL, "fewer experts stay in RAM, since %s", ram->failure.message);
    const storage_file *file = ram->file;
    if (file && file->pinned->slower[0]) (void)text_list_warn(&self->warnings, NULL, "%s", file->pinned->slower);
    return file;
}

/* The allocator may hand out memory that work on its stream still uses. */
static bool take_device_slab(residency *self, part_pool *pool, size_t number) {
    stream_slot *slot = &pool->slabs[number].on_device;
    if (number >= pool->max_slabs[IN_DEVICE]) return false;
    if (residency_allocate(self, slot, slab_bytes(pool, number)) &&
        (slot->memory.stream == self->parts_stream ||
         device_wait_for_stream(self->device, slot->memory.stream, NULL) == TL_OK)) {
        pool->slab_count[IN_DEVICE]++;
        return true;
    }
    residency_free(self, slot);
    pool->max_slabs[IN_DEVICE] = number;
    return false;
}

bool pool_has_room(residency *self, part_pool *pool, cache_level level) {
    part_cache *cache = &pool->caches[level];
    if (!part_cache_is_full(cache)) return true;
    if (cache->cell_count == pool->part_count) return false;
    const size_t number = cache->cell_count / pool->slab_cells;
    if (!(level == IN_RAM ? take_pinned_slab(self, pool, number) : take_device_slab(self, pool, number))) return false;
    part_cache_resize(cache, cells_in(pool, number + 1));
    return true;
}

const slab *pool_cell(const part_pool *pool, uint32_t cell, uint64_t *offset) {
    *offset = cell % pool->slab_cells * pool->cell_bytes;
    return &pool->slabs[cell / pool->slab_cells];
}

uint64_t pools_pinned_bytes(const residency *self) {
    uint64_t bytes = 0;
    EACH_POOL (next, self)
        for (size_t i = 0; i < next->slab_count[IN_RAM]; i++)
            bytes += next->slabs[i].ram->file ? next->slabs[i].ram->size : 0;
    return bytes;
}
