/* Cuts spans into windows: ranges of a file that one request covers. Pure arithmetic.
 *
 * Windows are cut as they are needed, so their size can follow the rates that a transfer sees. */
#ifndef TL_ENGINE_PLAN_H
#define TL_ENGINE_PLAN_H

#include "engine/span.h"

/* A part of a span. Its ends count the span's stored bytes, without the gaps between rows. */
typedef struct piece {
    const span *whole;
    uint64_t from, to;
} piece;

/* What is left to move in one file: pieces, none empty, in the order of their first bytes. */
typedef struct plan {
    piece *pieces;
    size_t count;
} plan;

typedef struct plan_limits {
    uint64_t size;      /* of a window with its padding: a multiple of `alignment`, at least twice it */
    uint64_t alignment; /* of the file */
    uint64_t gap;       /* unwanted bytes that are cheaper to read than to skip */
    uint64_t output;    /* bytes that gathering and converting may produce */
    size_t pieces;
} plan_limits;

typedef struct window {
    uint64_t start, end; /* in the file */
    uint64_t bytes;      /* that are wanted */
    plan contents;       /* all for one device */
} window;

/* Takes the next window from a plan that is not empty. Its pieces go into `room`, which holds limits->pieces. */
window plan_take(plan *self, const plan_limits *limits, piece *room);

/* Whether its bytes must be gathered or converted, rather than copied as they lie. */
bool span_reshapes(const span *self);

/* Where stored byte number `position` lies in the file, and where its result lies after memory.offset. */
uint64_t span_file_offset(const span *self, uint64_t position);
uint64_t span_result_offset(const span *self, uint64_t position);

/* Writes a piece's result to `out`. `first` is its first byte, among the file's bytes as they were read. */
void piece_reshape(const piece *self, const uint8_t *first, uint8_t *out);

#endif
