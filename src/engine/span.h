/* What every feature asks of the engine: move these bytes between this storage and this memory. */
#ifndef TL_ENGINE_SPAN_H
#define TL_ENGINE_SPAN_H

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>

#include "storage/storage.h"

/* Rows that lie at even steps in a file, and packed in memory. */
typedef struct span {
    storage_file *file;
    uint64_t offset;   /* of the first row */
    uint64_t size;     /* stored bytes in all rows */
    uint64_t row;      /* stored bytes in one row, which divide `size`; 0 if the span is one plain range */
    uint64_t stride;   /* from one row's start to the next's, at least `row` */
    uint32_t unit;     /* no piece ends inside so many bytes: an element or a block. 0 counts as 1 */
    tl_dtype from, to; /* converted on the way if they differ */

    /* With no device, the result goes to the transfer's `receive`, with `base` as the piece's context. */
    tl_memory memory;
} span;

typedef enum direction {
    TO_MEMORY,
    TO_STORAGE, /* plain ranges only */
    TO_NOWHERE, /* read and dropped: to measure storage, or to fill a cache */
} direction;

#endif
