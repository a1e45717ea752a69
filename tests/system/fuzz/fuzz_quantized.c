/* A quantised weight's description, which comes from a model's configuration and its tensors' shapes. Whatever the plan
 * accepts must stay inside its parts, and fill the whole result. */
#include "harness.h"

#include "codec/quant/plan.h"
#include "support/quantized.h"

enum { MAX_RUN_BYTES = 64 << 10 };

typedef struct description {
    uint64_t rows, columns, matrices, block_rows, block_columns, nested_block;
    uint16_t dtypes[PART_COUNT];
    uint8_t scheme, bits, rounding, to, transposed;
    uint8_t shared, shifted; /* a bit for each part */
    uint8_t shift;           /* of their addresses, as a power of 2 */
} description;

static tl_quantized weight_of(const description *given) {
    tl_quantized weight = {.scheme = given->scheme,
                           .rows = given->rows,
                           .columns = given->columns,
                           .matrices = given->matrices,
                           .block_rows = given->block_rows,
                           .block_columns = given->block_columns,
                           .nested_block = given->nested_block,
                           .bits = given->bits,
                           .rounding = given->rounding,
                           .transposed = given->transposed % 2};
    for (quant_part_index i = 0; i < PART_COUNT; i++)
        *quantized_part(&weight, i) = (tl_quantized_part){.bytes = given->dtypes[i] != 0, .dtype = given->dtypes[i]};
    return weight;
}

/* Gives a part the size that a refusal asks for, which a fuzzer would seldom guess. */
static bool resize(tl_quantized *weight, const char *refusal, unsigned shared) {
    static const char *const names[PART_COUNT] = {"`values`", "`scales`", "`zeros`",         "`global_scale`",
                                                  "`groups`", "`levels`", "`nested_levels`", "`nested_scales`"};
    const char *need = strstr(refusal, "scheme need ");
    for (quant_part_index i = 0; need && i < PART_COUNT; i++) {
        const uint64_t sharers = i != PART_VALUES && shared >> i & 1 ? larger(weight->matrices, 1) : 1;
        if (strncmp(refusal, names[i], strlen(names[i])) == 0)
            quantized_part(weight, i)->bytes = strtoull(need + strlen("scheme need "), NULL, 10) / sharers;
    }
    return need;
}

static bool plan(tl_quantized *weight, unsigned shared, const quant_type **type, quant_job *job) {
    tl_error error;
    for (unsigned tries = 0; !succeeded(quant_plan(quant_types_plain, weight, type, job, &error), &error); tries++) {
        assert(tries <= PART_COUNT);
        if (!resize(weight, error.message, shared)) return false;
    }
    return true;
}

/* Twice, over different bytes, so that a value that is not written shows. */
static void run(const tl_quantized *weight, const quant_type *type, quant_job job, tl_dtype to) {
    const size_t size = job.elements * (to == TL_DTYPE_F32 ? 4 : 2);
    uint8_t *results[] = {calloc(size, 1), memset(malloc(size), 0xA5, size)};
    tl_error error;
    bool aimed = true;
    for (size_t i = 0; i < COUNT_OF(results) && aimed; i++) {
        quant_job own = job;
        aimed = succeeded(quant_aim(weight, &own, to, results[i], &error), &error);
        if (aimed) quant_run(type, &own, 0, quant_tile_count(type, &own));
    }
    assert(!aimed || memcmp(results[0], results[1], size) == 0);
    free(results[0]);
    free(results[1]);
}

/* A description, and then bytes that repeat to fill each part. */
static void check_weight(const input *given) {
    description wanted;
    if (given->size <= sizeof wanted) return;
    memcpy(&wanted, given->bytes, sizeof wanted);
    tl_quantized weight = weight_of(&wanted);
    const quant_type *type;
    quant_job job;
    if (!plan(&weight, wanted.shared, &type, &job)) return;
    assert(quant_grid(type, &job) < UINT32_C(1) << 31);
    uint64_t most = 4 * job.elements;
    for (quant_part_index i = 0; i < PART_COUNT; i++) most = larger(most, quantized_part(&weight, i)->bytes);
    if (most > MAX_RUN_BYTES) return;

    uint8_t *parts[PART_COUNT] = {0};
    const size_t period = given->size - sizeof wanted;
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        tl_quantized_part *part = quantized_part(&weight, i);
        const size_t shift = wanted.shifted >> i & 1 ? 1U << wanted.shift % 4 : 0;
        if (!part->bytes) continue;
        part->address = (parts[i] = malloc(shift + part->bytes)) + shift;
        for (size_t at = 0; at < part->bytes; at += period)
            memcpy(parts[i] + shift + at, given->bytes + sizeof wanted, smaller(period, part->bytes - at));
    }
    assert(quant_plan(quant_types_plain, &weight, &type, &job, NULL) == TL_OK);
    run(&weight, type, job, wanted.to);
    for (quant_part_index i = 0; i < PART_COUNT; i++) free(parts[i]);
}

const fuzz_case fuzz_cases[] = {{'w', check_weight}, {0}};
