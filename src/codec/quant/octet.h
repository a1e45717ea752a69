/* What schemes are written with: 8 levels as the bytes of one word, and 8 floats as a vector. Only this file has a
 * form for each target: a GPU, AVX2 where the includer defines QUANT_AVX2, and plain C. */
#pragma once

#include "codec/quant/quant.h"

#if defined(__CUDA_ARCH__)
#define OCTET static inline __attribute__((device, always_inline))
#define OCTET_TABLE __attribute__((device)) /* constant memory would serve a warp's 32 lookups one by one */
#elif defined(QUANT_AVX2)
#include <immintrin.h>
#define OCTET_TARGET __attribute__((target("avx2,f16c")))
#else
#define OCTET_TARGET
#endif
#ifndef __CUDA_ARCH__
#include "codec/cast.h"
#define OCTET static inline __attribute__((always_inline)) OCTET_TARGET
#define OCTET_TABLE static const
#endif

#ifdef __clang__
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (uint32_t i = 0; (i) < (count); (i)++)
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define EACH(i, count) _Pragma("GCC unroll 8") for (uint32_t i = 0; (i) < (count); (i)++)
#define ROLLED
#endif

typedef float floats __attribute__((vector_size(32)));
typedef uint32_t words __attribute__((vector_size(32)));
typedef int32_t integers __attribute__((vector_size(32)));
typedef uint32_t halves __attribute__((vector_size(16))); /* two to a word */

#define BYTES(byte) (UINT64_C(0x0101010101010101) * (byte))
#define PAIRS(half) (0x00010001U * (half))

OCTET float as_float(uint32_t bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

OCTET uint32_t as_bits(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

OCTET floats splat(float value) {
    const floats all = {value, value, value, value, value, value, value, value};
    return all;
}

/* A whole number below 2^23, put into the bits of this float, is added to it. That spares a conversion. */
#define BIAS_BITS 0x4B000000U
#define NAN_BITS 0x7FC00000U

OCTET floats biased(words values) {
    return (floats)(values | BIAS_BITS);
}

/* The BF16 is in the upper half. */
OCTET uint32_t round_to_bf16(float value) {
    return __builtin_isnan(value) ? 0x7FFF0000 : as_bits(value) + 0x7FFF + (as_bits(value) >> 16 & 1);
}

/* Loads. A GPU faults unless `at` has the alignment that is claimed. */

OCTET uint32_t load16(const uint8_t *at) {
    uint16_t value;
    __builtin_memcpy(&value, __builtin_assume_aligned(at, 2), sizeof value);
    return value;
}

OCTET uint32_t load32(const uint8_t *at) {
    uint32_t value;
    __builtin_memcpy(&value, __builtin_assume_aligned(at, 4), sizeof value);
    return value;
}

#ifdef __CUDA_ARCH__
OCTET uint32_t load32_even(const uint8_t *at) {
    return __nvvm_prmt(load16(at), load16(at + 2), 0x5410);
}

OCTET uint64_t load64_even(const uint8_t *at) {
    return load32_even(at) | (uint64_t)load32_even(at + 4) << 32;
}

/* Whether one load can take `size` bytes there. */
OCTET bool is_loadable(const uint8_t *at, uint32_t size) {
    return (uintptr_t)at % size == 0;
}
#define LOADABLE(at, size) __builtin_assume_aligned(at, size)
#else
OCTET uint32_t load32_even(const uint8_t *at) {
    uint32_t value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

OCTET uint64_t load64_even(const uint8_t *at) {
    uint64_t value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

OCTET bool is_loadable(const uint8_t *at, uint32_t size) {
    (void)at, (void)size;
    return true;
}
#define LOADABLE(at, size) (at)
#endif

OCTET uint64_t load64_anywhere(const uint8_t *at) {
    uint64_t value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

/* Conversions. `table` and `more` hold 8 bytes each, and each byte of `indexes` is below 16. */

#if defined(__CUDA_ARCH__)
OCTET float from_half(uint32_t half) {
    float value;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)half));
    return value;
}

OCTET uint32_t to_half(float value) {
    return __nvvm_f2h_rn(value);
}

OCTET uint32_t look_up_four(uint32_t indexes, uint64_t table, uint64_t more) {
    const uint32_t packed = __nvvm_prmt(indexes | indexes >> 4, 0, 0x4420);
    return __nvvm_prmt(__nvvm_prmt(table, table >> 32, packed & 0x7777), __nvvm_prmt(more, more >> 32, packed & 0x7777),
                       0x3210 | (packed >> 1 & 0x4444));
}

OCTET uint64_t look_up(uint64_t indexes, uint64_t table, uint64_t more) {
    return look_up_four(indexes, table, more) | (uint64_t)look_up_four(indexes >> 32, table, more) << 32;
}

OCTET halves as_upper_bytes(uint64_t bytes) {
    halves result = {0};
    EACH(i, 4) result[i] = __nvvm_prmt(bytes >> 32 * (i / 2), 0, i % 2 ? 0x3424 : 0x1404);
    return result;
}
#elif defined(QUANT_AVX2)
OCTET float from_half(uint32_t half) {
    return _cvtsh_ss((uint16_t)half);
}

OCTET uint32_t to_half(float value) {
    return (uint16_t)_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT));
}

OCTET uint64_t look_up(uint64_t indexes, uint64_t table, uint64_t more) {
    const __m128i both = _mm_set_epi64x((long long)more, (long long)table);
    return (uint64_t)_mm_cvtsi128_si64(_mm_shuffle_epi8(both, _mm_cvtsi64_si128((long long)indexes)));
}

OCTET halves as_upper_bytes(uint64_t bytes) {
    return (halves)_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_cvtsi64_si128((long long)bytes));
}

OCTET floats from_halves(halves values) {
    return _mm256_cvtph_ps((__m128i)values);
}

OCTET words widen(uint64_t bytes) {
    return (words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)bytes));
}
#else
OCTET float from_half(uint32_t half) {
    const uint32_t magnitude = half & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + ((magnitude < 0x7C00 ? 127U - 15 : 255U - 31) << 23);
    return as_float((half & 0x8000) << 16 | (magnitude < 0x400 ? as_bits((float)magnitude * 0x1p-24F) : normal));
}

OCTET uint32_t to_half(float value) {
    uint16_t half;
    dtype_convert(&half, TL_DTYPE_F16, &value, TL_DTYPE_F32, 1);
    return half;
}

OCTET uint64_t look_up(uint64_t indexes, uint64_t table, uint64_t more) {
    const uint64_t both[] = {table, more};
    uint64_t found = 0;
    EACH(i, 8) found |= (uint64_t)((const uint8_t *)both)[indexes >> 8 * i & 15] << 8 * i;
    return found;
}

OCTET halves as_upper_bytes(uint64_t bytes) {
    halves result = {0};
    EACH(i, 4) result[i] = (uint32_t)((bytes >> 16 * i & 0xFF) << 8 | (bytes >> 16 * i & 0xFF00) << 16);
    return result;
}
#endif

#ifndef QUANT_AVX2
OCTET floats from_halves(halves values) {
    floats result = {0};
    EACH(i, 8) result[i] = from_half(values[i / 2] >> 16 * (i % 2) & 0xFFFF);
    return result;
}

OCTET words widen(uint64_t bytes) {
    words result = {0};
    EACH(i, 8) result[i] = (uint32_t)(int8_t)(bytes >> 8 * i);
    return result;
}
#endif

OCTET floats from_bf16s(halves values) {
    words bits = {0};
    EACH(i, 8) bits[i] = values[i / 2] >> 16 * (i % 2) << 16;
    return (floats)bits;
}

#ifdef __CUDA_ARCH__
OCTET floats biased_bytes(uint64_t bytes, uint32_t bias) {
    floats result = {0};
    EACH(i, 8) result[i] = as_float(__nvvm_prmt(bytes >> 32 * (i / 4), bias, 0x7650 + i % 4));
    return result;
}

OCTET floats from_signed_bytes(uint64_t bytes) {
    return biased_bytes(bytes ^ BYTES(0x80), BIAS_BITS) - (0x1p23F + 128);
}
#else
OCTET floats biased_bytes(uint64_t bytes, uint32_t bias) {
    return (floats)((widen(bytes) & 0xFF) | bias);
}

OCTET floats from_signed_bytes(uint64_t bytes) {
    return __builtin_convertvector((integers)widen(bytes), floats);
}
#endif

/* `less` is a whole number. */
OCTET floats bytes_less(uint64_t bytes, float less) {
    return biased_bytes(bytes, BIAS_BITS) - (0x1p23F + less);
}

OCTET floats from_bytes(uint64_t bytes) {
    return bytes_less(bytes, 0);
}

OCTET floats from_e5m2(uint64_t bytes) {
    return from_halves(as_upper_bytes(bytes));
}

/* As an F16 its exponent lacks 8. The one NaN has all 7 bits set, which carries into the F16's fifth bit. */
OCTET floats from_e4m3(uint64_t bytes) {
    const halves upper = as_upper_bytes(bytes), magnitudes = upper >> 1 & PAIRS(0x3F80);
    return from_halves((upper & PAIRS(0x8000)) | magnitudes | ((magnitudes + PAIRS(0x80)) & PAIRS(0x4000))) * 256.0F;
}

OCTET float one_from_e4m3(uint32_t byte) {
    const uint32_t magnitude = (byte & 0x7F) << 7;
    return from_half((byte & 0x80) << 8 | magnitude | ((magnitude + 0x80) & 0x4000)) * 256.0F;
}

OCTET float round_to(tl_dtype dtype, float value) {
    if (dtype == TL_DTYPE_F32) return value;
    return dtype == TL_DTYPE_F16 ? from_half(to_half(value)) : as_float(round_to_bf16(value) & 0xFFFF0000);
}

/* The lowest 8 fields of `bits` each, as bytes. */
OCTET uint64_t spread(uint64_t fields, uint32_t bits) {
    const uint64_t four = (UINT64_C(1) << 4 * bits) - 1, two = ((1U << 2 * bits) - 1) * UINT64_C(0x100000001);
    const uint64_t one = ((1U << bits) - 1) * UINT64_C(0x1000100010001);
    fields = (fields & four) | (fields >> 4 * bits & four) << 32;
    fields = (fields & two) | (fields >> 2 * bits & two) << 16;
    return (fields & one) | (fields >> bits & one) << 8;
}

/* spread(byte, 1), in fewer steps. */
OCTET uint64_t spread_bits(uint32_t byte) {
    return ((byte & 15) * 0x204081 & 0x01010101) | (uint64_t)((byte >> 4 & 15) * 0x204081 & 0x01010101) << 32;
}
