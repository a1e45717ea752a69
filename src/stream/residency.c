#include "stream/residency.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "engine/engine.h"
#include "stream/copies.h"
#include "stream/tables.h"

enum { ALL_SLOTS = MAX_SLOTS + MAX_TABLE_SLOTS };

stream_block *block_after(const residency *self, stream_block *block) {
    if (block && block + 1 < block->model->blocks + block->model->count) return block + 1;
    const stream_model *model = block ? block->model->next : self->models;
    return model ? model->blocks : NULL;
}

static tl_status load_from_storage(const residency *self, stream_block *block, tl_priority priority, tl_error *error) {
    /* The blocks that are reread at every step may fit in the page cache, even if the whole model does not. */
    const bool reread = block->model->active && block->plan.tier == TL_TIER_STORAGE;
    const tl_transfer_options options = {.size = sizeof options,
                                         .io = self->io,
                                         .priority = priority,
                                         .total_bytes = reread ? self->reread_bytes : block->model->stored_bytes};
    tl_target *targets = malloc(block->target_count * sizeof *targets + 1);
    if (!targets) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < block->target_count; i++) {
        targets[i] = block->targets[i];
        targets[i].memory = block->slot->memory;
        targets[i].memory.offset += block->targets[i].memory.offset;
    }
    tl_status status = tl_transfer_create(self->device->engine, &options, &block->fetch, error);
    /* Models that share a streamer evict each other, and a block that has been used was evicted. */
    if (status == TL_OK && (reread || self->models->next || block->uses > 1)) transfer_expect_repeat(block->fetch);
    if (status == TL_OK) status = tl_load(block->fetch, block->model->checkpoint, targets, block->target_count, error);
    free(targets);
    return status;
}

/* The engine's fence on the slot's stream is what keeps the refill behind the last reader. */
static tl_status start_fetch(residency *self, stream_block *block, tl_priority priority, tl_error *error) {
    const bool routed = block->plan.tier == TL_TIER_ROUTED;
    const tl_status status = routed              ? table_start_fetch(self, block, priority, error)
                             : block->copy.ready ? copy_fetch(self, block, priority, error)
                                                 : load_from_storage(self, block, priority, error);
    if (status != TL_OK) {
        residency_evict(self, block);
        return status;
    }
    if (!block->copy.ready && !routed) self->bytes_from_storage += block->plan.bytes;
    if (block->copy.ready && block->copy.ram) self->bytes_from_ram += block->plan.bytes;
    block->unused = true;
    return TL_OK;
}

/* What may be evicted, cheapest first. A block stays in its slot until the memory is needed, whatever the plan says,
 * so a new plan costs nothing by itself. */
typedef enum eviction_cost { OF_IDLE_MODEL, OFF_PLAN, RESIDENT, SHARED, NOT_EVICTABLE } eviction_cost;

static uint64_t device_limit(const residency *self) {
    return self->budget.vram - self->scratch - self->codec_scratch;
}

static bool allocate_slot(residency *self, stream_slot *slot, uint64_t size) {
    const tl_slot_allocator *from = &self->allocator;
    tl_memory memory = {0};
    if (from->allocate ? !from->allocate(from->context, size, &memory)
                       : tl_memory_allocate(self->device, size, &memory, &self->alloc_error) != TL_OK) {
        self->oom_limit = larger(self->used.vram + self->scratch + self->codec_scratch, 1);
        self->replan = true;
        (void)text_list_warn(&self->warnings, NULL,
                             "%s ran out of memory within the budget, so fewer weights stay on it",
                             self->device->label);
        return false;
    }
    memory.device = self->device;
    *slot = (stream_slot){.memory = memory, .size = size};
    self->used.vram += size;
    return true;
}

void residency_free(residency *self, stream_slot *slot) {
    if (!slot->size) return;
    (void)pools_finish_copies(self, NULL);
    if (self->allocator.allocate)
        self->allocator.release(self->allocator.context, slot->memory);
    else
        tl_memory_free(slot->memory);
    self->used.vram -= slot->size;
    *slot = (stream_slot){0};
}

void residency_evict(residency *self, stream_block *block) {
    if (!block->slot) return;
    tl_transfer_destroy(block->fetch);
    block->fetch = NULL;
    (void)packed_finish_decoding(block, NULL);
    copy_finish(self, block);
    if (block->unused) self->bytes_unused += block->plan.bytes;
    block->unused = block->claimed = block->grown = block->partial = false;
    block->slot->block = NULL;
    block->slot = NULL;
    residency_free(self, &block->own);
}

static void assign(stream_block *block, stream_slot *slot) {
    slot->block = block;
    block->slot = slot;
}

void slot_retire(stream_slot *slot) {
    stream_block *block = slot->block;
    if (slot == &block->own) return;
    block->own = *slot;
    block->slot = &block->own;
    *slot = (stream_slot){0};
}

bool residency_claim(residency *self, stream_block *block) {
    if (!block->claimed && (block->plan.tier != TL_TIER_DEVICE || block->partial)) return false;
    copy_finish(self, block);
    slot_retire(block->slot);
    return block->claimed = true;
}

void residency_replace(residency *self, stream_block *block, tl_memory memory, uint64_t size) {
    residency_free(self, &block->own);
    memory.device = self->device;
    block->own = (stream_slot){.memory = memory, .size = size, .block = block};
    block->grown = size > block->plan.bytes;
    self->used.vram += size;
    self->victim_count = self->next_victim = 0;
    self->replan |= self->used.vram > device_limit(self);
}

/* Until its next use; UINT64_MAX if none is predicted. */
static uint64_t uses_until(const residency *self, const stream_block *block) {
    return block && block->next_use > self->clock ? block->next_use - self->clock : UINT64_MAX;
}

static eviction_cost cost_of(const stream_block *block) {
    if (block->slot != &block->own || block->holds) return NOT_EVICTABLE;
    const bool is_planned = block->plan.tier == TL_TIER_DEVICE && !block->grown;
    return !block->model->active ? OF_IDLE_MODEL : is_planned ? RESIDENT : OFF_PLAN;
}

static eviction_cost cost_of_copy(const stream_block *block) {
    if (!block->copy.on_device.size || (block->holds && block_is_fetching(block))) return NOT_EVICTABLE;
    return !block->model->active ? OF_IDLE_MODEL : block->plan.tier != TL_TIER_COMPRESSED ? OFF_PLAN : RESIDENT;
}

static eviction_cost least_cost(const stream_block *block) {
    return cost_of(block) <= cost_of_copy(block) ? cost_of(block) : cost_of_copy(block);
}

static bool free_shared_slot(residency *self) {
    for (size_t i = ALL_SLOTS; i-- > 0;) {
        stream_slot *slot = &self->slots[i];
        if (!slot->size || (slot->block && slot->block->holds)) continue;
        if (slot->block) residency_evict(self, slot->block);
        residency_free(self, slot);
        return true;
    }
    return false;
}

bool residency_reserve_victims(residency *self, size_t block_count) {
    self->victim_count = self->next_victim = 0;
    return ARRAY_RESERVE(self->victims, self->victim_capacity, block_count);
}

/* Ties go to the most recently used block: in a cycle it is needed last, so LRU would miss every time. */
static int compare_victims(const void *left, const void *right) {
    const struct victim *a = left, *b = right;
    if (a->cost != b->cost) return a->cost - b->cost;
    if (a->block->last_use != b->block->last_use) return a->block->last_use > b->block->last_use ? -1 : 1;
    return a->block->number < b->block->number ? -1 : 1;
}

static void list_victims(residency *self, eviction_cost max_cost) {
    self->victim_count = self->next_victim = 0;
    EACH_BLOCK (next, self)
        if (least_cost(next) <= max_cost)
            self->victims[self->victim_count++] = (struct victim){next, (int)least_cost(next)};
    if (self->victim_count) qsort(self->victims, self->victim_count, sizeof *self->victims, compare_victims);
}

/* Passes over blocks that have gone, or are held. */
static stream_block *listed_victim(residency *self, eviction_cost max_cost) {
    for (; self->next_victim < self->victim_count; self->next_victim++) {
        const struct victim *next = &self->victims[self->next_victim];
        if ((int)least_cost(next->block) <= next->cost) return next->cost <= (int)max_cost ? next->block : NULL;
    }
    return NULL;
}

/* Cached parts go before the blocks that the plan keeps. */
static bool evict_one(residency *self, eviction_cost max_cost) {
    if (pools_free_slab(self, IN_DEVICE, false)) return true;
    if (!listed_victim(self, max_cost)) list_victims(self, max_cost);
    stream_block *best = listed_victim(self, max_cost);
    const bool only_planned = max_cost == SHARED && (!best || least_cost(best) == RESIDENT);
    if (only_planned && pools_free_slab(self, IN_DEVICE, true)) return true;
    if (best) (least_cost(best) == cost_of(best) ? residency_evict : copy_drop)(self, best);
    return best || (max_cost == SHARED && free_shared_slot(self));
}

static bool make_room(residency *self, uint64_t size, eviction_cost max_cost) {
    while (self->used.vram + size > device_limit(self))
        if (!evict_one(self, max_cost)) return false;
    return true;
}

bool residency_allocate(residency *self, stream_slot *slot, uint64_t size) {
    return make_room(self, size, OFF_PLAN) && allocate_slot(self, slot, size);
}

static bool is_too_large(const residency *self, uint64_t slot_size, const stream_block *block) {
    return slot_size > plan_max_slot(&block->model->needs, block->plan.depth, device_limit(self));
}

void residency_leave_large_slot(residency *self, stream_block *block) {
    if (block->slot && !block->holds && !block->claimed && is_too_large(self, block->slot->size, block))
        residency_evict(self, block);
}

static bool is_reusable(const residency *self, const stream_slot *slot, const stream_block *wanted, bool demanded) {
    const stream_block *occupant = slot->block;
    if (!occupant) return true;
    if (occupant->holds) return false;
    const uint64_t until_needed = uses_until(self, occupant);
    return demanded || (occupant->unused ? until_needed == UINT64_MAX : until_needed > uses_until(self, wanted));
}

/* The first that is free, so that decoding allocates only one. A demand may also take another table's prefetch. */
static bool assign_table_slot(residency *self, stream_block *block, bool demanded) {
    const uint64_t size = self->slot_plan.table_size;
    if (block->plan.bytes > size || is_too_large(self, size, block)) return false;
    stream_slot *best = NULL;
    for (size_t i = self->slot_plan.table_count; i-- > 0;) {
        stream_slot *slot = &self->slots[MAX_SLOTS + i];
        if (!slot->block || (!slot->block->holds && (!slot->block->unused || (demanded && !best)))) best = slot;
    }
    if (!best || (!best->size && !residency_allocate(self, best, size))) return false;
    if (best->block) residency_evict(self, best->block);
    assign(block, best);
    return true;
}

/* The smallest that fits, which leaves the large ones to large blocks; then the one that is needed last. */
static bool assign_shared(residency *self, stream_block *block, bool demanded) {
    if (block->plan.tier == TL_TIER_ROUTED) return assign_table_slot(self, block, demanded);
    const uint64_t *sizes = self->slot_plan.sizes;
    size_t best = MAX_SLOTS;
    for (size_t i = 0; i < self->slot_plan.count && sizes[i] >= block->plan.bytes; i++) {
        const stream_slot *slot = &self->slots[i];
        if (!is_reusable(self, slot, block, demanded) || is_too_large(self, sizes[i], block)) continue;
        const bool smaller_by_far = best < MAX_SLOTS && sizes[i] < sizes[best] - sizes[best] / 4;
        if (best == MAX_SLOTS || (smaller_by_far && !(slot->block && slot->block->unused)) ||
            uses_until(self, slot->block) >= uses_until(self, self->slots[best].block))
            best = i;
    }
    if (best == MAX_SLOTS) return false;
    stream_slot *slot = &self->slots[best];
    if (!slot->size && !residency_allocate(self, slot, sizes[best])) return false;
    if (slot->block) residency_evict(self, slot->block);
    assign(block, slot);
    return true;
}

static bool assign_own(residency *self, stream_block *block, eviction_cost max_cost) {
    if (!make_room(self, block->plan.bytes, max_cost) || !allocate_slot(self, &block->own, block->plan.bytes))
        return false;
    assign(block, &block->own);
    return true;
}

void residency_prefetch(residency *self, stream_block *block) {
    if (block->plan.tier == TL_TIER_DEVICE ? assign_own(self, block, OFF_PLAN) : assign_shared(self, block, false))
        (void)start_fetch(self, block, TL_PRIORITY_NORMAL, NULL); /* a failure recurs when the block is demanded */
}

/* A held block that has grown has no use for its scratch space. */
static bool assign_beside_grown(residency *self, stream_block *block) {
    const uint64_t scratch = self->scratch;
    EACH_BLOCK (next, self)
        if (next->holds && next->grown) self->scratch -= smaller(self->scratch, next->plan.scratch);
    const bool assigned = self->scratch < scratch && assign_own(self, block, SHARED);
    self->scratch = scratch;
    return assigned;
}

tl_status residency_assign(residency *self, stream_block *block, tl_error *error) {
    const uint64_t oom_limit = self->oom_limit;
    self->alloc_error.code = TL_OK;
    if (block->plan.tier == TL_TIER_DEVICE && assign_own(self, block, OFF_PLAN)) return TL_OK;
    if (assign_shared(self, block, true)) return TL_OK;
    do {
        if (assign_own(self, block, SHARED)) return TL_OK;
    } while (evict_one(self, SHARED));
    if (assign_beside_grown(self, block)) return TL_OK;

    /* Evicting did not help, and a caller who frees memory and retries should get the whole budget back. */
    self->oom_limit = oom_limit;
    if (self->alloc_error.code == TL_ERROR_DEVICE) return error_copy(error, &self->alloc_error);
    const uint64_t needed = self->used.vram + block->plan.bytes + self->scratch + self->codec_scratch;
    if (needed <= self->budget.vram)
        return FAIL(error, self->unified ? TL_ERROR_MEMORY : TL_ERROR_DEVICE_FULL,
                    "%s has no room for the %s of \"%s\", even with no other weights on it. Use smaller inputs, or "
                    "stop other programs that use it.",
                    self->device->label, tl_size_format(block->plan.bytes).text, block->name);
    return FAIL(error, TL_ERROR_ARGUMENT,
                "\"%s\" does not fit in a budget of %s beside the blocks that are held. The least that would work is "
                "%s=\"%lluMiB\".",
                block->name, tl_size_format(self->budget.vram).text, self->budget_name,
                (unsigned long long)(round_up(needed, MIB) / MIB));
}

tl_status residency_demand(residency *self, stream_block *block, tl_error *error) {
    self->misses++;
    TRY(residency_assign(self, block, error));
    return start_fetch(self, block, TL_PRIORITY_URGENT, error);
}

void residency_end_fetch(residency *self, stream_block *block, tl_status status) {
    tl_transfer_destroy(block->fetch);
    block->fetch = NULL;
    if (status == TL_OK)
        block->slot->read = block->unused = false;
    else
        residency_evict(self, block);
}

void residency_trim_device(residency *self, uint64_t keep) {
    self->victim_count = self->next_victim = 0;
    while (self->used.vram > keep && evict_one(self, SHARED)) continue;
}

static uint64_t planned_size(const plan_slots *plan, size_t slot) {
    if (slot < MAX_SLOTS) return slot < plan->count ? plan->sizes[slot] : 0;
    return slot - MAX_SLOTS < plan->table_count ? plan->table_size : 0;
}

void residency_set_slots(residency *self, plan_slots plan) {
    self->slot_plan = plan;
    self->victim_count = self->next_victim = 0;
    for (size_t i = 0; i < ALL_SLOTS; i++) {
        stream_slot *slot = &self->slots[i];
        const stream_block *occupant = slot->block;
        const bool promoted = occupant && occupant->plan.tier == TL_TIER_DEVICE && occupant->plan.bytes == slot->size;
        if (slot->size == planned_size(&plan, i) && !promoted) continue;
        if (occupant && (occupant->holds || occupant->plan.bytes == slot->size))
            slot_retire(slot);
        else if (occupant)
            residency_evict(self, slot->block);
        residency_free(self, slot);
    }
    residency_trim_device(self, device_limit(self));
}
