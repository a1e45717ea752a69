/* ggml's types. Each function gives octet `o` of the block at `b`, with the operations of ggml's own
 * dequantize_row_*, in their order wherever a result could be inexact. */
#pragma once

#include "codec/quant/grids.h"
#include "codec/quant/octet.h"

OCTET float half_at(const uint8_t *at) {
    return from_half(load16(at));
}

/* One field from each of 8 bytes. */
OCTET uint64_t fields_at(const uint8_t *at, uint32_t shift, uint32_t mask) {
    return load64_even(at) >> shift & BYTES(mask);
}

/* Each `run` octets of bytes give all their lowest fields of `bits`, then their next, and so on. */
OCTET uint64_t planes(const uint8_t *at, uint32_t o, uint32_t run, uint32_t bits) {
    const uint32_t count = 8 / bits;
    return fields_at(at + 8 * (o / (run * count) * run + o % run), o / run % count * bits, (1U << bits) - 1);
}

/* Field `index` of those that lie side by side. */
OCTET uint32_t field(const uint8_t *at, uint32_t index, uint32_t bits) {
    return (uint32_t)at[index * bits / 8] >> index * bits % 8 & ((1U << bits) - 1);
}

OCTET floats q4_0(const uint8_t *b, uint32_t o) {
    return bytes_less(planes(b + 2, o, 2, 4), 8) * half_at(b);
}

OCTET floats q4_1(const uint8_t *b, uint32_t o) {
    return from_bytes(planes(b + 4, o, 2, 4)) * half_at(b) + half_at(b + 2);
}

OCTET floats q5_0(const uint8_t *b, uint32_t o) {
    return bytes_less(planes(b + 6, o, 2, 4) | spread_bits(b[2 + o]) << 4, 16) * half_at(b);
}

OCTET floats q5_1(const uint8_t *b, uint32_t o) {
    return from_bytes(planes(b + 8, o, 2, 4) | spread_bits(b[4 + o]) << 4) * half_at(b) + half_at(b + 2);
}

OCTET floats q8_0(const uint8_t *b, uint32_t o) {
    return from_signed_bytes(load64_even(b + 2 + 8 * o)) * half_at(b);
}

OCTET floats q8_1(const uint8_t *b, uint32_t o) {
    return from_signed_bytes(load64_even(b + 4 + 8 * o)) * half_at(b);
}

OCTET floats q1_0(const uint8_t *b, uint32_t o) {
    return bytes_less(spread_bits(b[2 + o]) << 1, 1) * half_at(b);
}

OCTET floats q2_0(const uint8_t *b, uint32_t o) {
    return bytes_less(spread(load16(b + 2 + 2 * o), 2), 1) * half_at(b);
}

OCTET floats q2_k(const uint8_t *b, uint32_t o) {
    const float scale = half_at(b + 80) * (float)(b[o / 2] & 15), minimum = half_at(b + 82) * (float)(b[o / 2] >> 4);
    return from_bytes(planes(b + 16, o, 4, 2)) * scale - minimum;
}

OCTET floats q3_k(const uint8_t *b, uint32_t o) {
    const uint32_t i = o / 2;
    const int scale = (b[96 + i % 8] >> i / 8 * 4 & 15) | (b[104 + i % 4] >> i / 4 * 2 & 3) << 4;
    const floats levels = bytes_less(planes(b + 32, o, 4, 2) | planes(b, o, 4, 1) << 2, 4);
    return levels * (half_at(b + 108) * (float)(scale - 32));
}

/* 8 scales and 8 minimums of 6 bits. The last 4 of each keep their high bits above the first 4. */
OCTET floats with_six_bit_scales(const uint8_t *b, uint32_t o, uint64_t levels) {
    const uint8_t *packed = b + 4 + o / 4 % 4;
    const uint32_t i = o / 4, first = packed[0], second = packed[4], low = packed[8];
    const uint32_t scale = i < 4 ? first & 63 : (low & 15) | first >> 6 << 4;
    const uint32_t minimum = i < 4 ? second & 63 : low >> 4 | second >> 6 << 4;
    return from_bytes(levels) * (half_at(b) * (float)scale) - half_at(b + 2) * (float)minimum;
}

OCTET floats q4_k(const uint8_t *b, uint32_t o) {
    return with_six_bit_scales(b, o, planes(b + 16, o, 4, 4));
}

OCTET floats q5_k(const uint8_t *b, uint32_t o) {
    return with_six_bit_scales(b, o, planes(b + 48, o, 4, 4) | planes(b + 16, o, 4, 1) << 4);
}

OCTET floats q6_k(const uint8_t *b, uint32_t o) {
    const floats levels = bytes_less(planes(b, o, 8, 4) | planes(b + 128, o, 4, 2) << 4, 32);
    return levels * (half_at(b + 208) * (float)(int8_t)b[192 + o / 2]);
}

OCTET floats q8_k(const uint8_t *b, uint32_t o) {
    return from_signed_bytes(load64_even(b + 4 + 8 * o)) * as_float(load32_even(b));
}

/* A byte is a fraction in base 3. Runs of 32 and 16 bytes have 5 digits each, and the last 4 bytes have 4. */
OCTET floats tq1_0(const uint8_t *b, uint32_t o) {
    const uint8_t *low = b + (o < 20 ? o % 4 * 8 : o < 30 ? 32 + o % 2 * 8 : 48);
    const uint32_t digit = o < 20 ? o / 4 : o < 30 ? o / 2 - 10 : (o - 30) * 2;
    const uint32_t power = (uint32_t)(UINT64_C(0x511B090301) >> 8 * digit) & 0xFF, next = o < 30 ? power : 3 * power;
    const words powers = {power, power, power, power, next, next, next, next};
    const words bytes = widen(load32_even(low) | (uint64_t)load32_even(o < 30 ? low + 4 : low) << 32);
    return (biased((bytes * powers & 0xFF) * 3 >> 8) - (0x1p23F + 1)) * half_at(b + 52);
}

OCTET floats tq2_0(const uint8_t *b, uint32_t o) {
    return bytes_less(planes(b, o, 4, 2), 1) * half_at(b + 64);
}

/* Twice the E2M1 values, so each type halves its scale. */
OCTET floats doubled_e2m1(uint64_t indexes) {
    return from_signed_bytes(look_up(indexes, UINT64_C(0x0C08060403020100), UINT64_C(0xF4F8FAFCFDFEFF00)));
}

OCTET floats ggml_mxfp4(const uint8_t *b, uint32_t o) {
    const float scale = as_float(b[0] < 2 ? 0x200000U << b[0] : (b[0] - 1U) << 23);
    return doubled_e2m1(load64_anywhere(b + 1 + o % 2 * 8) >> o / 2 * 4 & BYTES(15)) * scale;
}

OCTET floats ggml_nvfp4(const uint8_t *b, uint32_t o) {
    const uint32_t scale = b[o / 2] == 0x7F ? 0 : b[o / 2] & 0x7FU;
    return doubled_e2m1(planes(b + 4, o, 1, 4)) * (from_half(scale << 7) * 128.0F);
}

OCTET floats iq4_levels(uint64_t indexes) {
    return from_signed_bytes(look_up(indexes, UINT64_C(0xF6EADDCFBFAD9881), UINT64_C(0x7159453526190D01)));
}

OCTET floats iq4_nl(const uint8_t *b, uint32_t o) {
    return iq4_levels(planes(b + 2, o, 2, 4)) * half_at(b);
}

OCTET floats iq4_xs(const uint8_t *b, uint32_t o) {
    const int scale = (int)(field(b + 4, o / 4, 4) | field(b + 2, o / 4, 2) << 4) - 32;
    return iq4_levels(planes(b + 8, o, 2, 4)) * (half_at(b) * (float)scale);
}

/* No magnitude is 0, so negating one never carries into the next. */
OCTET floats with_signs(uint64_t magnitudes, uint32_t signs) {
    const uint64_t negative = spread_bits(signs);
    return from_signed_bytes((magnitudes ^ negative * 0xFF) + negative);
}

/* 7 signs, and an eighth that makes the negative ones even in number. */
OCTET uint32_t even_signs(uint32_t signs) {
    return (signs & 0x7F) | ((uint32_t)__builtin_popcount(signs & 0x7F) & 1) << 7;
}

OCTET floats iq2(const uint8_t *b, uint32_t point, uint32_t signs, uint32_t scale) {
    return with_signs(look_up(spread(point, 2), 0x2B1908, 0), signs) * (half_at(b) * (0.5F + (float)scale) * 0.25F);
}

OCTET floats iq2_xxs(const uint8_t *b, uint32_t o) {
    const uint8_t *group = b + 2 + o / 4 * 8;
    const uint32_t rest = load32_even(group + 4);
    return iq2(b, iq2_xxs_grid[group[o % 4]], even_signs(rest >> o % 4 * 7), rest >> 28);
}

OCTET floats iq2_xs(const uint8_t *b, uint32_t o) {
    const uint32_t code = load16(b + 2 + 2 * o);
    return iq2(b, iq2_xs_grid[code & 511], even_signs(code >> 9), field(b + 66, o / 2, 4));
}

OCTET floats iq2_s(const uint8_t *b, uint32_t o) {
    return iq2(b, iq2_s_grid[b[2 + o] | field(b + 66, o, 2) << 8], b[34 + o], field(b + 74, o / 2, 4));
}

OCTET floats iq3_xxs(const uint8_t *b, uint32_t o) {
    const uint32_t points = iq3_xxs_grid[b[2 + 2 * o]] | (uint32_t)iq3_xxs_grid[b[3 + 2 * o]] << 16;
    const uint32_t rest = load32_even(b + 66 + o / 4 * 4);
    const uint64_t magnitudes = look_up(spread(points, 4), UINT64_C(0x3E342C241C140C04), 0);
    return with_signs(magnitudes, even_signs(rest >> o % 4 * 7)) * (half_at(b) * (0.5F + (float)(rest >> 28)) * 0.5F);
}

OCTET floats iq3_s(const uint8_t *b, uint32_t o) {
    const uint32_t high = field(b + 66, o, 2), first = b[2 + 2 * o] | (high & 1) << 8;
    const uint32_t points = iq3_s_grid[first] | (uint32_t)iq3_s_grid[b[3 + 2 * o] | (high & 2) << 7] << 16;
    const float scale = half_at(b) * (float)(1 + 2 * field(b + 106, o / 4, 4));
    return with_signs(spread(points, 4) << 1 | BYTES(1), b[74 + o]) * scale;
}

/* The grid's -1, 0 and 1, moved by an eighth. */
OCTET floats iq1(uint32_t index, bool lowered, float factor, uint32_t scale) {
    const floats levels = from_bytes(spread(iq1_grid[index], 2)) - (lowered ? 1.125F : 0.875F);
    return levels * (factor * (float)(2 * (scale & 7) + 1));
}

OCTET floats iq1_s(const uint8_t *b, uint32_t o) {
    const uint32_t rest = load16(b + 34 + o / 4 * 2);
    return iq1(b[2 + o] | (rest >> o % 4 * 3 & 7) << 8, rest >> 15, half_at(b), rest >> 12);
}

/* The block's factor is the top 4 bits of each word of scales. */
OCTET floats iq1_m(const uint8_t *b, uint32_t o) {
    const uint64_t scales = load64_even(b + 48);
    const uint32_t rest = field(b + 32, o, 4);
    uint32_t factor = 0;
    EACH(i, 4) factor |= (uint32_t)(scales >> (16 * i + 12) & 15) << 4 * i;
    return iq1(b[o] | (rest & 7) << 8, rest >> 3, from_half(factor),
               (uint32_t)(scales >> (o / 8 * 16 + o / 2 % 4 * 3)));
}
