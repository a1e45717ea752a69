/* The .tlpack container of docs/stored-formats.md: a header, the lossless frames of one file, and their table. */
#pragma once

#include "format/header.h"

#define TLPACK_EXTENSION ".tlpack"

static inline bool tlpack_is_named(const char *path) {
    return text_ends_with_any_case(path, TLPACK_EXTENSION);
}

enum {
    TLPACK_HEADER_BYTES = 48,
    MAX_FRAMES = 16000000, /* about 4 TB; docs/limits.md states it */
};

typedef struct tlpack_header {
    uint64_t size; /* of the original file */
    uint64_t frame_count;
    uint64_t seed;
} tlpack_header;

typedef struct tlpack_entry {
    uint32_t decoded, stored; /* a frame's sizes */
} tlpack_entry;

bool tlpack_recognizes(const file_start *start);

/* After TL_OK the file is large enough for its table. */
tl_status tlpack_parse_header(const file_start *start, tlpack_header *out, tl_error *error);

/* The table is the end of the file. */
size_t tlpack_table_bytes(const tlpack_header *container);

/* Fills frame_count + 1 offsets of each kind. After TL_OK the frames tile both files, and suit the codec. */
tl_status tlpack_parse_table(const file_start *start, const tlpack_header *container, const uint8_t *table,
                             uint64_t *decoded_at, uint64_t *stored_at, tl_error *error);

void tlpack_write_header(const tlpack_header *container, uint8_t out[TLPACK_HEADER_BYTES]);

/* Completes a table of tlpack_table_bytes, whose entries have been filled. */
void tlpack_seal_table(const tlpack_header *container, tlpack_entry *table);
