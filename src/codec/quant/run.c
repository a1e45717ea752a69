/* Runs a job on the CPU: a tile is computed as F32 in the first cache, then narrowed. */
#include <string.h>

#include "base/arithmetic.h"
#include "codec/cast.h"
#include "codec/quant/quant.h"

const quant_type *quant_types(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return quant_types_avx2;
#endif
    return quant_types_plain;
}

typedef struct tiling {
    uint32_t height, width;
    uint64_t down, across;
} tiling;

static tiling tiling_of(const quant_job *job) {
    const uint32_t width = job->transposed ? QUANT_SQUARE : (uint32_t)smaller(round_up(job->columns, 8), QUANT_TILE);
    const uint32_t height = QUANT_TILE / width;
    return (tiling){height, width, (job->rows + height - 1) / height, (job->columns + width - 1) / width};
}

uint64_t quant_tile_count(const quant_type *type, const quant_job *job) {
    if (type->scheme == TL_SCHEME_GGML || !job->elements) return (job->elements + QUANT_TILE - 1) / QUANT_TILE;
    const tiling tiles = tiling_of(job);
    return job->matrices * tiles.down * tiles.across;
}

static void write_values(const quant_job *job, uint64_t index, const float *values, size_t count) {
    uint16_t rounded[QUANT_TILE];
    const tl_dtype from = job->rounding;
    uint8_t *out = job->out + index * (job->to == TL_DTYPE_F32 ? 4 : 2);
    if (from != TL_DTYPE_F32) {
        dtype_convert(rounded, from, values, TL_DTYPE_F32, count);
        dtype_convert(out, job->to, rounded, from, count);
    } else if (job->to != TL_DTYPE_F32) {
        dtype_convert(out, job->to, values, from, count);
    } else {
        memcpy(out, values, count * sizeof *values);
    }
}

static void run_tile(const quant_type *type, const quant_job *job, quant_place corner, uint32_t height,
                     uint32_t width) {
    _Alignas(64) float values[QUANT_TILE], line[QUANT_SQUARE];
    const uint64_t first = (uint64_t)corner.matrix * job->rows * job->columns;
    for (uint32_t i = 0; i < height; i++) {
        const quant_place at = {corner.matrix, corner.row + i, corner.column};
        type->run(job, at, width, job->transposed ? values + i * QUANT_SQUARE : values);
        if (!job->transposed) write_values(job, first + (uint64_t)at.row * job->columns + at.column, values, width);
    }
    for (uint32_t column = 0; job->transposed && column < width; column++) {
        for (uint32_t i = 0; i < height; i++) line[i] = values[i * QUANT_SQUARE + column];
        write_values(job, first + (uint64_t)(corner.column + column) * job->rows + corner.row, line, height);
    }
}

static void run_ggml_tile(const quant_type *type, const quant_job *job, uint64_t tile) {
    _Alignas(64) float values[QUANT_TILE];
    const uint32_t count = (uint32_t)smaller(job->elements - tile * QUANT_TILE, QUANT_TILE);
    type->run(job, (quant_place){.row = (uint32_t)tile}, count, values);
    write_values(job, tile * QUANT_TILE, values, count);
}

void quant_run(const quant_type *type, const quant_job *job, uint64_t first_tile, uint64_t tiles) {
    for (uint64_t tile = first_tile; tile < first_tile + tiles; tile++) {
        if (type->scheme == TL_SCHEME_GGML) {
            run_ggml_tile(type, job, tile);
            continue;
        }
        const tiling all = tiling_of(job);
        const quant_place corner = {.matrix = (uint32_t)(tile / all.across / all.down),
                                    .row = (uint32_t)(tile / all.across % all.down) * all.height,
                                    .column = (uint32_t)(tile % all.across) * all.width};
        run_tile(type, job, corner, (uint32_t)smaller(job->rows - corner.row, all.height),
                 (uint32_t)smaller(job->columns - corner.column, all.width));
    }
}
