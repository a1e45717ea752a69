/* Gathering and scattering on a GPU, around a codec's kernel. This header builds for the GPU too. */
#pragma once

#include <tensorlift/dtype.h>

/* Rows at even steps, and the same bytes without gaps. Together they are under 4 GiB. */
typedef struct codec_rows {
    uint8_t *strided, *packed;
    uint64_t stride;
    uint32_t size, count;
} codec_rows;

/* The kernel's argument. It runs a block for each item of `rows`, which lies in the GPU's or in pinned memory. */
typedef struct rows_batch {
    const codec_rows *rows;
    uint32_t gathers; /* it writes `packed`; otherwise `strided` */
} rows_batch;

#define ROWS_KERNEL "copy_rows"
