/* How the caller's parts make up the layers of a block. Pure arithmetic. */
#pragma once

#include "base/arena.h"
#include "engine/extent.h"
#include "kv/format.h"

/* Blocks that differ only in their pages share one. */
typedef struct kv_shape {
    const tl_kv_part *parts;
    size_t part_count, page_count;
    kv_header header; /* with no names and no sums */
    uint64_t bytes;   /* in all layers */
    uint64_t layout;
    size_t frame_count;  /* 0 unless a put would compress it */
    uint64_t entry_size; /* the most that a put writes */
} kv_shape;

/* Checks a block's parts, and copies them into `memory`. */
tl_status kv_shape_read(const tl_kv_block *block, uint64_t dtypes, arena *memory, kv_shape **shape, tl_error *error);

/* Has a put write version 2. */
void kv_shape_compress(kv_shape *self);

/* Plain bytes, integers and tiny blocks would gain nothing, so they stay in version 1, which any release can read. */
bool kv_shape_is_compressible(const kv_shape *self);

/* Fills an extent for each layer, and the regions that they point to: at most one for each part. An extent has the
 * dtype of its largest part. */
void kv_shape_extents(const kv_shape *self, const uint64_t *pages, storage_file *file, uint64_t offset, region *regions,
                      extent *extents);

/* The end of the batch that starts at layer `first`: as many layers as fit one chunk, and at least one. */
uint32_t kv_batch_end(const extent *layers, uint32_t count, uint32_t first, uint64_t chunk_size, uint64_t alignment);
