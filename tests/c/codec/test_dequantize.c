/* Every form of every quantised type against its plain C, on random bytes: on each CUDA device, and on "cpu" the
 * fastest loops and the emulated kernels. Python's tests compare that with each scheme's own library. */
#include "c/codec/emulator.h"
#include "c/device/conformance/conformance.h"

#include <math.h>

#include "base/arithmetic.h"
#include "codec/cast.h"
#include "codec/quant/plan.h"
#include "support/quantized.h"
#include "support/weights.h"

enum { GUARD = 64, REGULAR_FROM = 16, SCHEME_VARIANTS = 32, GGML_VARIANTS = 6 };

static tl_engine *engine;
static tl_device *device;
static bool on_cpu;
static uint64_t random_state = 1;

static uint32_t below(uint64_t bound) {
    return (uint32_t)(next_random(&random_state) % bound);
}

static size_t width_of(tl_dtype dtype) {
    return tl_dtype_describe(dtype)->block_bytes;
}

/* Rows and blocks that end inside an octet, a square and a block of threads, wherever the scheme allows that. */
static tl_quantized random_shape(const quant_type *type, unsigned variant) {
    static const uint32_t blocks[] = {0, 1, 5, 8, 24, 32, 128};
    tl_quantized weight = {.size = sizeof weight, .scheme = type->scheme, .matrices = below(3), .rows = 1 + below(140)};
    const tl_scheme scheme = type->scheme;
    const bool any_width =
        scheme == TL_SCHEME_BITSANDBYTES || (scheme <= TL_SCHEME_COMPRESSED_PACKED && scheme != TL_SCHEME_COMFY_MXFP8);
    const uint32_t unit = scheme == TL_SCHEME_GGML                ? tl_dtype_describe(type->dtype)->block_elements
                          : any_width && below(2)                 ? 1
                          : any_width || scheme >= TL_SCHEME_GPTQ ? 8
                                                                  : 32;
    weight.columns = round_up(1 + below(330), unit);
    weight.transposed = scheme != TL_SCHEME_GGML && below(2);
    if (weight.transposed && below(2)) weight.rows = round_up(weight.rows, 8);
    weight.block_rows = blocks[below(COUNT_OF(blocks))];
    weight.block_columns = scheme == TL_SCHEME_BITSANDBYTES ? 4U << below(6) : blocks[below(COUNT_OF(blocks))];
    weight.nested_block = 1U << below(9);
    weight.bits = scheme == TL_SCHEME_AWQ ? 4 : 1 + variant / 2;
    weight.rounding = below(6) ? TL_DTYPE_STORED : below(2) ? TL_DTYPE_F16 : TL_DTYPE_BF16;
    if (variant >= REGULAR_FROM) {
        weight.rows = round_up(weight.rows, 8), weight.columns = round_up(weight.columns, 8);
        weight.block_columns = 8U << below(5);
        weight.bits = scheme == TL_SCHEME_AWQ || variant % 8 < 4 ? 4 : 8;
    }
    quantized_describe(&weight, type->dtype, variant);
    return weight;
}

/* Any bytes are allowed, but most floats are made moderate, and most groups real, so that not every result is NaN. */
static void fill_part(const tl_quantized *weight, quant_part_index index, tl_quantized_part *part) {
    uint8_t *bytes = noise(part->bytes, below(1000));
    const uint64_t inputs = weight->scheme >= TL_SCHEME_GPTQ ? weight->rows : weight->columns;
    const uint64_t block = weight->scheme >= TL_SCHEME_GPTQ ? weight->block_rows : weight->block_columns;
    for (size_t at = 0; at + 4 <= part->bytes; at += 4) {
        if (below(16) == 0) continue;
        if (index == PART_GROUPS) memcpy(bytes + at, &(uint32_t){below(block ? inputs / block + 2 : 2)}, 4);
        if (part->dtype == TL_DTYPE_F32 || part->dtype == TL_DTYPE_BF16) bytes[at + 3] = (bytes[at + 3] & 0x87) | 0x38;
    }
    part->address = bytes;
}

/* Each is an allocation that ends where its bytes do, so that a sanitizer knows its bounds. */
static tl_memory upload(const void *bytes, size_t size, size_t shift) {
    tl_error error;
    tl_memory memory = {.device = device};
    if (on_cpu)
        memory.base = malloc(shift + size);
    else
        assert_ok(tl_memory_allocate(device, shift + size, &memory, &error));
    memory.offset = shift;
    assert_ok(tl_memory_write(memory, bytes, size, &error));
    return memory;
}

static void release(tl_memory memory) {
    memory.offset = 0;
    on_cpu ? free(memory.base) : tl_memory_free(memory);
}

static void assert_same_values(const char *form, const uint8_t *got, const uint8_t *wanted, tl_dtype dtype,
                               size_t count) {
    const size_t width = width_of(dtype);
    assert_memory_equal(got + count * width, wanted + count * width, GUARD);
    if (!memcmp(got, wanted, count * width)) return;
    for (size_t i = 0; i < count; i++) {
        if (!memcmp(got + i * width, wanted + i * width, width)) continue;
        float values[2];
        for (size_t side = 0; side < 2; side++) {
            const uint8_t *from = (side ? wanted : got) + i * width;
            width == 4 ? (void)memcpy(&values[side], from, 4)
                       : dtype_convert(&values[side], TL_DTYPE_F32, from, dtype, 1);
        }
        if (!isnan(values[0]) || !isnan(values[1]))
            fail_msg("%s: value %zu is %a, not %a", form, i, values[0], values[1]);
    }
}

static void compare(const quant_type *plain, tl_quantized weight, tl_dtype to, bool shifted, bool emulated) {
    tl_error error;
    const quant_type *type;
    quant_job job;
    tl_quantized theirs = weight;
    tl_memory parts[PART_COUNT] = {0};
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        tl_quantized_part *part = quantized_part(&weight, i);
        if (!part->bytes) continue;
        fill_part(&weight, i, part);
        const size_t width = width_of(part->dtype), least = width > 4 ? 2 - width % 2 : width;
        parts[i] = upload(part->address, part->bytes, shifted ? least : 0);
        quantized_part(&theirs, i)->address = (uint8_t *)parts[i].base + parts[i].offset;
    }
    assert_ok(quant_plan(quant_types_plain, &weight, &type, &job, &error));
    assert_ptr_equal(type, plain);
    const size_t count = job.elements, size = count * width_of(to) + GUARD;
    uint8_t *wanted = noise(size, 1), *got = noise(size, 1);
    const tl_memory out = upload(got, size, shifted ? width_of(to) : 0);
    assert_ok(quant_aim(&weight, &job, to, wanted, &error));
    job.regular = false;
    quant_run(plain, &job, 0, quant_tile_count(plain, &job));

    if (emulated) {
        assert_ok(quant_plan(quant_types_plain, &theirs, &type, &job, &error));
        assert_ok(quant_aim(&theirs, &job, to, (uint8_t *)out.base + out.offset, &error));
        if (!emulate_dequantize(plain->kernels[job.regular], &job, quant_grid(plain, &job)))
            skip_because("this build cannot emulate kernels");
    } else {
        assert_ok(tl_dequantize(&theirs, to, out, TL_FOREVER, &error));
    }
    assert_ok(tl_memory_read(out, got, size, &error));
    assert_same_values(plain->kernels[1], got, wanted, to, count);
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        free((void *)quantized_part(&weight, i)->address);
        release(parts[i]);
    }
    release(out);
    free(got);
    free(wanted);
}

static void compare_every_type(bool emulated) {
    static const tl_dtype results[] = {TL_DTYPE_F32, TL_DTYPE_BF16, TL_DTYPE_F16};
    for (const quant_type *type = quant_types_plain; type->run; type++) {
        const bool ggml = type->scheme == TL_SCHEME_GGML;
        for (unsigned variant = 0; variant < (ggml ? GGML_VARIANTS : SCHEME_VARIANTS); variant++)
            compare(type, random_shape(type, variant), results[ggml ? variant % 3 : below(3)],
                    ggml ? variant % 2 : !below(5), emulated);
    }
}

static void test_every_type_matches_its_plain_form(void **state) {
    (void)state;
    compare_every_type(false);
}

static void test_every_emulated_kernel_matches_its_plain_form(void **state) {
    (void)state;
    if (on_cpu) compare_every_type(true);
}

static void test_threads_share_a_large_weight(void **state) {
    (void)state;
    for (const quant_type *type = quant_types_plain; type->run; type++) {
        if (type->dtype != TL_DTYPE_Q4_K && type->scheme != TL_SCHEME_GPTQ) continue;
        tl_quantized weight = {.size = sizeof weight,
                               .scheme = type->scheme,
                               .rows = 1001,
                               .columns = 2304,
                               .bits = 4,
                               .block_rows = 128,
                               .transposed = type->scheme == TL_SCHEME_GPTQ};
        quantized_describe(&weight, type->dtype, 2);
        compare(type, weight, TL_DTYPE_BF16, false, false);
    }
}

static void test_a_part_of_the_wrong_size_or_type_is_refused(void **state) {
    (void)state;
    tl_error error;
    for (const quant_type *type = quant_types_plain; type->run; type++) {
        const tl_quantized right = random_shape(type, 3);
        assert_ok(tl_quantized_check(&right, &error));
        for (quant_part_index i = 0; i < PART_COUNT; i++) {
            tl_quantized wrong = right;
            tl_quantized_part *part = quantized_part(&wrong, i);
            const bool used = part->bytes;
            part->bytes = used ? part->bytes - 1 : 4;
            assert_fails(tl_quantized_check(&wrong, &error), TL_ERROR_ARGUMENT, used ? "bytes, but" : "`");
            part->bytes++, part->dtype = TL_DTYPE_F64;
            if (used) assert_fails(tl_quantized_check(&wrong, &error), TL_ERROR_ARGUMENT, "F64");
        }
    }
}

static void test_a_description_that_makes_no_sense_is_refused(void **state) {
    (void)state;
    tl_error error;
    const tl_memory out = {.device = device, .offset = 16};
    tl_quantized weight = {.size = sizeof weight, .rows = 1, .columns = 32, .values = {(void *)17, 34, TL_DTYPE_Q8_0}};
    assert_fails(tl_dequantize(&weight, TL_DTYPE_F16, out, 0, &error), TL_ERROR_ARGUMENT, "multiple of 2");
    assert_fails(tl_dequantize(&weight, TL_DTYPE_I8, out, 0, &error), TL_ERROR_ARGUMENT, "to I8");
    assert_fails(tl_dequantize(&weight, TL_DTYPE_F16, (tl_memory){0}, 0, &error), TL_ERROR_ARGUMENT, "a device");
    weight.columns = 33;
    assert_fails(tl_quantized_check(&weight, &error), TL_ERROR_ARGUMENT, "no whole blocks");
    weight.rows = weight.columns = UINT64_C(1) << 32;
    assert_fails(tl_quantized_check(&weight, &error), TL_ERROR_ARGUMENT, "too much");
    weight = (tl_quantized){.size = sizeof weight, .scheme = TL_SCHEME_GPTQ, .rows = 8, .columns = 8, .bits = 9};
    assert_fails(tl_quantized_check(&weight, &error), TL_ERROR_ARGUMENT, "1 to 8 bits");
    weight.scheme = (tl_scheme)99;
    assert_fails(tl_quantized_check(&weight, &error), TL_ERROR_ARGUMENT, "no quantisation scheme");
}

static void test_nothing_is_queued_until_the_kernel_has_loaded(void **state) {
    (void)state;
    if (on_cpu || !subject_mock) return;
    tl_error error;
    tl_engine *fresh;
    tl_memory memory;
    tl_device *gpu;
    assert_ok(tl_engine_create(NULL, &fresh, &error));
    assert_ok(tl_device_open(fresh, subject, &gpu, &error));
    assert_ok(tl_memory_allocate(gpu, 256, &memory, &error));
    tl_quantized weight = {.size = sizeof weight, .rows = 1, .columns = 32};
    weight.values = (tl_quantized_part){(uint8_t *)memory.base + 128, 18, TL_DTYPE_Q4_0};
    const uint64_t launches = subject_mock->count("cuLaunchKernel");
    context_guard guard;
    assert_ok(gpu->ops->enter(gpu, &guard, &error));
    subject_mock->hold(NULL, true);
    assert_fails(tl_dequantize(&weight, TL_DTYPE_F16, memory, 0, &error), TL_PENDING, "still loading");
    subject_mock->hold(NULL, false);
    gpu->ops->leave(&guard);
    assert_ok(tl_dequantize(&weight, TL_DTYPE_F16, memory, TL_FOREVER, &error));
    subject_mock->set("FAIL", "cuLinkComplete:0:218");
    weight.values.dtype = TL_DTYPE_IQ4_NL;
    assert_fails(tl_dequantize(&weight, TL_DTYPE_F16, memory, TL_FOREVER, &error), TL_ERROR_UNSUPPORTED, "error 218");
    subject_mock->set("FAIL", NULL);
    assert_int_equal(subject_mock->count("cuLaunchKernel"), launches + 1);
    assert_ok(tl_memory_read(memory, (uint8_t[64]){0}, 64, &error));
    tl_memory_free(memory);
    tl_engine_destroy(fresh);
}

static int run_group(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type_matches_its_plain_form),
        cmocka_unit_test(test_every_emulated_kernel_matches_its_plain_form),
        cmocka_unit_test(test_threads_share_a_large_weight),
        cmocka_unit_test(test_a_part_of_the_wrong_size_or_type_is_refused),
        cmocka_unit_test(test_a_description_that_makes_no_sense_is_refused),
        cmocka_unit_test(test_nothing_is_queued_until_the_kernel_has_loaded),
    };
    tl_error error;
    on_cpu = !strcmp(subject, "cpu");
    if (!on_cpu && strncmp(subject, "cuda", 4) != 0) return 0;
    assert_ok(tl_engine_create(&(tl_engine_options){.size = sizeof(tl_engine_options), .threads = 4}, &engine, &error));
    assert_ok(tl_device_open(engine, subject, &device, &error));
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    tl_engine_destroy(engine);
    return failures;
}

int main(int count, char **arguments) {
    return run_on_devices(run_group, count, arguments);
}
