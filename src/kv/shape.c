#include "kv/shape.h"

#include <inttypes.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "codec/frame.h"

static const uint64_t MAX_BLOCK_SIZE = 1024 * GIB;

static tl_status check_part(const tl_kv_part *parts, size_t index, tl_error *error) {
    const tl_kv_part *self = &parts[index];
    if (!self->memory.device || (self->size && !self->memory.base))
        return FAIL(error, TL_ERROR_ARGUMENT, "part %zu names no device or no memory", index);
    if (self->memory.device != parts->memory.device || self->memory.stream != parts->memory.stream)
        return FAIL(error, TL_ERROR_ARGUMENT, "part %zu is not on the device and stream of the first", index);
    if (index ? self->layer - self[-1].layer > 1 : self->layer != 0)
        return FAIL(error, TL_ERROR_ARGUMENT,
                    "part %zu is of layer %" PRIu32 ", but layers count from 0 and rise by 0 or 1 from part to part",
                    index, self->layer);
    if (self->layer >= KV_MAX_LAYERS) return FAIL(error, TL_ERROR_ARGUMENT, "it has over %d layers", KV_MAX_LAYERS);
    return TL_OK;
}

static uint64_t count_frames(const kv_shape *self) {
    uint64_t count = 0;
    for (size_t i = 0; i < self->header.layer_count; i++) count += kv_frames_in(self->header.layers[i].size);
    return count;
}

bool kv_shape_is_compressible(const kv_shape *self) {
    bool has_floats = false;
    for (size_t i = 0; i < self->part_count; i++) has_floats |= frame_width(self->parts[i].dtype) != 0;
    return has_floats && self->bytes >= KV_SUM_UNIT && count_frames(self) <= KV_MAX_FRAMES;
}

void kv_shape_compress(kv_shape *self) {
    self->frame_count = count_frames(self);
    self->header.size = kv_framed_header_size(self->header.layer_count, self->frame_count);

    /* A frame grows by under 32 bytes. A page of padding follows at least 512 KiB or 128 frames. */
    self->entry_size = self->header.size + self->bytes + self->bytes / 128 + 64 * self->frame_count;
}

static tl_status add_up_sizes(kv_shape *self, tl_error *error) {
    for (const tl_kv_part *next = self->parts; next < self->parts + self->part_count; next++) {
        uint64_t bytes;
        if (!checked_multiply(next->size, larger(next->rows, 1), &bytes) ||
            !checked_multiply(bytes, self->page_count, &bytes) || bytes > MAX_BLOCK_SIZE - self->bytes)
            return FAIL(error, TL_ERROR_ARGUMENT, "its parts add up to over %s", tl_size_format(MAX_BLOCK_SIZE).text);
        self->header.layers[next->layer].size += bytes;
        self->bytes += bytes;
    }
    self->header.size =
        (self->header.dtypes ? kv_typed_header_size : kv_header_size)(self->header.layer_count, self->bytes);
    self->layout = kv_header_layout(&self->header);
    self->entry_size = self->header.size + self->bytes;
    return TL_OK;
}

tl_status kv_shape_read(const tl_kv_block *block, uint64_t dtypes, arena *memory, kv_shape **shape, tl_error *error) {
    const size_t count = block->part_count;
    if (!block->parts || !count) return FAIL(error, TL_ERROR_ARGUMENT, "it has no parts");
    if (block->pages && !block->page_count) return FAIL(error, TL_ERROR_ARGUMENT, "its list of pages is empty");
    for (size_t i = 0; i < count; i++) TRY(check_part(block->parts, i, error));

    const uint32_t layer_count = block->parts[count - 1].layer + 1;
    kv_shape *self =
        arena_allocate(memory, 1, sizeof *self + count * sizeof(tl_kv_part) + layer_count * sizeof(kv_layer));
    if (!self) return OUT_OF_MEMORY(error);
    tl_kv_part *parts = (tl_kv_part *)(self + 1);
    kv_layer *layers = (kv_layer *)(parts + count);
    for (size_t i = 0; i < count; i++) parts[i] = block->parts[i];
    *self = (kv_shape){.parts = parts,
                       .part_count = count,
                       .page_count = block->pages ? block->page_count : 1,
                       .header = {.layers = layers, .layer_count = layer_count, .dtypes = dtypes}};
    *shape = self;
    return add_up_sizes(self, error);
}

void kv_shape_extents(const kv_shape *self, const uint64_t *pages, storage_file *file, uint64_t offset, region *regions,
                      extent *extents) {
    const tl_kv_part *next = self->parts, *end = next + self->part_count;
    for (uint32_t layer = 0; layer < self->header.layer_count; offset += extents[layer++].size) {
        extents[layer] = (extent){.file = file,
                                  .offset = offset,
                                  .size = self->header.layers[layer].size,
                                  .memory = {.device = next->memory.device},
                                  .regions = regions,
                                  .unfenced = true};
        for (uint64_t largest = 0; next < end && next->layer == layer; next++) {
            if (!next->size) continue;
            const uint64_t bytes = next->size * larger(next->rows, 1);
            if (bytes > largest) extents[layer].from = extents[layer].to = next->dtype;
            largest = larger(largest, bytes);
            *regions++ = (region){.base = next->memory.base,
                                  .offset = next->memory.offset,
                                  .size = next->size,
                                  .rows = larger(next->rows, 1),
                                  .stride = next->stride,
                                  .pages = pages,
                                  .page_count = self->page_count,
                                  .page_stride = next->page_stride};
            extents[layer].region_count++;
        }
    }
}

uint32_t kv_batch_end(const extent *layers, uint32_t count, uint32_t first, uint64_t chunk_size, uint64_t alignment) {
    const uint64_t start = round_down(layers[first].offset, alignment);
    uint32_t end = first + 1;
    while (end < count && layers[end].offset + layers[end].size - start <= chunk_size) end++;
    return end;
}
