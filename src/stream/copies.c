#include "stream/copies.h"

#include <stdlib.h>

#include "base/arithmetic.h"
#include "device/fence_set.h"
#include "device/gpu_codec.h"
#include "engine/engine.h"
#include "stream/pools.h"

/* Less than this is not worth a kernel's time. GGUF's types stay below it. */
static const double MIN_RATIO = 1.1;

static const double BF16_RATIO = 1.5;

static bool is_pinned(const pinned_block *ram) {
    return ram && ram->file;
}

uint64_t copy_packed_bytes(const stream_block *block) {
    const stream_model *model = block->model;
    const double ratio = model->packed_bytes ? (double)model->measured_bytes / (double)model->packed_bytes : BF16_RATIO;
    const double bytes =
        block->copy.frames.bytes ? (double)block->copy.frames.bytes : (double)block->plan.bytes / ratio;
    return bytes * MIN_RATIO <= (double)block->plan.bytes ? (uint64_t)bytes : 0;
}

static tl_status make_transfer(const residency *self, tl_priority priority, tl_transfer **transfer, tl_error *error) {
    const tl_transfer_options options = {.size = sizeof options, .io = TL_IO_AUTO, .priority = priority};
    return tl_transfer_create(self->device->engine, &options, transfer, error);
}

static tl_status add_plain(tl_transfer *transfer, const stream_block *block, direction way, tl_error *error) {
    extent *whole = malloc(sizeof *whole);
    if (!whole) return OUT_OF_MEMORY(error);
    *whole = (extent){.file = block->copy.ram->file,
                      .size = block->plan.bytes,
                      .memory = block->slot->memory,
                      .unfenced = way == IO_WRITE}; /* the caller only reads the slot */
    return transfer_add(transfer, way, whole, 1, error);
}

tl_status copy_fetch(const residency *self, stream_block *block, tl_priority priority, tl_error *error) {
    if (block->copy.form == COPY_ON_DEVICE) return packed_decode(block, error);
    TRY(make_transfer(self, priority, &block->fetch, error));
    return block->copy.form == COPY_PLAIN ? add_plain(block->fetch, block, IO_READ, error)
                                          : packed_load(block->fetch, block, block->copy.decoded, error);
}

static void finish_download(block_copy *copy) {
    copy->ready = tl_transfer_wait(copy->download, TL_FOREVER, NULL) == TL_OK;
    tl_transfer_destroy(copy->download);
    copy->download = NULL;
}

static void finish_measuring(residency *self, stream_block *block) {
    if (!packed_finish(block)) return;
    block->model->measured_bytes += block->plan.bytes;
    block->model->packed_bytes += block->copy.frames.bytes;
    self->replan |= block->plan.packed; /* the plan went by a guess */
}

static void finish_packing(stream_block *block) {
    block_copy *copy = &block->copy;
    copy->ready = packed_finish(block) &&
                  (copy->form == COPY_ON_DEVICE || packed_open(block, copy->ram->file, &copy->decoded, NULL) == TL_OK);
}

void copy_finish(residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    if (copy->download) finish_download(copy);
    if (copy->frames.work && copy->frames.bytes) finish_packing(block);
    if (copy->frames.work) finish_measuring(self, block);
}

static pinned_block *take_ram(residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    if (block_is_fetching(block) && copy->ready) residency_evict(self, block);
    copy_finish(self, block);
    pinned_block *ram = copy->ram;
    storage_release(copy->decoded);
    copy->ram = NULL;
    copy->decoded = NULL;
    copy->ready = false;
    return ram;
}

void copy_drop(residency *self, stream_block *block) {
    pinned_block *ram = take_ram(self, block);
    residency_free(self, &block->copy.on_device);
    if (!ram) return;
    self->used.ram -= ram->size;
    pinned_release(ram);
}

static int ram_priority(const stream_block *block) {
    return block->model->active + (block->plan.tier == TL_TIER_RAM);
}

/* Idle models' copies go first, then unplanned ones. Ties go to the last, which may not even be pinned yet. */
static stream_block *ram_to_evict(const residency *self) {
    stream_block *best = NULL;
    int lowest = 1;
    EACH_BLOCK (next, self) {
        const int priority = ram_priority(next);
        if (next->copy.ram && priority <= lowest) best = next, lowest = priority;
    }
    return best;
}

/* In the same order, but with one scan for each class. */
void copies_evict_ram(residency *self, uint64_t keep, bool even_planned) {
    for (int priority = 0; priority <= 1 + even_planned && self->used.ram > keep; priority++) {
        while (self->used.ram > keep && pools_free_slab(self, IN_RAM, priority == 2)) continue;
        for (stream_model *model = self->models; model; model = model->next)
            for (stream_block *next = model->blocks + model->count; self->used.ram > keep && next-- > model->blocks;)
                if (next->copy.ram && ram_priority(next) == priority) copy_drop(self, next);
    }
}

/* RAM of nearly the right size is reused without pinning again, as between a model's experts. */
void copy_reserve(residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    const uint64_t size = block->plan.packed ? copy->frames.bytes : block->plan.bytes;
    if (copy->ram || copy->on_device.size || !size) return;
    copy->form = block->plan.packed ? COPY_PACKED : COPY_PLAIN;
    while (!copy->ram && self->used.ram + size > self->budget.ram) {
        if (pools_free_slab(self, IN_RAM, false)) continue;
        stream_block *victim = ram_to_evict(self);
        if (!victim) return;
        if (victim->copy.ram->size - size <= size / 64)
            copy->ram = take_ram(self, victim);
        else
            copy_drop(self, victim);
    }
    if (copy->ram) return;
    copy->ram = pinned_request(self->device, size);
    if (copy->ram) self->used.ram += size;
}

/* A compressed copy in RAM serves a plan for a plain one. */
static bool is_wrong_form(const stream_block *block) {
    const block_copy *copy = &block->copy;
    const tl_tier tier = block->plan.tier;
    if (copy->on_device.size) return tier == TL_TIER_RAM || tier == TL_TIER_DEVICE;
    if (!copy->ram || !copy->frames.bytes) return false;
    return tier == TL_TIER_COMPRESSED || (tier == TL_TIER_RAM && block->plan.packed && copy->form == COPY_PLAIN);
}

static bool has_kernels(residency *self, stream_model *model) {
    const tl_status encodes = gpu_codec_wait(self->device, &lossless_codec, CODEC_ENCODE, 0, NULL);
    const tl_status status = encodes ? encodes : gpu_codec_wait(self->device, &lossless_codec, CODEC_DECODE, 0, NULL);
    if (status == TL_OK || status == TL_PENDING) return status == TL_OK;
    model->compression = COMPRESSION_REFUSED;
    self->replan = true;
    return false;
}

/* The allocator may hand out memory that work on its stream still uses. */
static void pack_on_device(residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    if (!copy->on_device.size && !residency_allocate(self, &copy->on_device, copy->frames.bytes + CODEC_ALIGNMENT))
        return;
    copy->form = COPY_ON_DEVICE;
    if (device_wait_for_stream(self->device, copy->on_device.memory.stream, NULL) != TL_OK) return;
    const device_buffer into = packed_device_buffer(copy->on_device.memory);
    packed_start(block, &into);
}

static void download(const residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    if (make_transfer(self, TL_PRIORITY_NORMAL, &copy->download, NULL) != TL_OK) return;
    transfer_hide(copy->download);
    if (add_plain(copy->download, block, IO_WRITE, NULL) == TL_OK) return;
    tl_transfer_destroy(copy->download);
    copy->download = NULL;
}

static bool is_busy(const block_copy *copy) {
    if (copy->download) return tl_transfer_wait(copy->download, 0, NULL) == TL_PENDING;
    return !gpu_codec_is_done(copy->frames.work);
}

/* After a failure the block keeps coming from where it did, and its next use tries again. A model is compressed because
 * its GPU waits for weights, so waiting here for a size or for RAM costs less than another trip to storage. */
void copy_advance(residency *self, stream_block *block) {
    block_copy *copy = &block->copy;
    if (block->claimed || is_busy(copy)) return;
    copy_finish(self, block);
    if (!copy->frames.bytes && block->model->compression == COMPRESSION_ON && has_kernels(self, block->model)) {
        packed_start(block, NULL);
        if (!block->plan.packed && !copy->wanted) return;
        copy_finish(self, block);
    }
    if (is_wrong_form(block)) copy_drop(self, block);
    if (copy->wanted) copy_reserve(self, block);
    if (copy->ready) return;

    if (block->plan.tier == TL_TIER_COMPRESSED) {
        if (copy->frames.bytes) pack_on_device(self, block);
    } else if (copy->ram && copy->form == COPY_PACKED) {
        pinned_wait(copy->ram);
        if (is_pinned(copy->ram)) packed_start(block, copy->ram->file->pinned);
    } else if (is_pinned(copy->ram)) {
        download(self, block);
    }
}

void copies_collect_warnings(residency *self) {
    bool warned = false; /* the first failure stands for all */
    EACH_BLOCK (next, self) {
        const pinned_block *ram = next->copy.ram;
        if (ram && ram->failed && !warned) {
            (void)text_list_warn(&self->warnings, NULL, "some blocks stay in storage, since %s", ram->failure.message);
            warned = true;
        }
        const device_buffer *pinned = is_pinned(ram) ? ram->file->pinned : NULL;
        if (pinned && pinned->slower[0]) (void)text_list_warn(&self->warnings, NULL, "%s", pinned->slower);
    }
}

uint64_t copies_pinned_bytes(const residency *self) {
    uint64_t bytes = pools_pinned_bytes(self);
    EACH_BLOCK (next, self) bytes += is_pinned(next->copy.ram) ? next->copy.ram->size : 0;
    return bytes;
}
