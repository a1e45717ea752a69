/* The streamer's public calls. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/options.h"
#include "checkpoint/checkpoint.h"
#include "device/fence_set.h"
#include "device/gpu_codec.h"
#include "engine/engine.h"
#include "engine/settings.h"
#include "os/thread.h"
#include "stream/copies.h"
#include "stream/streamer.h"
#include "stream/tables.h"

/* No memory is this large, so sums of a million such blocks cannot overflow. */
static const uint64_t MAX_BLOCK_BYTES = UINT64_C(1) << 42;

static const double MIN_IDLE_POLL = 50e-6, MAX_IDLE_POLL = 1e-3, INTERRUPT_SECONDS = 0.05;

static tl_status find_block(tl_streamer *self, size_t number, stream_block **block, tl_error *error) {
    TRY(engine_check(self->engine, error));
    *block = number < self->policy.block_count ? self->policy.blocks[number] : NULL;
    return *block ? TL_OK : FAIL(error, TL_ERROR_ARGUMENT, "the streamer has no block number %zu", number);
}

tl_status tl_streamer_create(tl_device *device, const tl_streamer_options *options, tl_streamer **streamer,
                             tl_error *error) {
    if (!device) return FAIL(error, TL_ERROR_ARGUMENT, "a streamer needs a device: open one with tl_device_open");
    tl_streamer_options chosen;
    TRY(engine_check(device->engine, error));
    TRY(options_read(&chosen, sizeof chosen, options, "tl_streamer_options", error));
    TRY(io_check(chosen.io, error));
    if (!chosen.allocator.allocate != !chosen.allocator.release)
        return FAIL(error, TL_ERROR_ARGUMENT, "an allocator needs both `allocate` and `release`");

    tl_streamer *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    self->engine = device->engine;
    self->residency = (residency){.device = device,
                                  .io = chosen.io,
                                  .allocator = chosen.allocator,
                                  .unified = device->identity.kind != TL_DEVICE_DISCRETE,
                                  .replan = true};
    self->policy.residency = &self->residency;
    self->policy.requested = chosen.budget;
    *streamer = self;
    return TL_OK;
}

static void free_model(stream_model *model) {
    arena_release(&model->memory);
    free(model);
}

static void remove_model(tl_streamer *self, stream_model *model) {
    cyclic_remove_model(&self->policy, model);
    self->latest_table = self->pending = NULL;
    free_model(model);
}

void tl_streamer_destroy(tl_streamer *streamer) {
    if (!streamer || engine_check(streamer->engine, NULL) != TL_OK) return;
    while (streamer->residency.models) remove_model(streamer, streamer->residency.models);
    residency_trim_device(&streamer->residency, 0);
    text_list_release(&streamer->residency.warnings);
    free(streamer->residency.victims);
    free((void *)streamer->policy.blocks);
    free(streamer);
}

static const char *copy_text(stream_model *model, const char *text) {
    return arena_text(&model->memory, text ? text : "", text ? strlen(text) : 0);
}

static tl_status copy_target(stream_block *block, const tl_target *given, tl_target *kept, tl_error *error) {
    stream_model *model = block->model;
    uint64_t stored, end;
    TRY(checkpoint_check_target(model->checkpoint, given, &stored, error));
    if (!checked_add(given->memory.offset, given->bytes, &end) || end > MAX_BLOCK_BYTES)
        return FAIL(error, TL_ERROR_ARGUMENT, "a target of \"%s\" lies beyond any memory", block->name);
    block->plan.bytes = larger(block->plan.bytes, end);
    block->stored_bytes += stored;

    *kept = *given;
    if (!given->slice) return TL_OK;
    const size_t rank = tl_checkpoint_describe(model->checkpoint)->tensors[given->tensor]->rank;
    tl_range *slice = arena_allocate(&model->memory, rank + 1, sizeof *slice);
    if (!slice) return OUT_OF_MEMORY(error);
    kept->slice = memcpy(slice, given->slice, rank * sizeof *slice);
    return TL_OK;
}

static tl_status copy_block(stream_model *model, const tl_block *given, stream_block *block, tl_error *error) {
    *block = (stream_block){.model = model,
                            .name = copy_text(model, given->name),
                            .targets = arena_allocate(&model->memory, given->target_count + 1, sizeof(tl_target)),
                            .target_count = given->target_count,
                            .plan = {.bytes = 1,
                                     .scratch = smaller(given->scratch, MAX_BLOCK_BYTES),
                                     .depth = (uint32_t)smaller(given->depth, MAX_DEPTH - 1)}};
    if (!block->name || !block->targets) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < given->target_count; i++)
        TRY(copy_target(block, &given->targets[i], &block->targets[i], error));
    if (given->parts) TRY(table_create(block, given, error));
    model->cyclic_bytes = model->bytes += block->plan.bytes;
    model->stored_bytes += block->stored_bytes;
    return TL_OK;
}

static tl_status fill_model(stream_model *model, const char *name, const tl_block *blocks, tl_error *error) {
    model->name = copy_text(model, name ? name : "the model");
    model->blocks = arena_allocate(&model->memory, model->count, sizeof *model->blocks);
    plan_item *items = arena_allocate(&model->memory, model->count, sizeof *items);
    if (!model->name || !model->blocks || !items) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < model->count; i++) {
        TRY(copy_block(model, &blocks[i], &model->blocks[i], error));
        items[i] = model->blocks[i].plan;
    }
    model->needs = plan_measure(items, model->count);
    for (part_pool *next = model->pools; next; next = next->next)
        if (!pool_allocate(next)) return OUT_OF_MEMORY(error);
    return TL_OK;
}

tl_status tl_streamer_add(tl_streamer *streamer, const char *name, tl_checkpoint *checkpoint, const tl_block *blocks,
                          size_t count, size_t *first, tl_error *error) {
    TRY(engine_check(streamer->engine, error));
    if (checkpoint_engine(checkpoint) != streamer->engine)
        return FAIL(error, TL_ERROR_ARGUMENT, "the streamer and the checkpoint belong to different engines");
    for (size_t i = 0; i < tl_checkpoint_describe(checkpoint)->file_count; i++)
        storage_track_writes(checkpoint_file(checkpoint, i));
    if (!count) return FAIL(error, TL_ERROR_ARGUMENT, "a model needs at least one block");
    cyclic_model *whole = calloc(1, sizeof *whole);
    if (!whole) return OUT_OF_MEMORY(error);
    stream_model *model = (stream_model *)whole;
    *model = (stream_model){.checkpoint = checkpoint, .count = count};

    tl_status status = fill_model(model, name, blocks, error);
    if (status == TL_OK) status = cyclic_add_model(&streamer->policy, model, error);
    if (status == TL_OK)
        *first = model->blocks[0].number;
    else
        free_model(model);
    return status;
}

tl_status tl_streamer_remove(tl_streamer *streamer, size_t number, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    stream_model *model = block->model;
    for (size_t i = 0; i < model->count; i++)
        if (model->blocks[i].holds)
            return FAIL(error, TL_ERROR_ARGUMENT, "%s cannot be removed while it uses \"%s\"", model->name,
                        model->blocks[i].name);
    remove_model(streamer, model);
    return cyclic_update_plan(&streamer->policy, error);
}

tl_status tl_streamer_resize(tl_streamer *streamer, tl_budget budget, tl_error *error) {
    TRY(engine_check(streamer->engine, error));
    for (const stream_model *next = streamer->residency.models; next; next = next->next)
        TRY(cyclic_check_budget(&streamer->policy, budget, next, error));
    streamer->policy.requested = budget;
    streamer->residency.oom_limit = 0;
    streamer->residency.replan = true;
    return cyclic_update_plan(&streamer->policy, error);
}

tl_status tl_streamer_trim(tl_streamer *streamer, tl_budget keep, tl_error *error) {
    TRY(engine_check(streamer->engine, error));
    residency_trim_device(&streamer->residency, streamer->residency.unified ? smaller(keep.vram, keep.ram) : keep.vram);
    copies_evict_ram(&streamer->residency, keep.ram, true);
    cyclic_forget_evicted(&streamer->policy);
    streamer->residency.replan = true;
    return TL_OK;
}

tl_status tl_streamer_prefetch(tl_streamer *streamer, size_t number, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    return cyclic_prefetch(&streamer->policy, block, error);
}

/* Waiting costs nothing while the device still has work. Returns when that work or the fetch has finished. */
static void wait_while_busy(tl_streamer *self, tl_transfer *fetch, double deadline) {
    fence_set work = {0};
    if (tl_transfer_wait(fetch, 0, NULL) != TL_PENDING) return;
    (void)fence_set_add(&work, self->residency.device, self->stream, NULL);
    const double began = os_now();
    while (os_now() < deadline && fence_set_poll(&work, NULL) == TL_PENDING)
        if (tl_transfer_wait(fetch, fmin(MIN_IDLE_POLL + (os_now() - began) / 8, MAX_IDLE_POLL), NULL) != TL_PENDING)
            break;
    fence_set_release(&work);
    self->overlapped_seconds += os_now() - began;
}

/* The device is busy meanwhile. A copy that fails is dropped, so that the next use comes from storage. */
static tl_status wait_for_decoding(tl_streamer *self, stream_block *block, double deadline, tl_error *error) {
    const double began = os_now();
    bool done;
    while (!(done = gpu_codec_is_done(block->decoding)) && os_now() < deadline)
        os_sleep(fence_poll_interval(os_now() - began));
    self->overlapped_seconds += os_now() - began;
    if (!done) return TL_PENDING;
    const tl_status status = packed_finish_decoding(block, error);
    residency_end_fetch(&self->residency, block, status);
    if (status != TL_OK) copy_drop(&self->residency, block);
    return status;
}

static tl_status wait_for_fetch(tl_streamer *self, stream_block *block, double seconds, tl_error *error) {
    if (!block_is_fetching(block)) return TL_OK;
    const double deadline = seconds < 0 ? INFINITY : os_now() + seconds;
    if (block->decoding) return wait_for_decoding(self, block, deadline, error);
    wait_while_busy(self, block->fetch, deadline);
    const double began = os_now();
    const tl_status status = tl_transfer_wait(block->fetch, fmax(deadline - began, 0), error);
    const double waited = os_now() - began;
    block->waited += waited;
    self->idle_seconds += waited;
    if (status != TL_PENDING) residency_end_fetch(&self->residency, block, status);
    return status;
}

static void begin_use(tl_streamer *self) {
    if (self->first_use <= 0) self->first_use = os_now();
}

/* Counts a use of a table, which may change whether it is routed. */
static tl_status enter_table(tl_streamer *self, stream_block *block, bool whole, tl_error *error) {
    part_pool *pool = block->table->pool;
    const bool was_sparse = pool_is_sparse(pool);
    pool->whole_uses += whole && block->plan.tier != TL_TIER_DEVICE;
    pool->sparse_uses += !whole;
    self->residency.replan |= pool_is_sparse(pool) != was_sparse;
    TRY(cyclic_enter(&self->policy, block->model, error));
    /* By default RAM is pinned only from the second pass on, as for other blocks. */
    if (pool->routed && (self->policy.requested.ram || pool->whole_uses + pool->sparse_uses > pool->table_count))
        pool_pin(&self->residency, pool);
    return TL_OK;
}

static tl_status hold(tl_streamer *self, stream_block *block, double seconds, tl_memory *memory, tl_error *error) {
    residency *res = &self->residency;
    const bool is_new = self->pending != block, routed = block->plan.tier == TL_TIER_ROUTED;
    residency_leave_large_slot(res, block);
    block->holds++;
    block->uses += routed && is_new;
    if (is_new && !routed) cyclic_record_use(&self->policy, block);
    tl_status status = routed ? table_demand(res, block, error) : cyclic_acquire(&self->policy, block, error);
    if (status == TL_OK) status = wait_for_fetch(self, block, seconds, error);
    self->pending = status == TL_PENDING ? block : NULL;
    self->latest_use = os_now();
    if (status != TL_OK) {
        block->holds--;
        return status;
    }
    (block->plan.tier == TL_TIER_ROUTED ? table_fill_free_cells : copy_advance)(res, block);
    *memory = block->slot->memory;
    return TL_OK;
}

tl_status tl_streamer_acquire(tl_streamer *streamer, size_t number, double seconds, tl_memory *memory,
                              tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    if (block->holds) {
        if (block->partial) TRY(table_complete(&streamer->residency, block, error));
        block->holds++;
        *memory = block->slot->memory;
        return TL_OK;
    }
    begin_use(streamer);
    if (block->table && streamer->pending != block) TRY(enter_table(streamer, block, true, error));
    return hold(streamer, block, seconds, memory, error);
}

static tl_status find_table(tl_streamer *self, size_t number, const part_list *parts, stream_block **block,
                            tl_error *error) {
    TRY(find_block(self, number, block, error));
    TRY(table_check_parts(*block, parts, error));
    begin_use(self);
    return enter_table(self, *block, false, error);
}

static tl_status time_parts(tl_streamer *self, stream_block *block, double waited_before, tl_status status) {
    block->uses++;
    self->idle_seconds += block->waited - waited_before;
    self->latest_use = os_now();
    return status;
}

/* For a table that the plan moves or keeps whole. The caller may overwrite the parts that it did not ask for, and then
 * evict it, so no copy of the slot is left running. */
static tl_status hold_whole(tl_streamer *self, stream_block *block, const tl_interrupt *interrupt, tl_memory *memory,
                            tl_error *error) {
    if (block->holds) return tl_streamer_acquire(self, block->number, TL_FOREVER, memory, error);
    tl_status status;
    while ((status = hold(self, block, INTERRUPT_SECONDS, memory, error)) == TL_PENDING)
        if (interrupt && interrupt->check && interrupt->check(interrupt->context))
            return FAIL(error, TL_ERROR_CANCELLED, "the wait for \"%s\" was interrupted", block->name);
    if (status == TL_OK) copy_finish(&self->residency, block);
    return status;
}

tl_status tl_streamer_acquire_parts(tl_streamer *streamer, size_t number, const size_t *parts, size_t count,
                                    void *stream, const tl_interrupt *interrupt, tl_memory *memory, tl_error *error) {
    const part_list list = {parts, count, interrupt};
    stream_block *block;
    TRY(find_table(streamer, number, &list, &block, error));
    if (block->plan.tier != TL_TIER_ROUTED) return hold_whole(streamer, block, interrupt, memory, error);

    streamer->residency.routed.passes += !streamer->latest_table || number <= streamer->latest_table->number;
    streamer->latest_table = block;
    streamer->pending = NULL;
    const double waited = block->waited;
    TRY(time_parts(streamer, block, waited, table_hold_parts(&streamer->residency, block, &list, stream, error)));
    *memory = block->slot->memory;
    return TL_OK;
}

tl_status tl_streamer_read_parts(tl_streamer *streamer, size_t number, const size_t *parts, size_t count,
                                 tl_memory into, const tl_interrupt *interrupt, tl_error *error) {
    const part_list list = {parts, count, interrupt};
    stream_block *block;
    TRY(find_table(streamer, number, &list, &block, error));
    if (count && (into.device != streamer->residency.device || !into.base))
        return FAIL(error, TL_ERROR_ARGUMENT, "parts of \"%s\" need memory on the streamer's device", block->name);
    const double waited = block->waited;
    return time_parts(streamer, block, waited, table_read_parts(&streamer->residency, block, &list, into, error));
}

tl_status tl_streamer_tier(tl_streamer *streamer, size_t number, tl_tier *tier, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    TRY(cyclic_update_plan(&streamer->policy, error));
    *tier = block->plan.tier;
    return TL_OK;
}

tl_status tl_streamer_claim(tl_streamer *streamer, size_t number, bool *claimed, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    if (!block->holds) return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" was claimed, and is not held", block->name);
    *claimed = residency_claim(&streamer->residency, block);
    return TL_OK;
}

tl_status tl_streamer_replace(tl_streamer *streamer, size_t number, tl_memory memory, uint64_t bytes, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    if (!block->claimed || block->holds != 1)
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" must be claimed, and held once, to be replaced", block->name);
    if (!memory.base || !bytes || bytes > MAX_BLOCK_BYTES)
        return FAIL(error, TL_ERROR_ARGUMENT, "the memory to replace \"%s\" is NULL, empty or too large", block->name);
    residency_replace(&streamer->residency, block, memory, bytes);
    return TL_OK;
}

tl_status tl_streamer_evict(tl_streamer *streamer, size_t number, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    if (block->holds) return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" cannot be evicted while it is held", block->name);
    residency_evict(&streamer->residency, block);
    streamer->policy.calm = 0;
    return TL_OK;
}

tl_status tl_streamer_release(tl_streamer *streamer, size_t number, void *stream, bool retire, tl_error *error) {
    stream_block *block;
    TRY(find_block(streamer, number, &block, error));
    if (!block->holds) return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" was released, and is not held", block->name);

    /* A slot remembers one stream, so a reader on another has to finish first. */
    stream_slot *slot = block->slot;
    if (slot->read && slot->memory.stream != stream)
        TRY(device_wait_for_stream(streamer->residency.device, slot->memory.stream, error));
    streamer->stream = slot->memory.stream = stream;
    slot->read = true;
    if (retire) slot_retire(slot);
    if (--block->holds) return TL_OK;

    streamer->latest_use = os_now();
    if (block->partial)
        residency_evict(&streamer->residency, block);
    else if (block->plan.tier == TL_TIER_ROUTED)
        table_prefetch_after(&streamer->residency, block);
    return cyclic_release(&streamer->policy, error);
}
