/* Cuts extents into chunks: ranges of a file that one request covers. Pure arithmetic.
 *
 * Windows are cut as they are needed, so their size can follow the rates that a transfer sees. */
#pragma once

#include "engine/extent.h"

/* A part of an extent. Its ends count the extent's stored bytes, without the gaps between rows. */
typedef struct segment {
    const extent *whole;
    uint64_t from, to;
} segment;

/* What is left to move in one file: segments, none empty, in the order of their first bytes. */
typedef struct plan {
    segment *segments;
    size_t count;
} plan;

typedef struct plan_limits {
    uint64_t size;      /* of a chunk with its padding: a multiple of `alignment`, at least twice it */
    uint64_t alignment; /* of the file */
    uint64_t gap;       /* unwanted bytes that are cheaper to read than to skip */
    uint64_t output;    /* bytes that gathering and converting may produce */
    size_t segments;
} plan_limits;

typedef struct chunk {
    uint64_t start, end; /* in the file */
    uint64_t bytes;      /* that are wanted */
    uint64_t delivered;  /* the same, but with frames counted as decoded */
    plan contents;       /* all for one device */
} chunk;

/* Takes the next chunk from a plan that is not empty. Its segments go into `room`, which holds limits->segments. */
chunk plan_take(plan *self, const plan_limits *limits, segment *room);

/* Whether its bytes must be gathered or converted, rather than copied as they lie. */
bool extent_reshapes(const extent *self);

/* Where stored byte number `position` lies in the file, and where its result lies after memory.offset. */
uint64_t extent_file_offset(const extent *self, uint64_t position);
uint64_t extent_result_offset(const extent *self, uint64_t position);

/* Writes a segment's result to `out`. `first` is its first byte, among the file's bytes as they were read. */
void segment_reshape(const segment *self, const uint8_t *first, uint8_t *out);
