/* The lossless codec's inner loops in plain C. */
#include <string.h>

#include "codec/lossless.h"

static uint64_t plain_checksum(const uint8_t *frame, size_t first, size_t end, uint64_t seed) {
    uint64_t sum = 0;
    for (size_t i = first; i < end; i++) {
        uint64_t word;
        memcpy(&word, frame + 8 * i, 8);
        sum += frame_checksum_term(word, i, seed);
    }
    return sum;
}

SHARED_LOGIC void split_width(uint8_t *const planes[], const uint8_t *elements, uint32_t width, size_t rows) {
    for (size_t i = 0; i < rows * ROW_ELEMENTS; i += 4) {
        uint32_t words[MAX_PLANES];
        memcpy(words, elements + i * width, 4 * width);
        frame_split(words, width);
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) memcpy(planes[plane] + i, &words[plane], 4);
    }
}

SHARED_LOGIC void join_width(uint8_t *elements, const uint8_t *const planes[], uint32_t width, size_t rows) {
    for (size_t i = 0; i < rows * ROW_ELEMENTS; i += 4) {
        uint32_t words[MAX_PLANES];
        UNROLLED for (uint32_t plane = 0; plane < width; plane++) memcpy(&words[plane], planes[plane] + i, 4);
        frame_join(words, width);
        memcpy(elements + i * width, words, 4 * width);
    }
}

static void plain_split(uint8_t *const planes[], const uint8_t *elements, uint32_t width, size_t rows) {
    width == 2 ? split_width(planes, elements, 2, rows) : split_width(planes, elements, 4, rows);
}

static void plain_join(uint8_t *elements, const uint8_t *const planes[], uint32_t width, size_t rows) {
    width == 2 ? join_width(elements, planes, 2, rows) : join_width(elements, planes, 4, rows);
}

/* Neither loop branches on the state, which no predictor could guess. */
static void decode_one(rans_stream *stream, size_t rows, const uint32_t *slots) {
    uint32_t *states = stream->states;
    const uint8_t *words = stream->words;
    for (size_t step = 0; step < 4 * rows; step++) {
        uint8_t *out = stream->symbols + step / 4 * ROW_ELEMENTS + step % 4;
        for (size_t lane = 0; lane < LANES; lane++) {
            const uint32_t slot = slots[states[lane] % SLOTS], state = rans_pop(states[lane], slot);
            const uint32_t low = state < MIN_STATE;
            uint16_t word;
            memcpy(&word, words, 2);
            states[lane] = state << 16 * low | (word & -low);
            words += 2 * low;
            out[4 * lane] = (uint8_t)(slot >> 24);
        }
    }
    stream->words = words;
}

static void plain_decode(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots) {
    for (size_t i = 0; i < count; i++) decode_one(&streams[i], rows, slots);
}

static uint8_t *plain_encode(const uint8_t *symbols, size_t rows, const uint32_t *ranges, uint32_t *states,
                             uint8_t *words) {
    for (size_t step = 4 * rows; step--;) {
        const uint8_t *in = symbols + step / 4 * ROW_ELEMENTS + step % 4;
        for (size_t lane = LANES; lane--;) {
            uint32_t range = ranges[in[4 * lane]];
            if (!rans_frequency(range)) range = rans_range(0, 1); /* an input that changed must not divide by zero */
            const uint32_t state = states[lane], full = rans_is_full(state, range);
            memcpy(words - 2, &(uint16_t){(uint16_t)state}, 2);
            words -= 2 * full;
            states[lane] = rans_push(state >> 16 * full, range);
        }
    }
    return words;
}

const lossless_loops lossless_plain = {
    .name = "plain C",
    .checksum = plain_checksum,
    .split = plain_split,
    .join = plain_join,
    .decode = plain_decode,
    .encode = plain_encode,
};
