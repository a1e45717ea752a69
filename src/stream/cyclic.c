#include "stream/cyclic.h"

#include <stdlib.h>

#include <tensorlift/measure.h>

#include "base/arithmetic.h"
#include "base/array.h"
#include "checkpoint/checkpoint.h"
#include "device/gpu_codec.h"
#include "device/gpu_kernel.h"
#include "os/system.h"
#include "os/thread.h"
#include "stream/copies.h"
#include "stream/tables.h"

/* After this many passes with no other model between them, the other models count as idle. */
enum { LONG_RUN = 3 };

/* Blocks that stay on the device are fetched no further ahead than this, so that streamed ones never queue for long. */
static const uint64_t MIN_HORIZON = GIB;

static const double MEMORY_POLL_SECONDS = 0.05;

/* Of streamed bytes, and of spare budget: compressing less would not repay its scratch space. */
static const uint64_t MIN_COMPRESSED = 4 * (uint64_t)GPU_CODEC_SCRATCH;

static cyclic_model *cyclic_of(stream_model *model) {
    return (cyclic_model *)model;
}

/* `available` is the free memory plus what the streamer holds. */
typedef struct memory_info {
    uint64_t available, total;
} memory_info;

static memory_info ram_info(uint64_t held) {
    const os_ram ram = os_ram_now();
    return (memory_info){ram.available + held, ram.total};
}

static memory_info device_info(cyclic_policy *self) {
    const residency *res = self->residency;
    if (res->unified) return ram_info(res->used.vram);
    tl_device *device = res->device;
    uint64_t unused, total;
    if (!device->ops->memory_free || device->ops->memory_free(device, &unused, &total, NULL) != TL_OK) {
        total = device->identity.memory;
        unused = total - smaller(total, res->used.vram);
    }
    if (res->allocator.room) unused = res->allocator.room(res->allocator.context);
    unused = smaller(unused, os_gpu_budget_left(device->identity.luid, device->identity.name));

    /* Other programs, or a limit on this one, may leave it far less than the card has. */
    self->max_available = larger(self->max_available, unused + res->used.vram);
    return (memory_info){unused + res->used.vram, smaller(total, self->max_available)};
}

static uint64_t requested_for_device(const residency *res, tl_budget requested) {
    return requested.vram || !res->unified ? requested.vram : requested.ram;
}

static const char *budget_name(const residency *res, tl_budget requested) {
    return res->unified && !requested.vram ? "ram" : "vram";
}

static uint64_t bytes_in(uint64_t requested) {
    return requested == TL_NO_BYTES ? 0 : requested;
}

tl_status cyclic_check_budget(cyclic_policy *self, tl_budget requested, const stream_model *model, tl_error *error) {
    const residency *res = self->residency;
    const uint64_t given = requested_for_device(res, requested);
    const uint64_t bytes = given ? bytes_in(given) : device_info(self).available;
    if (bytes >= model->needs.min_budget) return TL_OK;
    const unsigned long long min_mib = round_up(model->needs.min_budget, MIB) / MIB;
    const stream_block *largest = model->blocks;
    for (size_t i = 0; i < model->count; i++)
        if (model->blocks[i].plan.bytes > largest->plan.bytes) largest = &model->blocks[i];
    if (given)
        return FAIL(
            error, TL_ERROR_ARGUMENT,
            "a budget of %s cannot hold \"%s\", the largest block of %s. The least that would work is %s=\"%lluMiB\".",
            tl_size_format(bytes).text, largest->name, model->name, budget_name(res, requested), min_mib);
    return FAIL(error, res->unified ? TL_ERROR_MEMORY : TL_ERROR_DEVICE_FULL,
                "%s has %s free, and the least that %s can run in is %llu MiB. Stop other programs that use it.",
                res->device->label, tl_size_format(bytes).text, model->name, min_mib);
}

/* Host memory that activations used is free again between blocks, so there they cannot be measured. */
static uint64_t default_vram(const residency *res, memory_info now) {
    if (res->unified) return now.available / 2;
    uint64_t bytes = plan_default_vram(now.available, now.total, true);
    for (stream_model *next = res->models; next; next = next->next) {
        const uint64_t measured = cyclic_of(next)->available_last_pass, first = cyclic_of(next)->available_at_first;
        const uint64_t available = measured ? measured : first ? first : now.available;
        if (next->active) bytes = smaller(bytes, plan_default_vram(available, now.total, measured != 0));
    }
    return bytes;
}

static void adjust_budget(residency *res, uint64_t *budget, uint64_t wanted, uint64_t total) {
    if (!res->replan && !plan_is_outdated(*budget, wanted, total)) return;
    res->replan |= *budget != wanted;
    *budget = wanted;
}

static void update_budgets(cyclic_policy *self) {
    residency *res = self->residency;
    self->polled_at = os_now();
    uint64_t vram = bytes_in(requested_for_device(res, self->requested)), total = 0;
    res->budget_name = budget_name(res, self->requested);
    if (!requested_for_device(res, self->requested)) {
        const memory_info now = device_info(self);
        cyclic_model *model = self->current;
        if (model && !model->available_at_first) model->available_at_first = now.available;
        if (model && (!model->available_this_pass || now.available < model->available_this_pass))
            model->available_this_pass = now.available;
        vram = default_vram(res, now);
        total = now.total;
    }
    if (res->oom_limit) vram = smaller(vram, res->oom_limit);
    for (const stream_model *next = res->models; next; next = next->next)
        if (next->active) vram = larger(vram, next->needs.min_budget);
    adjust_budget(res, &res->budget.vram, vram, total);

    if (res->unified || self->requested.ram) {
        res->budget.ram = res->unified ? 0 : bytes_in(self->requested.ram);
    } else {
        const memory_info now = ram_info(copies_pinned_bytes(res));
        adjust_budget(res, &res->budget.ram, plan_default_ram(now.available, now.total), now.total);
    }
}

static bool is_worth_compressing(const residency *res, const stream_model *model) {
    return !res->unified && res->device->ops == &cuda_ops && model->compression != COMPRESSION_REFUSED &&
           res->budget.vram >= model->needs.min_budget + MIN_COMPRESSED && res->streamed_bytes >= MIN_COMPRESSED;
}

static bool has_frames(const stream_model *model) {
    for (size_t i = 0; i < tl_checkpoint_describe(model->checkpoint)->file_count; i++)
        if (checkpoint_file(model->checkpoint, i)->frames) return true;
    return false;
}

/* Sets aside the codec's scratch space, and returns the bytes whose transfer a pass hides behind its compute. */
static uint64_t plan_compression(cyclic_policy *self, uint64_t min_budget) {
    residency *res = self->residency;
    double hidden = 0;
    bool decodes = false;
    for (stream_model *next = res->models; next; next = next->next) {
        if (!next->active) continue;
        decodes |= next->compression == COMPRESSION_ON || has_frames(next);
        hidden += (double)next->cyclic_bytes * pace_hidden_share(&cyclic_of(next)->pace);
    }
    const bool has_room = res->device->ops == &cuda_ops && res->budget.vram >= min_budget + GPU_CODEC_SCRATCH;
    res->codec_scratch = decodes && has_room ? GPU_CODEC_SCRATCH : 0;
    return (uint64_t)hidden;
}

/* By default RAM is pinned only from a model's second pass on: a text encoder often runs once. And a model that may be
 * compressed must be timed first. */
static void reserve_copies(cyclic_policy *self) {
    copies_evict_ram(self->residency, self->residency->budget.ram, true);
    EACH_BLOCK (next, self->residency) {
        const cyclic_model *model = cyclic_of(next->model);
        const bool early = self->requested.ram && model->started && !is_worth_compressing(self->residency, next->model);
        next->copy.wanted = next->plan.tier == TL_TIER_RAM && (early || model->passes);
        if (next->copy.wanted) copy_reserve(self->residency, next);
    }
}

/* Nothing is routed if the models fit, and only lookups if that makes them fit. */
static void choose_routed(residency *res, uint64_t scratch) {
    uint64_t bytes = scratch, lookups = 0;
    for (const stream_model *next = res->models; next; next = next->next) bytes += next->active ? next->bytes : 0;
    EACH_POOL (next, res) lookups += next->model->active && next->is_lookup && pool_is_sparse(next) ? next->bytes : 0;
    EACH_POOL (next, res)
        next->routed = next->model->active && res->device->ops->copy_on_stream && pool_prefers_routing(res, next) &&
                       bytes - (next->is_lookup ? 0 : lookups) > res->budget.vram;
}

static bool is_cyclic(const stream_block *block) {
    return block->model->active && !(block->table && block->table->pool->routed);
}

static size_t list_items(residency *res, bool with_routed, plan_item *items) {
    size_t count = 0;
    EACH_BLOCK (next, res)
        if (with_routed ? next->model->active : is_cyclic(next)) items[count++] = next->plan;
    return count;
}

static void apply_tiers(residency *res, const plan_item *items) {
    res->reread_bytes = res->streamed_bytes = 0;
    EACH_BLOCK (next, res) {
        next->plan.packed = is_cyclic(next) && items->packed;
        next->plan.tier = is_cyclic(next) ? items++->tier : next->model->active ? TL_TIER_ROUTED : TL_TIER_STORAGE;
        if (next->plan.tier == TL_TIER_ROUTED) copy_drop(res, next);
        if (is_cyclic(next) && next->plan.tier != TL_TIER_DEVICE) res->streamed_bytes += next->plan.bytes;
        if (is_cyclic(next) && next->plan.tier == TL_TIER_STORAGE) res->reread_bytes += next->stored_bytes;
    }
}

/* Also sets each model's `cyclic_bytes`. */
static uint64_t table_slot_bytes(residency *res) {
    uint64_t largest = 0;
    for (stream_model *next = res->models; next; next = next->next) next->cyclic_bytes = next->bytes;
    EACH_POOL (next, res) {
        if (next->routed) next->model->cyclic_bytes -= next->bytes;
        if (next->routed && !next->is_lookup) largest = larger(largest, next->largest_table);
    }
    return largest;
}

tl_status cyclic_update_plan(cyclic_policy *self, tl_error *error) {
    residency *res = self->residency;
    if (!res->replan) return TL_OK;
    update_budgets(self);
    plan_item *items = malloc(self->block_count * sizeof *items + 1);
    if (!items) return OUT_OF_MEMORY(error);
    EACH_BLOCK (next, res)
        if (next->copy.frames.work) copy_finish(res, next);
    EACH_BLOCK (next, res) {
        next->plan.was_resident = next->slot == &next->own;
        next->plan.packed_bytes =
            next->model->compression == COMPRESSION_ON && !next->claimed ? copy_packed_bytes(next) : 0;
    }

    /* Models that alternate may each fit alone, while their largest blocks and scratch do not fit together. */
    const plan_needs needs = plan_measure(items, list_items(res, true, items));
    choose_routed(res, needs.scratch);
    const size_t count = list_items(res, false, items);
    const plan_tables tables = {table_slot_bytes(res), needs.scratch - plan_measure(items, count).scratch};
    const uint64_t hidden = plan_compression(self, needs.min_budget);
    res->scratch = smaller(needs.scratch, res->budget.vram);
    tl_budget left = {larger(res->budget.vram - res->codec_scratch, needs.scratch), res->budget.ram};
    const plan_slots slots = plan_beside_tables(items, count, tables, &left, res->codec_scratch ? hidden : UINT64_MAX);
    apply_tiers(res, items);
    free(items);

    pools_set_budget(res, left);
    residency_set_slots(res, slots);
    reserve_copies(self);
    self->calm = 0;
    res->replan = false;
    return TL_OK;
}

tl_status cyclic_add_model(cyclic_policy *self, stream_model *model, tl_error *error) {
    residency *res = self->residency;
    TRY(cyclic_check_budget(self, self->requested, model, error));
    if (!array_reserve((void *)&self->blocks, &self->block_capacity, self->block_count + model->count,
                       sizeof(stream_block *)) ||
        !residency_reserve_victims(res, self->block_count + model->count))
        return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < model->count; i++) {
        model->blocks[i].number = self->block_count;
        self->blocks[self->block_count++] = &model->blocks[i];
    }
    /* Until a model is used, the plan that can be printed is for the largest. */
    const stream_model *planned = NULL;
    stream_model **link = &res->models;
    for (; *link; link = &(*link)->next) planned = (*link)->active ? *link : planned;
    *link = model;
    if (self->current || (planned && planned->bytes >= model->bytes)) return TL_OK;
    for (stream_model *next = res->models; next; next = next->next) next->active = next == model;
    res->replan = true;
    return TL_OK;
}

void cyclic_remove_model(cyclic_policy *self, stream_model *model) {
    residency *res = self->residency;
    for (size_t i = model->count; i-- > 0;) { /* from the end, where pinning has not begun */
        residency_evict(res, &model->blocks[i]);
        copy_drop(res, &model->blocks[i]);
        self->blocks[model->blocks[i].number] = NULL;
    }
    for (part_pool *next = model->pools; next; next = next->next) pool_empty(res, next);
    (void)residency_reserve_victims(res, 0);
    self->predicted_count = 0;
    stream_model **link = &res->models;
    while (*link != model) link = &(*link)->next;
    *link = model->next;
    if (self->current == cyclic_of(model)) self->current = NULL;
    if (self->latest && self->latest->model == model) self->latest = NULL;
    res->replan = true;
}

static bool alternates(const cyclic_policy *self, const cyclic_model *model) {
    return model->started && model->epoch == self->epoch && !model->ran_alone;
}

/* Models that alternate step by step, as a ControlNet and its UNet do, share one plan. Any other model is idle. */
static void choose_active(cyclic_policy *self, const cyclic_model *chosen) {
    for (stream_model *next = self->residency->models; next; next = next->next) {
        const bool active = next == &chosen->base || (alternates(self, chosen) && alternates(self, cyclic_of(next)));
        self->residency->replan |= next->active != active;
        next->active = active;
    }
}

static void switch_to(cyclic_policy *self, cyclic_model *model) {
    if (model == self->current) return;
    if (self->current) self->current->ran_alone = self->passes_alone >= LONG_RUN;
    choose_active(self, model);
    self->residency->replan |= !model->started;
    self->current = model;
    self->passes_alone = 0;
    model->started = true;
    model->epoch = self->epoch;
}

void cyclic_forget_evicted(cyclic_policy *self) {
    for (stream_model *next = self->residency->models; next; next = next->next) {
        bool on_device = false;
        for (size_t i = 0; i < next->count; i++)
            on_device |= next->blocks[i].slot || next->blocks[i].copy.on_device.size;
        if (!on_device) cyclic_of(next)->epoch = self->epoch - 1;
    }
}

/* A rare block has not been used since the last review, such as an encoder's while the decoder generates. */
static void mark_rare_blocks(residency *res, cyclic_model *model) {
    for (stream_block *next = model->base.blocks; next < model->base.blocks + model->base.count; next++) {
        const bool rare = next->last_use <= model->reviewed_at;
        if (next->plan.tier == TL_TIER_ROUTED) continue;
        res->replan |= next->plan.rare != rare;
        next->plan.rare = rare;
    }
    model->reviewed_at = res->clock;
}

/* Whatever made an allocation fail may have gone since. */
static void relax_oom_limit(cyclic_policy *self) {
    residency *res = self->residency;
    if (!res->oom_limit) return;
    const memory_info now = device_info(self);
    const uint64_t safe = res->unified ? default_vram(res, now) : plan_default_vram(now.available, now.total, true);
    if (safe <= res->oom_limit || res->budget.vram < res->oom_limit) return;
    res->oom_limit = safe;
    res->replan = true;
}

/* The kernels are loaded, and blocks measured, only once the GPU has been seen to wait for weights. */
static void time_latest_use(cyclic_policy *self, cyclic_model *model) {
    residency *res = self->residency;
    const stream_block *latest = self->latest;
    if (!latest || latest->model != &model->base) return;
    pace_add(&model->pace, latest->plan.bytes, os_now() - self->latest_began, latest->waited - self->latest_waited);
    if (model->base.compression != COMPRESSION_OFF || !pace_is_starved(&model->pace, model->base.cyclic_bytes) ||
        !is_worth_compressing(res, &model->base))
        return;
    gpu_kernels_prepare(res->device, &lossless_codec, CODEC_ENCODE);
    gpu_kernels_prepare(res->device, &lossless_codec, CODEC_DECODE);
    model->base.compression = COMPRESSION_ON;
    res->replan = true;
}

static void review_pace(cyclic_policy *self, cyclic_model *model) {
    residency *res = self->residency;
    const bool compresses = model->base.compression == COMPRESSION_ON;
    if (compresses && self->link_rate <= 0 && tl_measure_link(res->device, 0, NULL, &self->link_rate, NULL) != TL_OK)
        self->link_rate = 1; /* as if nothing were hidden: the GPU is full, and has been waiting */
    /* Blocks fill the RAM unevenly. */
    const double ram_share = 0.9 * (double)res->budget.ram / (double)(model->base.cyclic_bytes + 1);
    res->replan |= pace_end_pass(&model->pace, compresses ? self->link_rate : 0, res->reread_bytes ? ram_share : 1);
}

static void end_pass(cyclic_policy *self, cyclic_model *model) {
    review_pace(self, model);
    relax_oom_limit(self);
    self->residency->replan |= !model->passes++;
    /* Only after 2, 4, 8... passes, so that experts do not change places for ever. */
    if (model->passes > 1 && !(model->passes & (model->passes - 1))) mark_rare_blocks(self->residency, model);
    if (++self->passes_alone == LONG_RUN) {
        model->epoch = ++self->epoch;
        choose_active(self, model);
    }
    model->available_last_pass = model->available_this_pass;
    model->available_this_pass = model->pass_bytes = 0;
    model->pass_began = self->order.now;
}

void cyclic_record_use(cyclic_policy *self, stream_block *block) {
    cyclic_model *model = cyclic_of(block->model);
    switch_to(self, model);
    if (block->last_use > model->pass_began && model->pass_bytes >= model->base.cyclic_bytes / 4)
        end_pass(self, model);
    else
        time_latest_use(self, model);
    self->latest_began = os_now();
    self->latest_waited = block->waited;
    model->pass_bytes += block->plan.bytes;
    block->last_use = self->residency->clock = order_record(&self->order, block->number, block->last_use);
    block->uses++;
}

/* With no history to go by, the order in which the blocks were given. NULL for a block that has been removed. */
static stream_block *block_ahead(const cyclic_policy *self, const stream_block *from, bool by_history, size_t ahead) {
    if (by_history) return self->blocks[order_predict(&self->order, ahead)];
    const stream_model *model = from->model;
    return &model->blocks[((size_t)(from - model->blocks) + ahead) % model->count];
}

/* Sets each block's `next_use`, and lists the upcoming blocks that are not resident, from `first` uses after `from`. */
static size_t predict(cyclic_policy *self, const stream_block *from, size_t first, stream_block **upcoming) {
    const residency *res = self->residency;
    uint64_t horizon = MIN_HORIZON, bytes = 0;
    for (size_t i = 0; i < res->slot_plan.count; i++) horizon += res->slot_plan.sizes[i];
    while (self->predicted_count) self->predicted[--self->predicted_count]->next_use = 0;

    const bool by_history = first && self->order.match;
    size_t count = 0;
    for (size_t ahead = first; ahead < MAX_LOOKAHEAD && (bytes < horizon || count < 2); ahead++) {
        stream_block *next = block_ahead(self, from, by_history, ahead);
        if (!next || next->next_use || next->plan.tier == TL_TIER_ROUTED) continue;
        self->predicted[self->predicted_count++] = next;
        next->next_use = res->clock + 1 + ahead;
        if (next->slot == &next->own && !next->unused) continue;
        upcoming[count++] = next;
        bytes += next->plan.bytes;
    }
    return count;
}

/* An upcoming block that finds no slot is skipped, so that PCIe stays busy with later ones. */
static tl_status plan_and_fetch(cyclic_policy *self, stream_block *from, size_t first, bool demand, tl_error *error) {
    residency *res = self->residency;
    stream_block *upcoming[MAX_LOOKAHEAD];
    TRY(cyclic_update_plan(self, error));
    if (self->calm && first && from->slot) {
        self->calm--;
        return TL_OK;
    }
    const size_t count = predict(self, from, first, upcoming);
    self->calm = count || res->streamed_bytes ? 0 : MAX_LOOKAHEAD; /* half as many uses: each predicts twice */
    if (demand && !from->slot) TRY(residency_demand(res, from, error));
    for (size_t i = 0; i < count && !res->replan; i++)
        if (!upcoming[i]->slot) residency_prefetch(res, upcoming[i]);
    return TL_OK;
}

tl_status cyclic_enter(cyclic_policy *self, stream_model *model, tl_error *error) {
    switch_to(self, cyclic_of(model));
    return cyclic_update_plan(self, error);
}

tl_status cyclic_prefetch(cyclic_policy *self, stream_block *block, tl_error *error) {
    switch_to(self, cyclic_of(block->model));
    return plan_and_fetch(self, block, 0, false, error);
}

tl_status cyclic_acquire(cyclic_policy *self, stream_block *block, tl_error *error) {
    self->latest = block;
    return plan_and_fetch(self, block, 1, true, error);
}

tl_status cyclic_release(cyclic_policy *self, tl_error *error) {
    cyclic_model *model = self->current;
    if (!self->latest || !model) return TL_OK;
    if (os_now() - self->polled_at > MEMORY_POLL_SECONDS || !model->available_this_pass) update_budgets(self);
    if (!model->available_this_pass) model->available_this_pass = UINT64_MAX; /* the budget was given */
    return plan_and_fetch(self, self->latest, 1, false, error);
}
