#include "support/support.h"

#include <stdio.h>

#include "base/arithmetic.h"
#include "codec/lossless.h"
#include "support/weights.h"

enum { FULL = LOSSLESS_FRAME_BYTES, SEED = 77 };

static const struct {
    tl_dtype dtype, origin;
    double min_ratio; /* the entropy of the byte planes allows 2 to 4% more */
} kinds[] = {
    {TL_DTYPE_BF16, TL_DTYPE_F32, 1.49},    {TL_DTYPE_F16, TL_DTYPE_F32, 1.15},  {TL_DTYPE_F16, TL_DTYPE_BF16, 1.47},
    {TL_DTYPE_F32, TL_DTYPE_F32, 1.19},     {TL_DTYPE_F32, TL_DTYPE_BF16, 2.98}, {TL_DTYPE_F32, TL_DTYPE_F16, 2.3},
    {TL_DTYPE_F8_E4M3, TL_DTYPE_F32, 1.19},
};

static uint8_t *weights(size_t kind, size_t size) {
    uint8_t *bytes = malloc(size);
    fill_weights(bytes, size, kinds[kind].dtype, kinds[kind].origin, kind);
    return bytes;
}

static bool is_usable(const lossless_loops *loops) {
    return !loops->usable || loops->usable();
}

/* Every instruction set must give the same frame. It ends where its allocation does, for the sanitizer. */
static codec_job encode(const uint8_t *bytes, uint32_t size, tl_dtype dtype) {
    const uint32_t bound = lossless_codec.bound(size);
    codec_job job = {malloc(bound), memcpy(malloc(size), bytes, size), SEED, bound, size, 0, size, dtype};
    const uint32_t stored_size = lossless_codec.encode(&job);
    assert_in_range(stored_size, 16, bound);
    assert_int_equal(stored_size % 16, 0);
    for (const lossless_loops *const *loops = lossless_instruction_sets; *loops; loops++) {
        if (!is_usable(*loops)) continue;
        codec_job again = job;
        again.stored = noise(bound, 1);
        assert_int_equal(lossless_encode_with(*loops, &again), stored_size);
        assert_memory_equal(again.stored, job.stored, stored_size);
        free(again.stored);
    }
    free(job.decoded);
    job.stored = realloc(job.stored, job.stored_size = stored_size);
    return job;
}

/* Every instruction set must agree, and give `wanted` unless that is NULL. */
static bool decodes(codec_job job, const uint8_t *wanted) {
    uint8_t *out = malloc(job.size + 2);
    job.decoded = out + 1;
    const bool sound = lossless_codec.decode(&job);
    for (const lossless_loops *const *loops = lossless_instruction_sets; *loops; loops++) {
        if (!is_usable(*loops)) continue;
        memset(out, 0xA5, job.size + 2);
        assert_int_equal(lossless_decode_with(*loops, &job), sound);
        assert_true(out[0] == 0xA5 && out[job.size + 1] == 0xA5);
        if (sound && wanted) assert_memory_equal(out + 1, wanted + job.skip, job.size);
    }
    free(out);
    return sound;
}

static uint32_t round_trip(const uint8_t *bytes, uint32_t size, tl_dtype dtype) {
    const codec_job job = encode(bytes, size, dtype);
    assert_true(decodes(job, bytes));
    free(job.stored);
    return job.stored_size;
}

static void test_weights_shrink_nearly_to_their_entropy(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        uint8_t *bytes = weights(kind, FULL);
        const double ratio = (double)FULL / round_trip(bytes, FULL, kinds[kind].dtype);
        if (ratio < kinds[kind].min_ratio) fail_msg("kind %zu is %.3f times smaller", kind, ratio);
        free(bytes);
    }
}

static void test_any_size_and_range_survives(void **state) {
    (void)state;
    static const uint32_t sizes[] = {1, 2, 3, 15, 16, 17, 511, 4097, 8191, 8192, 8193, 16386, 32771, 70001, FULL - 1};
    uint64_t random = 1;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        uint8_t *bytes = weights(kind, FULL);
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            codec_job job = encode(bytes, sizes[i], kinds[kind].dtype);
            for (int trial = 0; trial < 8; trial++) {
                assert_true(decodes(job, bytes));
                job.skip = (uint32_t)(next_random(&random) % (sizes[i] + 1));
                const uint32_t rest = sizes[i] - job.skip;
                job.size = trial == 0 ? rest : (uint32_t)(next_random(&random) % (smaller(rest, 1U << 3 * trial) + 1));
            }
            free(job.stored);
        }
        free(bytes);
    }
}

static void test_every_bit_pattern_survives_among_weights(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        uint8_t *bytes = weights(kind, FULL);
        for (uint32_t first = 0; first < 65536; first += 8192) {
            for (uint32_t i = 0; i < 8192; i++) memcpy(bytes + 30 * i, &(uint16_t){(uint16_t)(first + i)}, 2);
            assert_true(round_trip(bytes, FULL, kinds[kind].dtype) < FULL);
        }
        free(bytes);
    }
}

static void test_constants_and_lone_outliers_survive(void **state) {
    (void)state;
    uint8_t *bytes = malloc(FULL);
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        assert_int_equal(round_trip(memset(bytes, 0, FULL), FULL, kinds[kind].dtype), 16);
        assert_true(round_trip(memset(bytes, 0xFF, FULL), FULL, kinds[kind].dtype) < FULL * 0.52);
        for (size_t i = 0; i < 255; i++) bytes[1021 * i] = (uint8_t)i;
        assert_true(round_trip(bytes, FULL, kinds[kind].dtype) < FULL * 0.53);
    }
    free(bytes);
}

static void test_noise_and_other_dtypes_are_stored_as_they_are(void **state) {
    (void)state;
    uint8_t *inputs[] = {noise(FULL, 3), weights(0, FULL)};
    for (size_t i = 0; i < 2; i++) {
        const codec_job job = encode(inputs[i], FULL, i ? TL_DTYPE_I16 : TL_DTYPE_BF16);
        assert_int_equal(job.stored_size, 16 + FULL);
        assert_memory_equal(job.stored + 16, inputs[i], FULL);
        assert_true(decodes(job, inputs[i]));
        free(job.stored);
        free(inputs[i]);
    }
}

static void test_any_flipped_bit_swap_or_hole_is_noticed(void **state) {
    (void)state;
    uint8_t *bytes = weights(0, 3000);
    codec_job job = encode(bytes, 3000, TL_DTYPE_BF16);
    assert_true(job.stored_size < 3000);
    job.size = 1;
    for (uint32_t bit = 0; bit < 8 * job.stored_size; bit++) {
        job.stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
        assert_false(decodes(job, NULL));
        job.stored[bit / 8] ^= (uint8_t)(1 << bit % 8);
    }
    uint64_t *words = (void *)job.stored;
    for (uint32_t i = 0; i + 1 < job.stored_size / 8; i++) {
        const uint64_t a = words[i], b = words[i + 1];
        words[i] = b, words[i + 1] = a;
        assert_int_equal(decodes(job, NULL), a == b);
        words[i] = words[i + 1] = 0;
        assert_int_equal(decodes(job, NULL), !a && !b);
        words[i] = a, words[i + 1] = b;
    }
    free(job.stored);
    free(bytes);
}

static void test_a_job_that_does_not_match_its_frame_fails(void **state) {
    (void)state;
    uint8_t *bytes = weights(0, 9000);
    const codec_job job = encode(bytes, 9000, TL_DTYPE_BF16);
    codec_job wrong[] = {job, job, job, job, job, job, job};
    wrong[0].seed++;
    wrong[1].frame_size++;
    wrong[2].stored_size -= 16;
    wrong[3].stored_size -= 1;
    wrong[4].stored_size = 0;
    wrong[5].skip = 1;
    wrong[6].skip = UINT32_MAX;
    for (size_t i = 0; i < COUNT_OF(wrong); i++) assert_false(decodes(wrong[i], NULL));
    assert_int_equal(lossless_codec.encode(&job), 0);
    assert_int_equal(lossless_codec.encode(&(codec_job){.stored_size = 2 * FULL}), 0);
    assert_int_equal(lossless_codec.encode(&(codec_job){.stored_size = 2 * FULL, .frame_size = FULL + 1}), 0);
    free(job.stored);
    free(bytes);
}

/* tests/contracts/stored/test_frames.py holds the same samples to the documented format. */
static void test_stored_samples_still_decode(void **state) {
    (void)state;
    static const struct {
        const char *path;
        uint32_t size, masks;
    } samples[] = {
        {STORED_SAMPLES "/frames-1/raw.frame", 21, 0xFFFFFFFF},
        {STORED_SAMPLES "/frames-1/fp8.frame", 8400, 0x81818181},
        {STORED_SAMPLES "/frames-1/bf16.frame", 3001, 0x83FF83FF},
        {STORED_SAMPLES "/frames-1/f16.frame", 16500, 0x01810181},
        {STORED_SAMPLES "/frames-1/f32.frame", 33002, 0x81000000},
    };
    static uint8_t stored[8192], wanted[FULL];
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        FILE *file = fopen(samples[i].path, "rb");
        assert_non_null(file);
        const uint32_t size = samples[i].size, stored_size = (uint32_t)fread(stored, 1, sizeof stored, file);
        fclose(file);
        for (uint32_t at = 0, random = 1; at < size; at++) {
            random = random * 1664525 + 1013904223;
            const uint32_t mask = samples[i].masks >> 8 * (at % 4) & 255;
            wanted[at] = (uint8_t)(mask == 255 ? random >> 24 : random >> 24 & random >> 16 & mask);
        }
        assert_true(decodes((codec_job){stored, NULL, 0x0123456789ABCDEF, stored_size, size, 0, size, 0}, wanted));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_weights_shrink_nearly_to_their_entropy),
        cmocka_unit_test(test_any_size_and_range_survives),
        cmocka_unit_test(test_every_bit_pattern_survives_among_weights),
        cmocka_unit_test(test_constants_and_lone_outliers_survive),
        cmocka_unit_test(test_noise_and_other_dtypes_are_stored_as_they_are),
        cmocka_unit_test(test_any_flipped_bit_swap_or_hole_is_noticed),
        cmocka_unit_test(test_a_job_that_does_not_match_its_frame_fails),
        cmocka_unit_test(test_stored_samples_still_decode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
