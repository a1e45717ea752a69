/* Dequantising one of Wan 14B's feed-forward matrices, 13,824 by 5,120, in every type.
 *
 *     dequantize cuda:0 [ROWS]   ms for F32, F16 and BF16: the median and the slowest of 5 trials
 *     dequantize cpu [ROWS]      the same on 1 core
 *
 * The BF16 result is compared with that of all CPU cores. bench/expand.py has a peer, and Python's share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorlift/tensorlift.h>

#include "../tests/support/quantized.h"
#include "../tests/support/weights.h"
#include "base/error.h"
#include "os/thread.h"

enum { COLUMNS = 5120, TRIALS = 5 };

static tl_error error;
static uint64_t rows = 13824;

typedef struct side {
    tl_memory in, out;
} side;

static void must(tl_status status) {
    if (status == TL_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static side open_side(tl_engine *engine, const char *name, const uint8_t *input, size_t size) {
    tl_device *device;
    side self;
    must(tl_device_open(engine, name, &device, &error));
    must(tl_memory_allocate(device, size, &self.in, &error));
    must(tl_memory_allocate(device, 4 * rows * COLUMNS, &self.out, &error));
    must(tl_memory_write(self.in, input, size, &error));
    return self;
}

/* Groups of 128 in a random order, a global scale of 1, then bytes that make no float infinite. */
static uint8_t *make_input(size_t size) {
    uint8_t *input = malloc(size);
    uint64_t state = 1;
    if (!input) must(OUT_OF_MEMORY(&error));
    for (size_t i = 0; i < size; i++) input[i] = (uint8_t)(next_random(&state) >> 24 & 0xBF);
    for (uint32_t i = 0; i < COLUMNS; i++) memcpy(input + 4 * i, &(uint32_t){i * 2654435761U % COLUMNS / 128}, 4);
    memcpy(input + 4 * COLUMNS, &(float){1}, 4);
    return input;
}

static tl_quantized placed(tl_quantized weight, const side *on) {
    uint64_t next = 8 * COLUMNS;
    for (quant_part_index i = 0; i < PART_COUNT; i++) {
        tl_quantized_part *part = quantized_part(&weight, i);
        const uint64_t offset = i == PART_GROUPS ? 0 : i == PART_GLOBAL_SCALE ? 4 * COLUMNS : next;
        if (part->bytes) part->address = (uint8_t *)on->in.base + offset;
        next += round_up(part->bytes, 256);
    }
    return weight;
}

static double seconds_for(const tl_quantized *weight, tl_dtype to, const side *on, int calls) {
    uint8_t byte;
    const double began = os_now();
    for (int i = 0; i < calls; i++) must(tl_dequantize(weight, to, on->out, TL_FOREVER, &error));
    if (tl_device_describe(on->out.device)->kind != TL_DEVICE_CPU) must(tl_memory_read(on->out, &byte, 1, &error));
    return (os_now() - began) / calls;
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void measure(const char *name, const char *note, tl_quantized weight, const side *on, const side *host) {
    static const tl_dtype results[] = {TL_DTYPE_F32, TL_DTYPE_F16, TL_DTYPE_BF16};
    const tl_quantized reference = placed(weight, host);
    weight = placed(weight, on);
    weight.threads = 1;
    seconds_for(&weight, TL_DTYPE_BF16, on, 1);
    printf("%-18s %-11s", name, note);
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        double trials[TRIALS];
        for (int trial = 0; trial < TRIALS; trial++)
            trials[trial] = 1e3 * seconds_for(&weight, results[i], on, on->out.device == host->out.device ? 1 : 40);
        qsort(trials, TRIALS, sizeof *trials, ascending);
        printf("  %s %.3f (%.3f)", tl_dtype_describe(results[i])->name, trials[TRIALS / 2], trials[TRIALS - 1]);
    }
    uint64_t digests[2];
    must(tl_dequantize(&reference, TL_DTYPE_BF16, host->out, 0, &error));
    must(tl_memory_digest(on->out, 2 * rows * COLUMNS, NULL, &digests[0], &error));
    must(tl_memory_digest(host->out, 2 * rows * COLUMNS, NULL, &digests[1], &error));
    if (digests[0] != digests[1]) must(FAIL(&error, TL_ERROR_DEVICE, "%s gives other bytes than the CPU", name));
    printf("\n");
}

static void measure_type(const quant_type *type, const side *on, const side *host) {
    const tl_scheme scheme = type->scheme;
    const char *name = type->kernels[1] + strlen("dequantize_");
    const bool by_input = scheme >= TL_SCHEME_GPTQ && scheme <= TL_SCHEME_AWQ;
    tl_quantized weight = {.size = sizeof weight, .scheme = scheme, .bits = 4, .nested_block = 256};
    weight.rows = by_input ? COLUMNS : rows, weight.columns = by_input ? rows : COLUMNS;
    weight.block_rows = by_input || scheme == TL_SCHEME_SCALED ? 128 : 1;
    weight.block_columns = scheme == TL_SCHEME_BITSANDBYTES ? 64 : 128;
    weight.transposed = by_input || scheme == TL_SCHEME_MXFP4;
    tl_quantized other = weight;
    quantized_describe(&weight, type->dtype, 0);
    measure(name, weight.transposed ? "transposed" : "", weight, on, host);
    const bool has_zeros = scheme == TL_SCHEME_COMPRESSED || scheme == TL_SCHEME_COMPRESSED_PACKED;
    if (!has_zeros && scheme != TL_SCHEME_GPTQ && scheme != TL_SCHEME_BITSANDBYTES) return;
    quantized_describe(&other, type->dtype, scheme == TL_SCHEME_GPTQ ? 7 : 1);
    measure(name, has_zeros ? "zeros" : by_input ? "g_idx" : "nested", other, on, host);
}

int main(int count, char **arguments) {
    if (count < 2) return fprintf(stderr, "usage: dequantize DEVICE [ROWS]\n"), 2;
    if (count > 2) rows = round_up(larger(strtoull(arguments[2], NULL, 10), 1), 128);
    tl_engine *engine;
    must(tl_engine_create(NULL, &engine, &error));
    const size_t size = rows * COLUMNS * 5 / 4 + 8 * COLUMNS;
    uint8_t *input = make_input(size);
    const side on = open_side(engine, arguments[1], input, size), host = open_side(engine, "cpu", input, size);
    for (const quant_type *type = quant_types(); type->run; type++) measure_type(type, &on, &host);
    free(input);
    tl_engine_destroy(engine);
    return 0;
}
