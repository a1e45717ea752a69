/* Writes that compress. Workers encode a chunk of frames each, on the GPU if it can, and then take their places in the
 * file in order. Every chunk starts on a block, so it is one direct write from the start of its staging buffer. */
#pragma once

#include "codec/codec.h"
#include "engine/extent.h"

struct move;

/* Serves every extent of one batch, and lasts until that has ended. Each extent is cut into frames of the codec's
 * largest size, the last one shorter. The first extent's offset is where the frames may start, and the others' are
 * ignored. The file must have room for every frame's bound, and for a block before each and after the last. */
typedef struct frame_writer {
    const codec_ops *codec;
    uint64_t seed;       /* of frame 0, as in storage/framed.h */
    uint64_t *stored_at; /* receives each frame's offset, and then where the last one ends */
    uint32_t *sizes;     /* receives each frame's size */

    /* Optional: host memory that also receives the file's bytes, from the first frame on, as far as they fit. */
    uint8_t *copy;
    uint64_t copy_size;

    atomic_size_t placed; /* frames; 0 at first */
} frame_writer;

/* Replaces extents that have a writer by one for each frame. On failure the array is as it was. */
tl_status frame_writer_expand(extent **extents, size_t *count, tl_error *error);

/* The source. It fills the staging buffer, and changes the chunk to the range that is to be written. */
tl_status frame_writer_encode(struct move *self, tl_error *error);
