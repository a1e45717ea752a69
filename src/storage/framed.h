/* A file that shows the decoded bytes of another. Its `read` decodes on the CPU. */
#pragma once

#include "codec/codec.h"
#include "storage/storage.h"

/* Frame i is the bytes from stored_at[i] to stored_at[i + 1] of `stored`. With the seed `seed + i`, it decodes to the
 * bytes from decoded_at[i] to decoded_at[i + 1]. */
typedef struct frame_table {
    storage_file *stored;
    const codec_ops *codec;
    uint64_t seed;
    size_t count;
    const uint64_t *decoded_at, *stored_at; /* count + 1 entries each */
    const uint32_t *sizes;                  /* NULL; or of the stored frames, where padding can follow one */
} frame_table;

static inline uint32_t frame_stored_size(const frame_table *table, size_t frame) {
    return table->sizes ? table->sizes[frame] : (uint32_t)(table->stored_at[frame + 1] - table->stored_at[frame]);
}

/* Retains the stored file, and copies the arrays. The caller has checked that decoded_at starts at 0, that every size
 * is at least 1 and within the codec's limits, that no padding exceeds STORAGE_MAX_ALIGNMENT, and that the frames lie
 * inside the stored file. */
tl_status framed_open(const frame_table *table, storage_file **file, tl_error *error);

/* `decoded_offset` lies inside the decoded file. */
size_t frame_holding(const frame_table *table, uint64_t decoded_offset);

/* Reports a frame that did not decode, as TL_ERROR_FORMAT. */
tl_status frame_damaged(const frame_table *table, size_t frame, tl_error *error);

/* The file whose bytes are on storage: `file` itself, unless it has frames. */
static inline storage_file *stored_file(storage_file *file) {
    return file->frames ? file->frames->stored : file;
}
