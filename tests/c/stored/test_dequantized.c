/* Dequantising gives the same bits on every platform. The digests are those of x86-64 Linux, where Python's tests
 * compare each scheme with its own library. */
#include "support/support.h"

#include <math.h>

#include "base/checksum.h"
#include "codec/cast.h"
#include "support/quantized.h"

enum { ROWS = 24, COLUMNS = 256, COUNT = ROWS * COLUMNS, VARIANTS = 12 };

/* Most floats are made moderate, and all groups real, so that few results are NaN. */
static uint8_t *part_bytes(const tl_quantized_part *part, quant_part_index index, unsigned variant) {
    uint8_t *bytes = noise(part->bytes, variant * PART_COUNT + index);
    for (size_t at = 0; at + 4 <= part->bytes; at += 4) {
        if (index == PART_GROUPS) memcpy(bytes + at, &(uint32_t){bytes[at] % 3U}, 4);
        if (part->dtype == TL_DTYPE_F32 || part->dtype == TL_DTYPE_BF16) bytes[at + 3] = (bytes[at + 3] & 0x87) | 0x38;
    }
    return bytes;
}

static uint64_t add_results(uint64_t digest, tl_device *cpu, const quant_type *type, unsigned variant) {
    static const tl_dtype results[] = {TL_DTYPE_F32, TL_DTYPE_BF16, TL_DTYPE_F16};
    static float out[COUNT], values[COUNT];
    tl_error error;
    tl_quantized weight = {.size = sizeof weight,
                           .scheme = type->scheme,
                           .rows = ROWS,
                           .columns = COLUMNS,
                           .transposed = type->scheme != TL_SCHEME_GGML && variant % 5 == 4,
                           .block_rows = 8,
                           .block_columns = 32,
                           .nested_block = 16,
                           .bits = type->scheme == TL_SCHEME_AWQ || variant < 4 ? 4 : variant - 3};
    quantized_describe(&weight, type->dtype, variant);
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        tl_quantized_part *part = quantized_part(&weight, i);
        if (part->bytes) part->address = part_bytes(part, i, variant);
    }
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        assert_ok(tl_dequantize(&weight, results[i], (tl_memory){.device = cpu, .base = out}, TL_FOREVER, &error));
        dtype_convert(values, TL_DTYPE_F32, out, results[i], COUNT);
        for (size_t at = 0; at < COUNT; at++) /* x86 and Arm make NaNs of opposite signs */
            if (isnan(values[at])) memset(&values[at], 0xFF, sizeof *values);
        digest = checksum_seeded(values, sizeof values, digest);
    }
    for (quant_part_index i = 0; i < PART_COUNT; i++) free((void *)quantized_part(&weight, i)->address);
    return digest;
}

static void test_every_type_gives_the_recorded_bits(void **state) {
    (void)state;
    enum { GGML, OTHER };
    tl_error error;
    tl_engine *engine;
    tl_device *cpu;
    uint64_t digests[2] = {0};
    assert_ok(tl_engine_create(NULL, &engine, &error));
    assert_ok(tl_device_open(engine, "cpu", &cpu, &error));
    for (const quant_type *type = quant_types(); type->run; type++) {
        uint64_t *digest = &digests[type->scheme == TL_SCHEME_GGML ? GGML : OTHER];
        for (unsigned variant = 0; variant < VARIANTS; variant++) *digest = add_results(*digest, cpu, type, variant);
    }
    tl_engine_destroy(engine);
    assert_int_equal(digests[GGML], 0xEAD30DE0CDCD8AED);
    assert_int_equal(digests[OTHER], 0x4140F32108027991);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_type_gives_the_recorded_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
