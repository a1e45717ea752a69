/* What every feature asks of the engine: move these bytes between this storage and this memory. */
#pragma once

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>

#include "storage/storage.h"

/* Rows at even steps in memory, once for each page. Its bytes count page by page, and row by row within a page. */
typedef struct region {
    void *base; /* as in tl_memory */
    uint64_t offset;
    uint64_t size, rows, stride; /* neither of the first two is 0 */
    const uint64_t *pages;       /* NULL for page 0 alone */
    size_t page_count;
    uint64_t page_stride;
} region;

/* Sees a segment of an extent on a worker, several at once and in any order: after it was read and before it is sent
 * on, or before it is written, and again if another path is then tried. `position` counts the extent's bytes, and is a
 * multiple of its unit. A failure ends the batch. */
typedef tl_status extent_inspector(void *context, uint64_t position, const void *bytes, size_t size, tl_error *error);

/* The largest unit that an extent with an inspector may have. */
enum { LARGEST_UNIT = 64 << 10 };

/* Rows that lie at even steps in a file, and packed in memory; or one plain range of a file, scattered in memory. */
typedef struct extent {
    storage_file *file;
    uint64_t offset;   /* of the first row */
    uint64_t size;     /* stored bytes in all rows */
    uint64_t row;      /* stored bytes in one row, which divide `size`; 0 if the extent is one plain range */
    uint64_t stride;   /* from one row's start to the next's, at least `row` */
    uint32_t unit;     /* no segment ends inside so many bytes: an element or a block. 0 counts as 1 */
    tl_dtype from, to; /* converted on the way if they differ */

    /* With no device, the result goes to the transfer's `receive`, with `base` as the segment's context. */
    tl_memory memory;
    bool unfenced; /* the work on the memory's stream is known not to matter, so the batch need not wait for it */

    /* These are for plain ranges only, and what they point to must last until the batch has ended. */
    const region *regions; /* in place of the memory's base and offset; their bytes add up to `size` */
    size_t region_count;
    extent_inspector *inspect; /* also for bytes that go nowhere */
    void *inspect_context;

    /* Optional, for a write with regions: it is compressed as elements of `from`. See frame_writer.h. */
    struct frame_writer *writer;

    /* Set by the engine alone: the extent is one stored frame, of that file or for the writer, and so much of it is
     * wanted. `size` is 0 for any other extent. */
    struct {
        storage_file *of;
        size_t number;
        uint32_t skip, size;
        uint64_t position, total; /* where those bytes start among the regions', and how many the regions hold */
    } frame;
} extent;

typedef enum direction {
    IO_READ,
    IO_WRITE,   /* plain ranges only */
    IO_DISCARD, /* read and dropped: to measure storage, or to fill a cache */
} direction;
