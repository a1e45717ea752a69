#include "stream/tables.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "checkpoint/checkpoint.h"
#include "device/fence_set.h"
#include "engine/engine.h"
#include "os/thread.h"

/* More rows than this come from storage alone: the engine reads them in less time than queueing a copy for each. */
enum { MAX_CACHED_ROWS = 512 };

static size_t part_of(const stream_table *table, size_t target) {
    return table->target_parts ? table->target_parts[target] : TL_PARTS_CUT;
}

static size_t group_of(const stream_table *table, size_t target) {
    return part_of(table, target) >= TL_PARTS_SHARED ? 0 : part_of(table, target) + 1;
}

static const tl_tensor *tensor_of(const stream_block *block, const tl_target *target) {
    return tl_checkpoint_describe(block->model->checkpoint)->tensors[target->tensor];
}

static bool is_cut(const stream_table *table, size_t target) {
    return part_of(table, target) == TL_PARTS_CUT && table->parts > 1;
}

/* A part has pieces, which lie end to end in a cell: one of each common target, and then its own targets. */
static size_t count_pieces(const stream_table *table, size_t part) {
    return table->ends[0] + (table->has_own_targets ? table->ends[part + 1] - table->ends[part] : 0);
}

typedef struct piece {
    size_t target;
    uint64_t offset, bytes; /* in the slot */
} piece;

static piece piece_at(const stream_block *block, size_t part, size_t index) {
    const stream_table *table = block->table;
    const size_t number = table->order[index < table->ends[0] ? index : table->ends[part] + index - table->ends[0]];
    const tl_target *target = &block->targets[number];
    if (!is_cut(table, number)) return (piece){number, target->memory.offset, target->bytes};
    const uint64_t bytes = target->bytes / table->parts;
    return (piece){number, target->memory.offset + part * bytes, bytes};
}

/* `slice` has room for the tensor's rank. */
static tl_target target_of(const stream_block *block, size_t part, piece wanted, tl_range *slice) {
    tl_target target = block->targets[wanted.target];
    target.bytes = wanted.bytes;
    if (!is_cut(block->table, wanted.target)) return target;
    const tl_tensor *tensor = tensor_of(block, &target);
    for (uint32_t i = 0; i < tensor->rank; i++) slice[i] = (tl_range){0, tensor->shape[i], 1};
    const uint64_t rows = tensor->shape[0] / block->table->parts;
    slice[0] = (tl_range){part * rows, (part + 1) * rows, 1};
    target.slice = slice;
    return target;
}

static tl_status check_target(const stream_block *block, size_t number, tl_error *error) {
    const stream_table *table = block->table;
    const tl_tensor *tensor = tensor_of(block, &block->targets[number]);
    if (group_of(table, number) > table->parts)
        return FAIL(error, TL_ERROR_ARGUMENT, "a target of \"%s\" is for part %zu, and there are %zu", block->name,
                    part_of(table, number), table->parts);
    if (is_cut(table, number) && (block->targets[number].slice || !tensor->rank || tensor->shape[0] % table->parts))
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" cannot be cut into the %zu parts of \"%s\"", tensor->name,
                    table->parts, block->name);
    return TL_OK;
}

/* A counting sort. */
static bool sort_targets(stream_block *block) {
    stream_table *table = block->table;
    for (size_t i = 0; i < block->target_count; i++) table->has_own_targets |= group_of(table, i) > 0;
    const size_t groups = table->has_own_targets ? table->parts + 1 : 1;
    table->order = arena_allocate(&block->model->memory, block->target_count + 1, sizeof *table->order);
    table->ends = arena_allocate(&block->model->memory, groups + 1, sizeof *table->ends);
    if (!table->order || !table->ends) return false;
    for (size_t i = 0; i < block->target_count; i++) table->ends[group_of(table, i) + 1]++;
    for (size_t i = 1; i < groups; i++) table->ends[i] += table->ends[i - 1];
    for (size_t i = 0; i < block->target_count; i++) table->order[table->ends[group_of(table, i)]++] = i;
    return true;
}

static uint64_t part_bytes(const stream_block *block, size_t part) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count_pieces(block->table, part); i++) bytes += piece_at(block, part, i).bytes;
    return bytes;
}

static tl_status join_pool(stream_block *block, bool is_lookup, tl_error *error) {
    stream_table *table = block->table;
    const uint64_t bytes = part_bytes(block, 0);
    for (size_t i = 1; i < table->parts && table->has_own_targets; i++)
        if (part_bytes(block, i) != bytes)
            return FAIL(error, TL_ERROR_ARGUMENT, "parts 0 and %zu of \"%s\" differ in size", i, block->name);
    part_pool *pool = table->pool = pool_for(block->model, larger(bytes, 1), table->parts, is_lookup);
    if (!pool) return OUT_OF_MEMORY(error);
    table->first_part = pool->part_count;
    table->before = pool->last_table;
    if (table->before) table->before->table->after = block;
    pool->last_table = block;
    pool->part_count += (uint32_t)table->parts;
    pool->table_count++;
    pool->is_nested |= block->plan.depth > 0;
    pool->bytes += block->plan.bytes;
    pool->largest_table = larger(pool->largest_table, block->plan.bytes);
    return TL_OK;
}

tl_status table_create(stream_block *block, const tl_block *given, tl_error *error) {
    arena *memory = &block->model->memory;
    if (given->parts > MAX_CACHED_PARTS)
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" has more than %d parts", block->name, MAX_CACHED_PARTS);
    stream_table *table = block->table = arena_allocate(memory, 1, sizeof *table);
    size_t *owners = arena_allocate(memory, block->target_count + 1, sizeof *owners);
    if (!table || !owners) return OUT_OF_MEMORY(error);
    table->parts = given->parts;
    if (given->target_parts)
        table->target_parts = memcpy(owners, given->target_parts, block->target_count * sizeof *owners);
    for (size_t i = 0; i < block->target_count; i++) TRY(check_target(block, i, error));
    return sort_targets(block) ? join_pool(block, given->is_lookup, error) : OUT_OF_MEMORY(error);
}

tl_status table_check_parts(const stream_block *block, const part_list *parts, tl_error *error) {
    if (!block->table) return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" has no parts", block->name);
    if (parts->count && !parts->numbers) return FAIL(error, TL_ERROR_ARGUMENT, "the list of parts is NULL");
    for (size_t i = 0; i < parts->count; i++)
        if (parts->numbers[i] >= block->table->parts || (i && parts->numbers[i] <= parts->numbers[i - 1]))
            return FAIL(error, TL_ERROR_ARGUMENT, "parts of \"%s\" must ascend and be below %zu, unlike %zu",
                        block->name, block->table->parts, parts->numbers[i]);
    return TL_OK;
}

/* One call's moves between some memory and the places where its parts are. */
typedef struct gather {
    residency *residency;
    stream_block *block;
    part_list parts;
    tl_memory memory;
    bool packed;     /* parts lie one after another, and not as in a slot */
    bool uncached;   /* all come from storage */
    bool ram_by_dma; /* the engine brings those in RAM, beside the caller's stream */
    bool out_of_memory;

    stream_copy *copies;
    size_t copy_count, copy_capacity;
    extent *extents;
    size_t extent_count, extent_capacity;
    tl_target *targets;
    size_t target_count, target_capacity;
    arena slices;
    uint64_t found[CACHE_LEVELS + 1]; /* parts at each level, and then in storage */
} gather;

static size_t part_number(const gather *self, size_t index) {
    return self->parts.numbers ? self->parts.numbers[index] : index;
}

static uint32_t cell_of(const gather *self, cache_level level, size_t index) {
    const stream_table *table = self->block->table;
    return part_cache_find(&table->pool->caches[level], table->first_part + (uint32_t)part_number(self, index));
}

static uint8_t *address_of(tl_memory memory) {
    return (uint8_t *)memory.base + memory.offset;
}

static void add_copy(gather *self, stream_copy copy, bool may_join) {
    stream_copy *last = may_join ? &self->copies[self->copy_count - 1] : NULL;
    if (last && last->to + last->size == copy.to && last->from + last->size == copy.from)
        last->size += copy.size;
    else if (ARRAY_RESERVE(self->copies, self->copy_capacity, self->copy_count + 1))
        self->copies[self->copy_count++] = copy;
    else
        self->out_of_memory = true;
}

static void add_extent(gather *self, extent added) {
    if (ARRAY_RESERVE(self->extents, self->extent_capacity, self->extent_count + 1))
        self->extents[self->extent_count++] = added;
    else
        self->out_of_memory = true;
}

static void add_target(gather *self, size_t part, piece wanted, tl_memory memory) {
    const uint32_t rank = tensor_of(self->block, &self->block->targets[wanted.target])->rank;
    tl_range *slice = arena_allocate(&self->slices, rank + 1, sizeof *slice);
    self->out_of_memory |= !slice || !ARRAY_RESERVE(self->targets, self->target_capacity, self->target_count + 1);
    if (self->out_of_memory) return;
    self->targets[self->target_count] = target_of(self->block, part, wanted, slice);
    self->targets[self->target_count++].memory = memory;
}

/* Lists a part's moves from a level, where CACHE_LEVELS is storage; or with `to_cache`, to its cell there. */
static void add_part(gather *self, size_t index, cache_level level, bool to_cache) {
    const stream_table *table = self->block->table;
    const size_t part = part_number(self, index), first_copy = self->copy_count;
    uint64_t cell = 0, within = 0;
    const slab *in = level < CACHE_LEVELS ? pool_cell(table->pool, cell_of(self, level, index), &cell) : NULL;
    for (size_t i = 0; i < count_pieces(table, part); i++) {
        const piece next = piece_at(self->block, part, i);
        const uint64_t at = cell + within;
        tl_memory memory = self->memory;
        memory.offset += self->packed ? index * table->pool->cell_bytes + within : next.offset;
        within += next.bytes;
        const bool is_there = index && !self->packed && !to_cache && part_of(table, next.target) == TL_PARTS_SHARED;
        if (is_there || !next.bytes) continue;
        if (!in) {
            add_target(self, part, next, memory);
        } else if (level == IN_RAM && self->ram_by_dma && !to_cache) {
            add_extent(self, (extent){.file = in->ram->file, .offset = at, .size = next.bytes, .memory = memory});
        } else {
            uint8_t *cached = (level == IN_RAM ? in->ram->file->pinned->bytes : address_of(in->on_device.memory)) + at;
            const stream_copy copy = {level == IN_DEVICE ? COPY_WITHIN_DEVICE
                                      : to_cache         ? COPY_TO_HOST
                                                         : COPY_TO_DEVICE,
                                      to_cache ? cached : address_of(memory), to_cache ? address_of(memory) : cached,
                                      next.bytes};
            add_copy(self, copy, self->copy_count > first_copy);
        }
    }
}

static tl_status find_parts(gather *self, tl_error *error) {
    for (size_t i = 0; i < self->parts.count; i++) {
        cache_level level = self->uncached ? CACHE_LEVELS : IN_DEVICE;
        while (level < CACHE_LEVELS && cell_of(self, level, i) == NO_CELL) level++;
        add_part(self, i, level, false);
        self->found[level]++;
    }
    if (self->out_of_memory) return OUT_OF_MEMORY(error);
    self->residency->bytes_from_ram += self->found[IN_RAM] * self->block->table->pool->cell_bytes;
    self->residency->bytes_from_storage += self->found[CACHE_LEVELS] * self->block->table->pool->cell_bytes;
    return TL_OK;
}

static tl_status queue_copies(gather *self, tl_error *error) {
    tl_device *device = self->residency->device;
    const size_t count = self->copy_count;
    self->copy_count = 0;
    if (self->out_of_memory) return OUT_OF_MEMORY(error);
    if (!count) return TL_OK;
    TRY(pools_follow_stream(self->residency, self->memory.stream, error));
    return device->ops->copy_on_stream(device, self->memory.stream, self->copies, count, error);
}

static void gather_release(gather *self) {
    free(self->copies);
    free(self->extents);
    free(self->targets);
    arena_release(&self->slices);
}

/* What the engine brings is one transfer, whose batches wait for the work on the memory's stream. */
static tl_status start_transfer(gather *self, tl_priority priority, tl_transfer **transfer, tl_error *error) {
    const stream_model *model = self->block->model;
    const tl_transfer_options options = {
        .size = sizeof options, .io = self->residency->io, .priority = priority, .total_bytes = model->stored_bytes};
    TRY(tl_transfer_create(self->residency->device->engine, &options, transfer, error));
    transfer_expect_repeat(*transfer);
    if (self->target_count) TRY(tl_load(*transfer, model->checkpoint, self->targets, self->target_count, error));
    if (!self->extent_count) return TL_OK;
    extent *extents = self->extents;
    self->extents = NULL;
    return transfer_add(*transfer, IO_READ, extents, self->extent_count, error);
}

/* Storage goes first, since its batch would wait for the copies. */
static tl_status fetch_parts(gather *self, tl_error *error) {
    tl_transfer *transfer = NULL;
    tl_status status = find_parts(self, error);
    if (status == TL_OK && self->target_count) status = start_transfer(self, TL_PRIORITY_URGENT, &transfer, error);
    if (status == TL_OK) status = queue_copies(self, error);
    if (status == TL_OK && transfer) {
        const double began = os_now();
        status = transfer_finish(transfer, self->parts.interrupt, error);
        self->block->waited += os_now() - began;
    }
    tl_transfer_destroy(transfer);
    return status;
}

/* Copies parts that have arrived to a cache, so storage is read once. After a failure they are just not cached. RAM
 * takes no part that the device has, unless it has room for all. */
static void cache_parts(gather *self, cache_level level, bool may_evict) {
    const stream_table *table = self->block->table;
    part_pool *pool = table->pool;
    part_cache *cache = &pool->caches[level];
    if (!pool->max_slabs[level] && !cache->cell_count) return;
    const bool is_exclusive =
        level == IN_RAM && !may_evict && pool->max_slabs[level] * pool->slab_cells < pool->part_count;
    size_t *admitted = malloc(self->parts.count * sizeof *admitted + 1), count = 0;
    if (!admitted || pools_follow_stream(self->residency, self->memory.stream, NULL) != TL_OK) self->parts.count = 0;
    for (size_t i = 0; i < self->parts.count; i++) {
        if (cell_of(self, level, i) != NO_CELL || (is_exclusive && cell_of(self, IN_DEVICE, i) != NO_CELL)) continue;
        if (!pool_has_room(self->residency, pool, level) && !may_evict) break;
        part_cache_admit(cache, table->first_part + (uint32_t)part_number(self, i));
        admitted[count++] = i;
    }
    for (size_t i = 0; i < count; i++) /* a small cache may have evicted some again */
        if (cell_of(self, level, admitted[i]) != NO_CELL) add_part(self, admitted[i], level, true);
    if (queue_copies(self, NULL) != TL_OK)
        while (count) part_cache_forget(cache, table->first_part + (uint32_t)part_number(self, admitted[--count]));
    free(admitted);
}

static tl_status use_parts(gather *self, tl_error *error) {
    const stream_table *table = self->block->table;
    tl_status status = fetch_parts(self, error);
    if (status == TL_OK && !self->uncached) {
        for (cache_level level = IN_DEVICE; level < CACHE_LEVELS; level++)
            for (size_t i = 0; i < self->parts.count; i++)
                part_cache_use(&table->pool->caches[level], table->first_part + (uint32_t)part_number(self, i));
        cache_parts(self, IN_RAM, true);
        cache_parts(self, IN_DEVICE, true);
    }
    gather_release(self);
    return status;
}

/* A slot remembers one stream, so work on another has to finish first. */
static tl_status move_to_stream(const residency *self, stream_slot *slot, void *stream, tl_error *error) {
    if (slot->memory.stream != stream) TRY(device_wait_for_stream(self->device, slot->memory.stream, error));
    slot->memory.stream = stream;
    slot->read = true;
    return TL_OK;
}

tl_status table_hold_parts(residency *self, stream_block *block, const part_list *parts, void *stream,
                           tl_error *error) {
    pool_cancel_fetches(self, block->table->pool);
    block->table->pool->latest_whole = NULL;
    if (block_is_fetching(block)) residency_evict(self, block);
    residency_leave_large_slot(self, block);
    if (!block->slot) {
        TRY(residency_assign(self, block, error));
        block->partial = true;
    }
    block->holds++;
    gather work = {.residency = self, .block = block, .parts = *parts};
    tl_status status = move_to_stream(self, block->slot, stream, error);
    work.memory = block->slot->memory;
    if (!block->partial)
        work.found[IN_DEVICE] = parts->count;
    else if (status == TL_OK)
        status = use_parts(&work, error);
    if (status != TL_OK) {
        if (!--block->holds) residency_evict(self, block);
        return status;
    }
    block->unused = false;
    self->routed.from_device += work.found[IN_DEVICE];
    self->routed.from_ram += work.found[IN_RAM];
    self->routed.from_storage += work.found[CACHE_LEVELS];
    self->routed.bytes += (parts->count - work.found[IN_DEVICE]) * block->table->pool->cell_bytes;
    return TL_OK;
}

tl_status table_read_parts(residency *self, stream_block *block, const part_list *parts, tl_memory into,
                           tl_error *error) {
    pool_cancel_fetches(self, block->table->pool);
    gather work = {.residency = self,
                   .block = block,
                   .parts = *parts,
                   .memory = into,
                   .packed = true,
                   .uncached = parts->count > MAX_CACHED_ROWS};
    return use_parts(&work, error);
}

static gather whole_table(residency *self, stream_block *block) {
    return (gather){
        .residency = self, .block = block, .parts = {.count = block->table->parts}, .memory = block->slot->memory};
}

tl_status table_complete(residency *self, stream_block *block, tl_error *error) {
    gather work = whole_table(self, block);
    const tl_status status = fetch_parts(&work, error);
    gather_release(&work);
    TRY(status);
    TRY(pools_finish_copies(self, error));
    block->partial = false;
    return TL_OK;
}

/* The copies go first, so that the end of the transfer stands for them too. */
tl_status table_start_fetch(residency *self, stream_block *block, tl_priority priority, tl_error *error) {
    stream_table *table = block->table;
    gather work = whole_table(self, block);
    work.ram_by_dma = true;
    tl_status status = find_parts(&work, error);
    if (status == TL_OK) status = pools_follow_stream(self, work.memory.stream, error);
    if (status == TL_OK) status = queue_copies(&work, error);
    if (status == TL_OK && !work.target_count && !work.extent_count) status = pools_finish_copies(self, error);
    if (status == TL_OK) status = start_transfer(&work, priority, &block->fetch, error);
    gather_release(&work);
    if (!table->is_fetching) {
        table->next_fetching = table->pool->fetching;
        table->pool->fetching = block;
        table->is_fetching = true;
    }
    return status;
}

void table_fill_free_cells(residency *self, stream_block *block) {
    if (block->claimed || block->table->pool->is_lookup) return;
    gather work = whole_table(self, block);
    cache_parts(&work, IN_DEVICE, false);
    cache_parts(&work, IN_RAM, false);
    block->slot->read = true;
    gather_release(&work);
}

void table_prefetch_after(residency *self, const stream_block *block) {
    const part_pool *pool = block->table->pool;
    if (pool->is_lookup || pool->latest_whole != block) return;
    for (size_t i = 0; i < self->slot_plan.table_count && !self->replan; i++) {
        stream_block *next = pool->backwards ? block->table->before : block->table->after;
        if (!next) return;
        if (!next->slot) residency_prefetch(self, next);
        block = next;
    }
}

tl_status table_demand(residency *self, stream_block *block, tl_error *error) {
    part_pool *pool = block->table->pool;
    const bool has_turned = pool->latest_whole == (pool->backwards ? block->table->before : block->table->after);
    if (pool->latest_whole != block) pool->backwards ^= pool->latest_whole && has_turned;
    if (!block->table->before) pool->backwards = false;
    pool->latest_whole = block;
    if (!block->slot) {
        pool_cancel_fetches(self, pool); /* they were for other tables */
        TRY(residency_demand(self, block, error));
    }
    table_prefetch_after(self, block);
    return TL_OK;
}
