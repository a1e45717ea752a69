/* The lossless frame of docs/stored-formats.md: the rules that the CPU form and the kernels share. The encoder's
 * choices are here too, in integers, so that both give the same bytes. */
#pragma once

#include "codec/codec.h"

#define SHARED_LOGIC static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

enum {
    LANES = 32,
    ROW_ELEMENTS = 4 * LANES, /* a lane has 4 neighbours, which is one word of each plane */
    TILE_ELEMENTS = 8192,     /* a stream's states cost 0.1 bits an element, and half the size would miss 1.47 */
    MAX_PLANES = 4,
    MAX_CODED = 2, /* their tables fit a CPU's first cache and a GPU's shared memory */
    MAX_STREAMS = LOSSLESS_FRAME_BYTES / TILE_ELEMENTS,
    SYMBOLS = 256,
    SLOT_BITS = 12, /* FP8 uses nearly every symbol, and each takes at least one slot */
    SLOTS = 1 << SLOT_BITS,
    MIN_STATE = 1 << 16,
    STATE_BYTES = 4 * LANES,
};

typedef enum plane_kind { PLANE_ABSENT, PLANE_RAW, PLANE_ZERO, PLANE_CODED } plane_kind;

typedef struct frame_header {
    uint64_t checksum;
    uint32_t size;
    uint32_t kinds; /* a byte for each plane */
} frame_header;

typedef struct frame_layout {
    uint32_t kinds, width, elements, tiles, coded;
    uint32_t at[MAX_PLANES]; /* a raw plane's bytes, or a coded one's frequencies */
    uint32_t ends_at, streams_at;
} frame_layout;

SHARED_LOGIC uint32_t frame_min(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

SHARED_LOGIC uint32_t frame_units(uint32_t count, uint32_t unit) {
    return (count + unit - 1) / unit;
}

SHARED_LOGIC uint32_t frame_padded(uint32_t size) {
    return frame_units(size, CODEC_ALIGNMENT) * CODEC_ALIGNMENT;
}

SHARED_LOGIC uint32_t frame_bound(uint32_t size) {
    return LOSSLESS_HEADER_BYTES + frame_padded(size);
}

SHARED_LOGIC uint32_t frame_kind(uint32_t kinds, uint32_t plane) {
    return kinds >> 8 * plane & 255;
}

SHARED_LOGIC uint32_t frame_all_raw(uint32_t width) {
    return 0x01010101U * PLANE_RAW >> 8 * (MAX_PLANES - width);
}

/* False unless `kinds` is valid. */
SHARED_LOGIC bool frame_lay_out(frame_layout *layout, uint32_t size, uint32_t kinds) {
    const uint32_t width = kinds >> 16 ? 4 : kinds >> 8 ? 2 : 1;
    layout->kinds = kinds;
    layout->width = width;
    layout->elements = (size + width - 1) >> width / 2;
    layout->tiles = frame_units(layout->elements, TILE_ELEMENTS);
    layout->coded = 0;
    uint32_t at = LOSSLESS_HEADER_BYTES;
    bool valid = true;
    UNROLLED for (uint32_t plane = 0; plane < MAX_PLANES; plane++) {
        const uint32_t kind = frame_kind(kinds, plane);
        if (plane < width && (kind == PLANE_ABSENT || kind > PLANE_CODED)) valid = false;
        layout->at[plane] = at;
        layout->coded += kind == PLANE_CODED;
        at += kind == PLANE_RAW ? frame_padded(layout->elements) : kind == PLANE_CODED ? 2 * SYMBOLS : 0;
    }
    layout->ends_at = at;
    layout->streams_at = at + 4 * layout->coded * layout->tiles;
    return valid && layout->coded <= MAX_CODED;
}

SHARED_LOGIC uint32_t frame_tile_rows(const frame_layout *layout, uint32_t tile) {
    return frame_units(frame_min(layout->elements - tile * TILE_ELEMENTS, TILE_ELEMENTS), ROW_ELEMENTS);
}

SHARED_LOGIC bool frame_can_encode(const codec_job *job) {
    return job->frame_size - 1 < LOSSLESS_FRAME_BYTES && job->stored_size >= frame_bound(job->frame_size);
}

SHARED_LOGIC bool frame_can_decode(const codec_job *job) {
    return job->frame_size - 1 < LOSSLESS_FRAME_BYTES && job->skip <= job->frame_size &&
           job->size <= job->frame_size - job->skip && job->stored_size >= LOSSLESS_HEADER_BYTES &&
           job->stored_size <= frame_bound(job->frame_size) && job->stored_size % CODEC_ALIGNMENT == 0;
}

SHARED_LOGIC bool frame_accept(frame_layout *layout, const frame_header *header, const codec_job *job) {
    return header->size == job->frame_size && frame_lay_out(layout, header->size, header->kinds) &&
           layout->streams_at <= job->stored_size;
}

SHARED_LOGIC bool frame_stream_fits(uint32_t start, uint32_t end, const codec_job *job) {
    return start <= end && end <= job->stored_size && end - start >= STATE_BYTES && (start | end) % 2 == 0;
}

/* The checksum is the sum of these terms. Each is a bijection of its word, so a change within one word always shows. */
#define CHECKSUM_STEP 0x9E3779B97F4A7C15U
#define CHECKSUM_MIX(z)                                                                                                \
    ((z) = ((z) ^ (z) >> 30) * 0xBF58476D1CE4E5B9U, (z) = ((z) ^ (z) >> 27) * 0x94D049BB133111EBU, (z) ^ (z) >> 31)

SHARED_LOGIC uint64_t frame_checksum_term(uint64_t word, uint64_t index, uint64_t seed) {
    uint64_t z = word + seed + index * CHECKSUM_STEP;
    return CHECKSUM_MIX(z);
}

/* Four of the 8 bytes of `low` and `high`, each chosen by a hex digit. */
SHARED_LOGIC uint32_t frame_pick(uint32_t low, uint32_t high, uint32_t digits) {
#ifdef __CUDA_ARCH__
    return (uint32_t)__nvvm_prmt((int)low, (int)high, (int)digits);
#else
    const uint64_t both = (uint64_t)high << 32 | low;
    uint32_t picked = 0;
    UNROLLED for (uint32_t i = 0; i < 4; i++) picked |= (uint32_t)(both >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
    return picked;
#endif
}

/* Turns 4 elements, in `width` words, into a word of each plane. */
SHARED_LOGIC void frame_split(uint32_t words[MAX_PLANES], uint32_t width) {
    if (width == 1) return;
    UNROLLED for (uint32_t round = 0; round < width / 2; round++) {
        uint32_t next[MAX_PLANES] = {0};
        UNROLLED for (uint32_t i = 0; i < width / 2; i++) {
            next[i] = frame_pick(words[2 * i], words[2 * i + 1], 0x6420);
            next[width / 2 + i] = frame_pick(words[2 * i], words[2 * i + 1], 0x7531);
        }
        UNROLLED for (uint32_t i = 0; i < width; i++) words[i] = next[i];
    }
    const uint32_t low = words[width - 2], high = words[width - 1];
    words[width - 2] = (low << 1 & 0xFEFEFEFE) | (high >> 7 & 0x01010101);
    words[width - 1] = (high << 1 & 0xFEFEFEFE) | (low >> 7 & 0x01010101);
}

/* The reverse. */
SHARED_LOGIC void frame_join(uint32_t words[MAX_PLANES], uint32_t width) {
    if (width == 1) return;
    const uint32_t low = words[width - 2], high = words[width - 1];
    words[width - 2] = (low >> 1 & 0x7F7F7F7F) | (high << 7 & 0x80808080);
    words[width - 1] = (high >> 1 & 0x7F7F7F7F) | (low << 7 & 0x80808080);
    UNROLLED for (uint32_t round = 0; round < width / 2; round++) {
        uint32_t next[MAX_PLANES] = {0};
        UNROLLED for (uint32_t i = 0; i < width / 2; i++) {
            next[2 * i] = frame_pick(words[i], words[width / 2 + i], 0x5140);
            next[2 * i + 1] = frame_pick(words[i], words[width / 2 + i], 0x7362);
        }
        UNROLLED for (uint32_t i = 0; i < width; i++) words[i] = next[i];
    }
}

/* What a decoder's table holds for each slot. `rank` is the slot's place among its symbol's. */
SHARED_LOGIC uint32_t rans_slot(uint32_t symbol, uint32_t frequency, uint32_t rank) {
    return symbol << 24 | rank << SLOT_BITS | frequency;
}

SHARED_LOGIC uint32_t rans_pop(uint32_t state, uint32_t slot) {
    return slot % SLOTS * (state / SLOTS) + slot / SLOTS % SLOTS;
}

/* What an encoder's table holds for each symbol. */
SHARED_LOGIC uint32_t rans_range(uint32_t first_slot, uint32_t frequency) {
    return first_slot << 16 | frequency;
}

SHARED_LOGIC uint32_t rans_frequency(uint32_t range) {
    return range & 0xFFFF;
}

/* Whether the state must shed a word first. */
SHARED_LOGIC bool rans_is_full(uint32_t state, uint32_t range) {
    return state >> (32 - SLOT_BITS) >= rans_frequency(range);
}

SHARED_LOGIC uint32_t rans_push(uint32_t state, uint32_t range) {
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): each symbol that was counted has a slot */
    return state + (range >> 16) + state / rans_frequency(range) * (SLOTS - rans_frequency(range));
}

/* How many planes to try; 0 for a dtype that is stored raw. */
SHARED_LOGIC uint32_t frame_width(uint32_t dtype) {
    if (dtype == TL_DTYPE_F32) return 4;
    if (dtype == TL_DTYPE_BF16 || dtype == TL_DTYPE_F16) return 2;
    return dtype >= TL_DTYPE_F8_E5M2 && dtype <= TL_DTYPE_F8_E5M2FNUZ;
}

/* In 256ths of a bit, to within 3. */
SHARED_LOGIC uint32_t frame_symbol_cost(uint32_t frequency) {
    const uint32_t whole = 31 - (uint32_t)__builtin_clz(frequency), part = (frequency << 8 >> whole) - 256;
    return (SLOT_BITS - whole) * 256 - part - (part * (256 - part) * 89 >> 16);
}

/* Replaces the counts of a plane's symbols, over whole rows, with their ranges, and says how to store the plane. */
SHARED_LOGIC plane_kind frame_model(uint32_t table[SYMBOLS], uint32_t elements) {
    const uint32_t total = frame_units(elements, ROW_ELEMENTS) * ROW_ELEMENTS;
    if (table[0] == total) return PLANE_ZERO;

    /* A rare symbol gets one slot. The others share the rest, which always gives each at least one. */
    const uint32_t min_common = frame_units(total, SLOTS - SYMBOLS);
    uint32_t shared_slots = SLOTS, common = 0, lone = SYMBOLS;
    for (uint32_t symbol = 0; symbol < SYMBOLS; symbol++) {
        const uint32_t count = table[symbol];
        shared_slots -= count && count < min_common;
        common += count < min_common ? 0 : count;
        if (count == total) lone = symbol;
    }
    if (lone < SYMBOLS) shared_slots--; /* no frequency may be SLOTS, so its neighbour gets one */

    uint32_t first_slot = 0, seen = 0, given = 0, cost = 0;
    for (uint32_t symbol = 0; symbol < SYMBOLS; symbol++) {
        const uint32_t count = table[symbol];
        uint32_t frequency = count || symbol == (lone ^ 1);
        if (count >= min_common) {
            seen += count;
            frequency = seen * shared_slots / common - given;
            given += frequency;
        }
        if (count) cost += count * frame_symbol_cost(frequency);
        table[symbol] = rans_range(first_slot, frequency);
        first_slot += frequency;
    }
    /* A gain of under 2% is not worth decoding. */
    const uint32_t bytes = cost / (8 * 256) + 2 * SYMBOLS + frame_units(elements, TILE_ELEMENTS) * STATE_BYTES;
    return bytes < elements - elements / 50 ? PLANE_CODED : PLANE_RAW;
}

/* The header's `kinds`, from what each plane would like. The highest planes gain most from coding. */
SHARED_LOGIC uint32_t frame_choose(const uint32_t wishes[MAX_PLANES], uint32_t width) {
    uint32_t kinds = 0, coded = 0;
    for (uint32_t plane = width; plane--;) {
        const bool refused = wishes[plane] == PLANE_CODED && ++coded > MAX_CODED;
        kinds = kinds << 8 | (refused ? (uint32_t)PLANE_RAW : wishes[plane]);
    }
    return kinds;
}
