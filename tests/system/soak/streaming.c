#include "system/soak/activities.h"

#include "base/arithmetic.h"
#include "device/fence_set.h"

/* It ends with blocks on their way. */
void stream(actor *self) {
    const tl_streamer_options options = {.size = sizeof options, .budget = {3 << 20, 1 + below(self, 4 << 20)}};
    tl_checkpoint *checkpoint = open_model(self);
    tl_target targets[TENSORS];
    tl_block blocks[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        targets[i] = target_for(self, checkpoint, i, (tl_memory){0});
        blocks[i] = (tl_block){.name = "block", .targets = &targets[i], .target_count = 1};
    }
    tl_streamer *streamer;
    size_t first;
    MUST(tl_streamer_create(self->site->device, &options, &streamer, &self->error));
    MUST(tl_streamer_add(streamer, "model", checkpoint, blocks, TENSORS, &first, &self->error));
    for (size_t step = below(self, 3 * TENSORS), next = 0; step; step--) {
        tl_memory memory;
        MUST(tl_streamer_acquire(streamer, first + next, TL_FOREVER, &memory, &self->error));
        require_bytes(self, memory, self->site->truth->bytes + self->site->truth->starts[next], targets[next].bytes);
        MUST(tl_streamer_release(streamer, first + next, NULL, !below(self, 8), &self->error));
        if (!below(self, 16)) MUST(tl_streamer_trim(streamer, (tl_budget){0}, &self->error));
        next = below(self, 8) ? (next + 1) % TENSORS : below(self, TENSORS);
    }
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
}

/* Only large models are compressed, so each block's rows end a slot of this size. */
static const uint64_t SLOT = 128 * MIB;
enum { BLOCKS = 6, BLOCK_ROWS = LARGE_ROWS / BLOCKS };

/* RAM has no room for a plain block. */
static tl_budget any_large_budget(actor *self) {
    return (tl_budget){3 * SLOT + below(self, 2 * SLOT), below(self, 3) ? SLOT - 1 : TL_NO_BYTES};
}

static void count_compressed(actor *self, tl_streamer *streamer) {
    tl_streamer_report *report;
    MUST(tl_streamer_stats(streamer, &report, &self->error));
    for (size_t i = 0; i < report->block_count; i++) {
        sightings[COMPRESSED_ON_GPU] += report->blocks[i]->current == TL_TIER_COMPRESSED;
        sightings[COMPRESSED_IN_RAM] += report->blocks[i]->current == TL_TIER_RAM;
    }
    tl_free(report);
}

/* The first passes compute nothing, so the GPU is starved, which turns compression on. */
void stream_large(actor *self) {
    enum { STARVED_PASSES = 3 };
    const tl_streamer_options options = {.size = sizeof options, .budget = any_large_budget(self)};
    tl_checkpoint *checkpoint = open_large(self);
    tl_range slices[BLOCKS][2];
    tl_target targets[BLOCKS];
    tl_block blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        targets[i] = large_rows(self, i * BLOCK_ROWS, BLOCK_ROWS, slices[i]);
        targets[i].memory.offset = SLOT - targets[i].bytes;
        blocks[i] = (tl_block){.name = "block", .targets = &targets[i], .target_count = 1};
    }
    tl_streamer *streamer;
    size_t first;
    MUST(tl_streamer_create(self->site->device, &options, &streamer, &self->error));
    MUST(tl_streamer_add(streamer, "large", checkpoint, blocks, BLOCKS, &first, &self->error));
    for (size_t step = 0, steps = (STARVED_PASSES + 1) * BLOCKS + below(self, BLOCKS); step < steps; step++) {
        const tl_target *target = &targets[step % BLOCKS];
        tl_memory memory;
        if (step == (size_t)STARVED_PASSES * BLOCKS) count_compressed(self, streamer);
        MUST(tl_streamer_acquire(streamer, first + step % BLOCKS, TL_FOREVER, &memory, &self->error));
        if (step / BLOCKS >= STARVED_PASSES)
            require_bytes(self, after(memory, target->memory.offset),
                          self->site->truth->large + step % BLOCKS * target->bytes, target->bytes);
        MUST(tl_streamer_release(streamer, first + step % BLOCKS, NULL, false, &self->error));
        if (!below(self, 32)) MUST(tl_streamer_resize(streamer, any_large_budget(self), &self->error));
    }
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
}

/* Each row of the large matrix is an expert. */
enum { TABLES = 4, EXPERTS = 12 };

static bool interrupts(void *context) {
    return !below(context, 4);
}

static void use_experts(actor *self, tl_streamer *streamer, size_t first, size_t table) {
    const truth *model = self->site->truth;
    const bool whole = !below(self, 8);
    size_t chosen[EXPERTS], count = 0;
    for (size_t i = 0; i < EXPERTS; i++)
        if (whole || !below(self, 2 + (unsigned)i)) chosen[count++] = i;
    tl_memory memory;
    const tl_status status = whole
                                 ? tl_streamer_acquire(streamer, first + table, TL_FOREVER, &memory, &self->error)
                                 : tl_streamer_acquire_parts(streamer, first + table, chosen, count, NULL,
                                                             &(tl_interrupt){interrupts, self}, &memory, &self->error);
    REQUIRE(status == TL_OK || status == TL_ERROR_CANCELLED || is_excused(status), self->error.message);
    if (status != TL_OK) return;
    MUST(device_wait_for_stream(memory.device, NULL, &self->error));
    for (size_t i = 0; i < count; i++)
        require_bytes(self, after(memory, chosen[i] * model->row_bytes),
                      model->large + (table * EXPERTS + chosen[i]) * model->row_bytes, model->row_bytes);
    MUST(tl_streamer_release(streamer, first + table, NULL, false, &self->error));
}

void route(actor *self) {
    const uint64_t row = self->site->truth->row_bytes;
    const tl_streamer_options options = {
        .size = sizeof options,
        .budget = {(EXPERTS + below(self, 2 * EXPERTS)) * row, 1 + below(self, TABLES * EXPERTS) * row}};
    tl_checkpoint *checkpoint = open_large(self);
    tl_range slices[TABLES * EXPERTS][2];
    tl_target targets[TABLES * EXPERTS];
    size_t owners[TABLES * EXPERTS];
    tl_block tables[TABLES];
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        owners[i] = i % EXPERTS;
        targets[i] = large_rows(self, i, 1, slices[i]);
        targets[i].memory.offset = owners[i] * row;
    }
    for (size_t i = 0; i < TABLES; i++)
        tables[i] = (tl_block){"experts", targets + i * EXPERTS, EXPERTS, .parts = EXPERTS, .target_parts = owners};
    tl_streamer *streamer;
    tl_streamer_report *report;
    size_t first;
    MUST(tl_streamer_create(self->site->device, &options, &streamer, &self->error));
    MUST(tl_streamer_add(streamer, "mixture", checkpoint, tables, TABLES, &first, &self->error));
    for (size_t step = 0, steps = below(self, 8 * TABLES); step < steps; step++) {
        use_experts(self, streamer, first, step % TABLES);
        if (!below(self, 32)) MUST(tl_streamer_trim(streamer, (tl_budget){0}, &self->error));
    }
    MUST(tl_streamer_stats(streamer, &report, &self->error));
    sightings[CACHED_EXPERT] += (unsigned)(report->routed.from_device + report->routed.from_ram);
    tl_free(report);
    tl_streamer_destroy(streamer);
    tl_checkpoint_close(checkpoint);
}
