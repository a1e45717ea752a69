/* The lossless codec's inner loops for AVX2, where a stream's 32 lanes are 4 vectors, and AVX-512, where they are 2. */
#include "codec/lossless.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,popcnt")))
#define AVX2_INLINE AVX2 SHARED_LOGIC

typedef uint32_t u32x8 __attribute__((vector_size(32)));
typedef int32_t i32x8 __attribute__((vector_size(32)));
typedef uint64_t u64x4 __attribute__((vector_size(32)));
enum { VECTORS = LANES / 8 };

/* For each mask of the lanes that move a word, 8 bytes: the word that each lane takes; and the lanes that give one,
 * gathered at the top. */
#define TAKES(mask, lane) ((uint64_t)__builtin_popcount((mask) & ((1 << (lane)) - 1)) << 8 * (lane))
#define GIVES(mask, lane)                                                                                              \
    ((uint64_t)((mask) >> (lane)&1) * (lane) << 8 * (7 - __builtin_popcount((mask) >> (lane) >> 1)))
#define ENTRY(F, m) (F(m, 0) | F(m, 1) | F(m, 2) | F(m, 3) | F(m, 4) | F(m, 5) | F(m, 6) | F(m, 7))
#define ENTRIES_4(F, m) ENTRY(F, m), ENTRY(F, (m) + 1), ENTRY(F, (m) + 2), ENTRY(F, (m) + 3)
#define ENTRIES_16(F, m) ENTRIES_4(F, m), ENTRIES_4(F, (m) + 4), ENTRIES_4(F, (m) + 8), ENTRIES_4(F, (m) + 12)
#define ENTRIES_64(F, m) ENTRIES_16(F, m), ENTRIES_16(F, (m) + 16), ENTRIES_16(F, (m) + 32), ENTRIES_16(F, (m) + 48)
#define ENTRIES(F) ENTRIES_64(F, 0), ENTRIES_64(F, 64), ENTRIES_64(F, 128), ENTRIES_64(F, 192)
static const uint64_t takes[256] = {ENTRIES(TAKES)}, gives[256] = {ENTRIES(GIVES)};

static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2");
}

AVX2_INLINE __m256i load(const void *from) {
    return _mm256_loadu_si256(from);
}

AVX2_INLINE __m256i reorder(__m256i lanes, const uint64_t *order) {
    return _mm256_permutevar8x32_epi32(lanes, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)order)));
}

AVX2_INLINE u32x8 look_up(const uint32_t *table, u32x8 indexes) {
    return (u32x8)_mm256_i32gather_epi32((const int *)table, (__m256i)indexes, 4);
}

AVX2 static uint64_t avx2_checksum(const uint8_t *frame, size_t first, size_t end, uint64_t seed) {
    u64x4 sums = {0}, keys = ((u64x4){0, 1, 2, 3} + first) * CHECKSUM_STEP + seed;
    for (; first + 4 <= end; first += 4, keys += 4 * CHECKSUM_STEP) {
        u64x4 z = (u64x4)load(frame + 8 * first) + keys;
        sums += CHECKSUM_MIX(z);
    }
    return sums[0] + sums[1] + sums[2] + sums[3] + lossless_plain.checksum(frame, first, end, seed);
}

/* frame_split and frame_join, for 32 elements. */
AVX2_INLINE void split_width(uint8_t *const planes[], const uint8_t *elements, size_t width, size_t rows) {
    const __m256i low_bytes = _mm256_set1_epi16(255);
    for (size_t at = 0; at < rows * ROW_ELEMENTS; at += 32) {
        __m256i v[MAX_PLANES], next[MAX_PLANES];
        UNROLLED for (size_t i = 0; i < width; i++) {
            const uint8_t *from = elements + at * width + 16 * i;
            v[i] = _mm256_loadu2_m128i((const void *)(from + 16 * width), (const void *)from);
        }
        UNROLLED for (size_t round = 0; round < width / 2; round++) {
            UNROLLED for (size_t i = 0; i < width / 2; i++) {
                const __m256i a = v[2 * i], b = v[2 * i + 1];
                next[i] = _mm256_packus_epi16(a & low_bytes, b & low_bytes);
                next[width / 2 + i] = _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
            }
            UNROLLED for (size_t i = 0; i < width; i++) v[i] = next[i];
        }
        const u32x8 low = (u32x8)v[width - 2], high = (u32x8)v[width - 1];
        v[width - 2] = (__m256i)((low << 1 & 0xFEFEFEFE) | (high >> 7 & 0x01010101));
        v[width - 1] = (__m256i)((high << 1 & 0xFEFEFEFE) | (low >> 7 & 0x01010101));
        UNROLLED for (size_t i = 0; i < width; i++) _mm256_storeu_si256((void *)(planes[i] + at), v[i]);
    }
}

AVX2_INLINE void join_width(uint8_t *elements, const uint8_t *const planes[], size_t width, size_t rows) {
    for (size_t at = 0; at < rows * ROW_ELEMENTS; at += 32) {
        __m256i v[MAX_PLANES], next[MAX_PLANES];
        UNROLLED for (size_t i = 0; i < width; i++) v[i] = load(planes[i] + at);
        const u32x8 low = (u32x8)v[width - 2], high = (u32x8)v[width - 1];
        v[width - 2] = (__m256i)((low >> 1 & 0x7F7F7F7F) | (high << 7 & 0x80808080));
        v[width - 1] = (__m256i)((high >> 1 & 0x7F7F7F7F) | (low << 7 & 0x80808080));
        UNROLLED for (size_t round = 0; round < width / 2; round++) {
            UNROLLED for (size_t i = 0; i < width / 2; i++) {
                next[2 * i] = _mm256_unpacklo_epi8(v[i], v[width / 2 + i]);
                next[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[width / 2 + i]);
            }
            UNROLLED for (size_t i = 0; i < width; i++) v[i] = next[i];
        }
        UNROLLED for (size_t i = 0; i < width; i++) {
            uint8_t *to = elements + at * width + 16 * i;
            _mm256_storeu2_m128i((void *)(to + 16 * width), (void *)to, v[i]);
        }
    }
}

AVX2 static void avx2_split(uint8_t *const planes[], const uint8_t *elements, uint32_t width, size_t rows) {
    width == 2 ? split_width(planes, elements, 2, rows) : split_width(planes, elements, 4, rows);
}

AVX2 static void avx2_join(uint8_t *elements, const uint8_t *const planes[], uint32_t width, size_t rows) {
    width == 2 ? join_width(elements, planes, 2, rows) : join_width(elements, planes, 4, rows);
}

AVX2_INLINE void avx2_decode_count(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots) {
    u32x8 x[2 * VECTORS], slot[2 * VECTORS], found[2 * VECTORS] = {{0}};
    const uint8_t *words[2] = {streams[0].words, streams[count - 1].words};
    for (size_t i = 0; i < count; i++) memcpy(x + i * VECTORS, streams[i].states, STATE_BYTES);
    for (size_t row = 0; row < rows; row++) {
        for (size_t step = 0; step < 4; step++) {
            UNROLLED for (size_t v = 0; v < count * VECTORS; v++) slot[v] = look_up(slots, x[v] % SLOTS);
            UNROLLED for (size_t v = 0; v < count * VECTORS; v++) {
                const u32x8 state = slot[v] % SLOTS * (x[v] / SLOTS) + slot[v] / SLOTS % SLOTS;
                const __m256i low = (__m256i)(state >> 16 == 0);
                const unsigned mask = (unsigned)_mm256_movemask_ps((__m256)low);
                const __m256i next = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)words[v / VECTORS]));
                x[v] = (u32x8)_mm256_blendv_epi8((__m256i)state, (__m256i)(state << 16) | reorder(next, &takes[mask]),
                                                 low);
                words[v / VECTORS] += 2 * (size_t)__builtin_popcount(mask);
                found[v] = found[v] >> 8 | (slot[v] & 0xFF000000);
            }
        }
        UNROLLED for (size_t v = 0; v < count * VECTORS; v++) {
            _mm256_storeu_si256((void *)(streams[v / VECTORS].symbols + row * ROW_ELEMENTS + v % VECTORS * 32),
                                (__m256i)found[v]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        memcpy(streams[i].states, x + i * VECTORS, STATE_BYTES);
        streams[i].words = words[i];
    }
}

AVX2 static void avx2_decode(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots) {
    if (count == 1) avx2_decode_count(streams, 1, rows, slots);
    for (size_t i = 0; i + 1 < count; i += 2) avx2_decode_count(streams + i, 2, rows, slots); /* more would spill */
}

/* The quotient is below 2^20, so a float's is within 1 of it in any rounding mode. */
AVX2_INLINE u32x8 divide(u32x8 dividend, u32x8 divisor) {
    const __m256 inverse = _mm256_set1_ps(2) / _mm256_cvtepi32_ps((__m256i)divisor);
    const u32x8 guess = (u32x8)_mm256_cvttps_epi32(_mm256_cvtepi32_ps((__m256i)(dividend >> 1)) * inverse);
    const i32x8 rest = (i32x8)(dividend - guess * divisor);
    return guess + 1 + (u32x8)(rest >> 31) + (u32x8)(rest < (i32x8)divisor);
}

AVX2 static uint8_t *avx2_encode(const uint8_t *symbols, size_t rows, const uint32_t *ranges, uint32_t *states,
                                 uint8_t *words) {
    u32x8 x[VECTORS];
    UNROLLED for (size_t v = 0; v < VECTORS; v++) x[v] = (u32x8)load(states + 8 * v);
    while (rows--) {
        /* Looked up a row at a time, which keeps the gathers out of the states' chain. */
        u32x8 row[4][VECTORS];
        for (size_t v = 0; v < VECTORS; v++) {
            const u32x8 four = (u32x8)load(symbols + rows * ROW_ELEMENTS + 32 * v);
            UNROLLED for (uint32_t step = 0; step < 4; step++) row[step][v] = look_up(ranges, four >> 8 * step & 255);
        }
        for (size_t step = 4; step--;) {
            UNROLLED for (size_t i = 0; i < VECTORS; i++) {
                const size_t v = VECTORS - 1 - i;
                const u32x8 range = row[step][v], frequency = range & 0xFFFF;
                const __m256i room = (__m256i)((i32x8)(x[v] >> (32 - SLOT_BITS)) < (i32x8)frequency);
                const unsigned mask = (unsigned)_mm256_movemask_ps((__m256)room) ^ 255;
                const __m256i shed = reorder((__m256i)(x[v] & 0xFFFF), &gives[mask]);
                _mm_storeu_si128((void *)(words - 16),
                                 _mm_packus_epi32(_mm256_castsi256_si128(shed), _mm256_extracti128_si256(shed, 1)));
                words -= 2 * (size_t)__builtin_popcount(mask);
                const u32x8 state = x[v] >> (~(u32x8)room & 16);
                x[v] = state + (range >> 16) + divide(state, frequency) * (SLOTS - frequency);
            }
        }
    }
    UNROLLED for (size_t v = 0; v < VECTORS; v++) _mm256_storeu_si256((void *)(states + 8 * v), (__m256i)x[v]);
    return words;
}

const lossless_loops lossless_avx2 = {
    .name = "AVX2",
    .usable = has_avx2,
    .checksum = avx2_checksum,
    .split = avx2_split,
    .join = avx2_join,
    .decode = avx2_decode,
    .encode = avx2_encode,
};

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,popcnt")))
#define AVX512_INLINE AVX512 SHARED_LOGIC

typedef uint32_t u32x16 __attribute__((vector_size(64)));
typedef uint64_t u64x8 __attribute__((vector_size(64)));

/* Every CPU with VBMI has the others. */
static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512dq");
}

AVX512 static uint64_t avx512_checksum(const uint8_t *frame, size_t first, size_t end, uint64_t seed) {
    u64x8 sums = {0}, keys = ((u64x8){0, 1, 2, 3, 4, 5, 6, 7} + first) * CHECKSUM_STEP + seed;
    for (; first + 8 <= end; first += 8, keys += 8 * CHECKSUM_STEP) {
        u64x8 z = (u64x8)_mm512_loadu_si512(frame + 8 * first) + keys;
        sums += CHECKSUM_MIX(z);
    }
    uint64_t sum = lossless_plain.checksum(frame, first, end, seed);
    for (size_t i = 0; i < 8; i++) sum += sums[i];
    return sum;
}

#pragma GCC diagnostic ignored "-Wsign-conversion" /* without optimisation, GCC's own gather macro sets it off */

AVX512_INLINE void avx512_decode_count(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots) {
    u32x16 x[2 * MAX_INTERLEAVED], found[2 * MAX_INTERLEAVED] = {{0}};
    const uint8_t *words[MAX_INTERLEAVED];
    UNROLLED for (size_t i = 0; i < count; i++) words[i] = streams[i].words;
    UNROLLED for (size_t v = 0; v < 2 * count; v++) x[v] =
        (u32x16)_mm512_loadu_si512(streams[v / 2].states + v % 2 * 16);
    for (size_t row = 0; row < rows; row++) {
        for (size_t step = 0; step < 4; step++) {
            UNROLLED for (size_t v = 0; v < 2 * count; v++) {
                const u32x16 slot = (u32x16)_mm512_i32gather_epi32((__m512i)(x[v] % SLOTS), slots, 4);
                const __m512i state = (__m512i)(slot % SLOTS * (x[v] / SLOTS) + slot / SLOTS % SLOTS);
                const __mmask16 low = _mm512_cmplt_epu32_mask(state, _mm512_set1_epi32(MIN_STATE));
                const __m512i next = _mm512_maskz_expand_epi32(low, _mm512_cvtepu16_epi32(load(words[v / 2])));
                x[v] = (u32x16)(_mm512_mask_slli_epi32(state, low, state, 16) | next);
                words[v / 2] += 2 * (size_t)__builtin_popcount(low);
                found[v] = found[v] >> 8 | (slot & 0xFF000000);
            }
        }
        UNROLLED for (size_t v = 0; v < 2 * count; v++) {
            _mm512_storeu_si512(streams[v / 2].symbols + row * ROW_ELEMENTS + v % 2 * 64, (__m512i)found[v]);
        }
    }
    UNROLLED for (size_t v = 0; v < 2 * count; v++) {
        _mm512_storeu_si512(streams[v / 2].states + v % 2 * 16, (__m512i)x[v]);
        streams[v / 2].words = words[v / 2];
    }
}

AVX512 static void avx512_decode(rans_stream *streams, size_t count, size_t rows, const uint32_t *slots) {
    count == 1 ? avx512_decode_count(streams, 1, rows, slots)
               : avx512_decode_count(streams, MAX_INTERLEAVED, rows, slots);
}

/* 64 bytes from a table of 256, several times faster than gathers. */
AVX512_INLINE __m512i look_up_bytes(const __m512i table[4], __m512i indexes) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(indexes), _mm512_permutex2var_epi8(table[0], indexes, table[1]),
                                  _mm512_permutex2var_epi8(table[2], indexes, table[3]));
}

/* Byte `step` of each lane of the two, as one number. */
AVX512_INLINE u32x16 pick_step(const __m512i bytes[2], uint32_t step) {
    return ((u32x16)bytes[0] >> 8 * step & 255) | ((u32x16)bytes[1] >> 8 * step & 255) << 8;
}

AVX512 static uint8_t *avx512_encode(const uint8_t *symbols, size_t rows, const uint32_t *ranges, uint32_t *states,
                                     uint8_t *words) {
    __m512i tables[4][4]; /* for each byte of a range */
    for (size_t i = 0; i < SYMBOLS; i += 16) {
        UNROLLED for (uint32_t byte = 0; byte < 4; byte++) {
            const u32x16 shifted = (u32x16)_mm512_loadu_si512(ranges + i) >> 8 * byte;
            _mm_storeu_si128((void *)((uint8_t *)tables[byte] + i), _mm512_cvtepi32_epi8((__m512i)shifted));
        }
    }
    u32x16 x[2] = {(u32x16)_mm512_loadu_si512(states), (u32x16)_mm512_loadu_si512(states + 16)};
    while (rows--) {
        __m512i bytes[2][4];
        UNROLLED for (size_t i = 0; i < 8; i++) {
            bytes[i / 4][i % 4] =
                look_up_bytes(tables[i % 4], _mm512_loadu_si512(symbols + rows * ROW_ELEMENTS + i / 4 * 64));
        }
        UNROLLED for (uint32_t i = 0; i < 8; i++) {
            const uint32_t step = 3 - i / 2, v = 1 - i % 2;
            const u32x16 frequency = pick_step(bytes[v], step), first_slot = pick_step(bytes[v] + 2, step);
            const __mmask16 full = _mm512_cmpge_epu32_mask((__m512i)x[v], (__m512i)(frequency << (32 - SLOT_BITS)));
            const int count = __builtin_popcount(full);
            words -= 2 * (size_t)count;
            _mm256_mask_storeu_epi16(words, (__mmask16)((1 << count) - 1),
                                     _mm512_cvtepi32_epi16(_mm512_maskz_compress_epi32(full, (__m512i)x[v])));
            const __m512i state = _mm512_mask_srli_epi32((__m512i)x[v], full, (__m512i)x[v], 16);

            /* Rounded down throughout, the guess is the quotient or 1 less. */
            enum { DOWN = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC };
            const __m512 inverse = _mm512_div_round_ps(_mm512_set1_ps(1), _mm512_cvtepi32_ps((__m512i)frequency), DOWN);
            const u32x16 guess =
                (u32x16)_mm512_cvttps_epi32(_mm512_mul_round_ps(_mm512_cvt_roundepu32_ps(state, DOWN), inverse, DOWN));
            const u32x16 rest = (u32x16)state - guess * frequency;
            const __m512i pushed = (__m512i)((guess << SLOT_BITS) + first_slot + rest);
            const __mmask16 short_by_one = _mm512_cmpge_epu32_mask((__m512i)rest, (__m512i)frequency);
            x[v] = (u32x16)_mm512_mask_add_epi32(pushed, short_by_one, pushed, (__m512i)(SLOTS - frequency));
        }
    }
    for (size_t v = 0; v < 2; v++) _mm512_storeu_si512(states + 16 * v, (__m512i)x[v]);
    return words;
}

const lossless_loops lossless_avx512 = {
    .name = "AVX-512",
    .usable = has_avx512,
    .checksum = avx512_checksum,
    .split = avx2_split,
    .join = avx2_join,
    .decode = avx512_decode,
    .encode = avx512_encode,
};
#endif
