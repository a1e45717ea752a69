/* The plan, and where the time went: as numbers and as text. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/builder.h"
#include "engine/engine.h"
#include "stream/copies.h"
#include "stream/streamer.h"

enum { TIERS = TL_TIER_ROUTED + 1, WAITS_SHOWN = 3, MAX_MAP_BLOCKS = 200 };

/* Idling for less than this fraction of the time is not worth advice. */
static const double NOTABLE_IDLE = 0.05;

typedef struct escaped {
    char text[128];
} escaped;

static escaped escape(const char *text) {
    escaped out;
    tl_text_escape(out.text, sizeof out.text, text, strlen(text));
    return out;
}

static tl_tier current_tier(const stream_block *block) {
    if (block->slot == &block->own && !block_is_fetching(block) && !block->partial) return TL_TIER_DEVICE;
    if (block->plan.tier == TL_TIER_ROUTED) return TL_TIER_ROUTED;
    return !block->copy.ready ? TL_TIER_STORAGE : block->copy.ram ? TL_TIER_RAM : TL_TIER_COMPRESSED;
}

static void print_model(builder *out, const residency *self, const stream_model *model) {
    builder_print(out, "%s: %s in %zu block%s", escape(model->name).text, tl_size_format(model->bytes).text,
                  model->count, model->count == 1 ? "" : "s");
    if (!model->active) {
        builder_print(out, ", idle\n");
        return;
    }
    uint64_t bytes[TIERS] = {0}, in_ram = 0;
    for (const stream_block *next = model->blocks; next < model->blocks + model->count; next++) {
        bytes[next->plan.tier] += next->plan.bytes;
        if (next->plan.tier == TL_TIER_RAM) in_ram += next->plan.packed ? next->plan.packed_bytes : next->plan.bytes;
    }
    builder_print(out, "; %s stay on %s (#)", tl_size_format(bytes[TL_TIER_DEVICE]).text, self->device->label);
    if (bytes[TL_TIER_COMPRESSED])
        builder_print(out, ", %s stay there compressed (=)", tl_size_format(bytes[TL_TIER_COMPRESSED]).text);
    if (bytes[TL_TIER_ROUTED])
        builder_print(out, ", %s are fetched by expert or row (r)", tl_size_format(bytes[TL_TIER_ROUTED]).text);
    if (!self->unified) builder_print(out, ", %s stream from pinned RAM (+)", tl_size_format(bytes[TL_TIER_RAM]).text);
    if (in_ram < bytes[TL_TIER_RAM]) builder_print(out, " compressed to %s", tl_size_format(in_ram).text);
    builder_print(
        out, ", %s stream from storage (.)\n  blocks, first to last: ", tl_size_format(bytes[TL_TIER_STORAGE]).text);
    for (size_t i = 0; i < smaller(model->count, MAX_MAP_BLOCKS); i++)
        builder_add(out, &".+#=r"[model->blocks[i].plan.tier], 1);
    builder_print(out, "%s\n", model->count > MAX_MAP_BLOCKS ? " and so on" : "");
}

static void print_plan(builder *out, const residency *self) {
    uint64_t slot_bytes = self->slot_plan.table_count * self->slot_plan.table_size;
    for (size_t i = 0; i < self->slot_plan.count; i++) slot_bytes += self->slot_plan.sizes[i];
    builder_print(out, "Budget: %s on %s", tl_size_format(self->budget.vram).text, self->device->label);
    if (!self->unified) builder_print(out, ", and %s of pinned RAM", tl_size_format(self->budget.ram).text);
    builder_print(out, "\n");
    if (slot_bytes)
        builder_print(out, "  %s of the device budget is reusable buffers for streamed blocks (%zu)\n",
                      tl_size_format(slot_bytes).text, self->slot_plan.count + self->slot_plan.table_count);
    if (self->scratch)
        builder_print(out, "  %s of the device budget is for dequantised weights\n",
                      tl_size_format(self->scratch).text);
    if (self->codec_scratch)
        builder_print(out, "  %s of the device budget is for decompressing\n",
                      tl_size_format(self->codec_scratch).text);
    for (const stream_model *next = self->models; next; next = next->next) print_model(out, self, next);
}

static void print_longest_waits(builder *out, const residency *self) {
    const stream_block *shown = NULL;
    for (int i = 0; i < WAITS_SHOWN; i++) {
        const stream_block *longest = NULL;
        EACH_BLOCK (next, self)
            if (next->waited > (longest ? longest->waited : 0) && (!shown || next->waited < shown->waited))
                longest = next;
        if (!longest) break;
        builder_print(out, "%s%s %.3f s", shown ? ", " : "\n  longest waits: ", escape(longest->name).text,
                      longest->waited);
        shown = longest;
    }
}

static void print_advice(builder *out, const residency *self) {
    if (self->routed.from_storage && !self->unified)
        builder_print(out, "To wait less, raise ram= or vram=, so that more experts are cached.\n");
    else if (!self->slot_plan.count && !self->slot_plan.table_count && !self->routed.passes)
        builder_print(out, "Every weight in use fits on the device, so only the first step waits.\n");
    else if (self->reread_bytes && !self->unified)
        builder_print(out,
                      "To wait less, raise ram= or vram=, so that fewer weights come from storage at each step.\n");
    else
        builder_print(out, "To wait less, raise %s=, or use FP8 or GGUF weights.\n", self->budget_name);
}

static void print_routed(builder *out, const residency *self) {
    const tl_routed_report *routed = &self->routed;
    const double percent = (double)(routed->from_device + routed->from_ram + routed->from_storage) / 100;
    if (percent <= 0) return;
    builder_print(out, "Experts: %.1f%% were cached on %s", (double)routed->from_device / percent, self->device->label);
    if (!self->unified) builder_print(out, ", %.1f%% in pinned RAM", (double)routed->from_ram / percent);
    builder_print(out, ", and %.1f%% came from storage; %s moved a pass (a token)\n",
                  (double)routed->from_storage / percent, tl_size_format(routed->bytes / routed->passes).text);
}

static void print_time(builder *out, const tl_streamer *self) {
    const residency *res = &self->residency;
    const double seconds = self->latest_use - self->first_use;
    if (seconds <= 0) return;
    const uint64_t moved = res->bytes_from_ram + res->bytes_from_storage;
    builder_print(out, "Transferred in %.3f s, over all passes: %s from storage and %s from RAM (%s/s)\n", seconds,
                  tl_size_format(res->bytes_from_storage).text, tl_size_format(res->bytes_from_ram).text,
                  tl_size_format((uint64_t)((double)moved / seconds)).text);
    if (res->bytes_unused)
        builder_print(out, "  %s of that was prefetched but not used\n", tl_size_format(res->bytes_unused).text);
    print_routed(out, res);
    builder_print(out, "%s was idle for %.3f s (%.0f%% of the time), waiting for weights", res->device->label,
                  self->idle_seconds, fmin(100, 100 * self->idle_seconds / seconds));
    print_longest_waits(out, res);
    if (self->overlapped_seconds >= 0.001)
        builder_print(out, "\n  another %.3f s of transfers were hidden behind compute", self->overlapped_seconds);
    builder_print(out, "\n");
    if (self->idle_seconds > NOTABLE_IDLE * seconds) print_advice(out, res);
}

typedef struct snapshot {
    const tl_streamer *streamer;
    const char *text;
} snapshot;

static const tl_block_report *pack_block(packer *out, const stream_block *block) {
    const tl_block_report report = {.number = block->number,
                                    .model = packer_text(out, block->model->name),
                                    .name = packer_text(out, block->name),
                                    .bytes = block->plan.bytes,
                                    .planned = block->plan.tier,
                                    .current = current_tier(block),
                                    .uses = block->uses,
                                    .waited_seconds = block->waited};
    return packer_add(out, &report, sizeof report);
}

static void pack(packer *out, const void *from) {
    const tl_streamer *self = ((const snapshot *)from)->streamer;
    const residency *res = &self->residency;
    tl_streamer_report *placed = packer_add(out, NULL, sizeof *placed);
    tl_streamer_report report = {.budget = res->budget,
                                 .used = {res->used.vram, copies_pinned_bytes(res)},
                                 .bytes_from_ram = res->bytes_from_ram,
                                 .bytes_from_storage = res->bytes_from_storage,
                                 .bytes_unused = res->bytes_unused,
                                 .surprises = res->misses,
                                 .routed = res->routed,
                                 .seconds = self->latest_use - self->first_use,
                                 .waited_seconds = self->idle_seconds,
                                 .warning_count = res->warnings.count,
                                 .text = packer_text(out, ((const snapshot *)from)->text)};
    for (const stream_model *next = res->models; next; next = next->next)
        report.least_vram = larger(report.least_vram, next->needs.min_budget);

    const tl_block_report **blocks =
        (const tl_block_report **)packer_add(out, NULL, self->policy.block_count * sizeof(void *));
    EACH_BLOCK (next, res) {
        const tl_block_report *packed = pack_block(out, next);
        if (blocks) blocks[report.block_count++] = packed;
    }
    const char **warnings = (const char **)packer_add(out, NULL, res->warnings.count * sizeof(char *));
    for (size_t i = 0; i < res->warnings.count; i++) {
        const char *packed = packer_text(out, res->warnings.items[i]);
        if (warnings) warnings[i] = packed;
    }
    report.blocks = blocks;
    report.warnings = warnings;
    if (placed) *placed = report;
}

tl_status tl_streamer_stats(tl_streamer *streamer, tl_streamer_report **report, tl_error *error) {
    TRY(engine_check(streamer->engine, error));
    TRY(cyclic_update_plan(&streamer->policy, error));
    copies_collect_warnings(&streamer->residency);
    builder out = {0};
    print_plan(&out, &streamer->residency);
    print_time(&out, streamer);
    for (size_t i = 0; i < streamer->residency.warnings.count; i++)
        builder_print(&out, "Warning: %s\n", streamer->residency.warnings.items[i]);
    char *text = builder_finish(&out);
    *report = text ? pack_into_one_block(pack, &(snapshot){streamer, text}) : NULL;
    free(text);
    return *report ? TL_OK : OUT_OF_MEMORY(error);
}
