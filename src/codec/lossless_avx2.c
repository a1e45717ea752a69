/* The lossless codec's inner loops for AVX2. A stream's 32 lanes are 4 vectors. */
#include "codec/lossless.h"

#ifdef __x86_64__
#include <immintrin.h>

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
    uint32_t at[8];
    _mm256_storeu_si256((void *)at, (__m256i)indexes);
    __asm__("" : "+m"(at));
    __m256i pairs[4];
    UNROLLED for (size_t i = 0; i < 4; i++) {
        pairs[i] = _mm256_blend_epi32(_mm256_set1_epi32((int)table[at[2 * i]]),
                                      _mm256_set1_epi32((int)table[at[2 * i + 1]]), 0xAA);
    }
    return (u32x8)_mm256_blend_epi32(_mm256_blend_epi32(pairs[0], pairs[1], 0xCC),
                                     _mm256_blend_epi32(pairs[2], pairs[3], 0xCC), 0xF0);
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

AVX2 static const uint8_t *avx2_decode(uint8_t *symbols, size_t rows, const uint32_t *slots, uint32_t *states,
                                       const uint8_t *words) {
    u32x8 x[VECTORS], found[VECTORS] = {{0}};
    UNROLLED for (size_t v = 0; v < VECTORS; v++) x[v] = (u32x8)load(states + 8 * v);
    for (size_t row = 0; row < rows; row++, symbols += ROW_ELEMENTS) {
        for (size_t step = 0; step < 4; step++) {
            UNROLLED for (size_t v = 0; v < VECTORS; v++) {
                const u32x8 slot = look_up(slots, x[v] % SLOTS);
                const u32x8 state = slot % SLOTS * (x[v] / SLOTS) + slot / SLOTS % SLOTS;
                const __m256i low = (__m256i)(state >> 16 == 0);
                const unsigned mask = (unsigned)_mm256_movemask_ps((__m256)low);
                const __m256i next = reorder(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)words)), &takes[mask]);
                x[v] = (u32x8)_mm256_blendv_epi8((__m256i)state, (__m256i)(state << 16) | next, low);
                words += 2 * (size_t)__builtin_popcount(mask);
                found[v] = found[v] >> 8 | (slot & 0xFF000000);
            }
        }
        UNROLLED for (size_t v = 0; v < VECTORS; v++)
            _mm256_storeu_si256((void *)(symbols + 32 * v), (__m256i)found[v]);
    }
    UNROLLED for (size_t v = 0; v < VECTORS; v++) _mm256_storeu_si256((void *)(states + 8 * v), (__m256i)x[v]);
    return words;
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
#endif
