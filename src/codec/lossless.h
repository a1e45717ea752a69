/* The lossless codec's inner loops on the CPU. Only its own files and tests need these; others use codec.h. */
#pragma once

#include "codec/frame.h"

/* A lane moves at most one word for each symbol, and a vector may reach 32 bytes further. */
enum { VECTOR_SLACK = 32, MAX_STREAM_BYTES = STATE_BYTES + 2 * TILE_ELEMENTS + VECTOR_SLACK };

enum { MAX_INTERLEAVED = 4 };

/* A stream that is being decoded. */
typedef struct rans_stream {
    uint32_t states[LANES];
    const uint8_t *words;
    uint8_t *symbols;
} rans_stream;

/* One instruction set, so that a test can hold each to the same bytes. No address needs any alignment. */
typedef struct lossless_loops {
    const char *name;
    bool (*usable)(void); /* left out where every CPU has it */

    /* The terms of words `first` to `end - 1`, added up. */
    uint64_t (*checksum)(const uint8_t *frame, size_t first, size_t end, uint64_t seed);

    /* Between rows of elements that are 2 or 4 bytes wide, and their planes. */
    void (*split)(uint8_t *const planes[], const uint8_t *elements, uint32_t width, size_t rows);
    void (*join)(uint8_t *elements, const uint8_t *const planes[], uint32_t width, size_t rows);

    /* 1 stream, or MAX_INTERLEAVED. Each step waits for the one before, so further streams are nearly free. */
    void (*decode)(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots);

    /* Writes backwards from `words`, and returns where it stopped. */
    uint8_t *(*encode)(const uint8_t *symbols, size_t rows, const uint32_t *ranges, uint32_t *states, uint8_t *words);
} lossless_loops;

extern const lossless_loops lossless_avx512, lossless_avx2, lossless_plain;

/* Fastest first, then plain C, then NULL. */
extern const lossless_loops *const lossless_instruction_sets[];

bool lossless_decode_with(const lossless_loops *loops, const codec_job *job);
uint32_t lossless_encode_with(const lossless_loops *loops, const codec_job *job);
