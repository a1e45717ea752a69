/* A transfer is a queue of batches, which tl_load and tl_save add while earlier ones run. */
#ifndef TENSORLIFT_TRANSFER_H
#define TENSORLIFT_TRANSFER_H

#include <tensorlift/engine.h>

/* While a transfer has work that could run, each transfer of a lower priority keeps to one request at a time. */
typedef enum tl_priority {
    TL_PRIORITY_BACKGROUND = -1,
    TL_PRIORITY_NORMAL = 0,
    TL_PRIORITY_URGENT = 1,
} tl_priority;

/* A part of a target that names no memory. Parts come in any order, and hold whole elements or blocks. */
typedef struct tl_piece {
    void *context;     /* the target's */
    uint64_t offset;   /* where the part belongs in the target's result */
    const void *bytes; /* valid until the callback returns */
    size_t size;
} tl_piece;

typedef struct tl_transfer_options {
    size_t size;
    tl_io io;
    tl_priority priority;
    uint64_t total_bytes; /* what all batches will add up to, if known: auto asks whether RAM can cache that much */

    /* Receives pieces, one call at a time, on a thread that is inside tl_transfer_wait, while reads go on. Returning
     * false cancels the transfer. It must not wait on or destroy the transfer. Pieces keep their staging buffers
     * until it has taken them, so with a single buffer every other transfer waits, even one that it starts. */
    bool (*receive)(void *context, const tl_piece *piece);
    void *context;
} tl_transfer_options;

TL_API tl_status tl_transfer_create(tl_engine *engine, const tl_transfer_options *options, tl_transfer **transfer,
                                    tl_error *error);

/* Waits up to `seconds` (0 polls; TL_FOREVER) for every batch added so far.
 *   TL_OK       their bytes are in place, for any stream to use; more batches may follow
 *   TL_PENDING  not yet
 *   an error    the first that any batch met. The transfer is over, nothing touches its memory any more, and the
 *               contents of unfinished targets are undefined. */
TL_API tl_status tl_transfer_wait(tl_transfer *transfer, double seconds, tl_error *error);

/* The same for one batch. A transfer numbers its batches from 0, as they are added. */
TL_API tl_status tl_transfer_wait_batch(tl_transfer *transfer, uint64_t batch, double seconds, tl_error *error);

/* Drops the work that has not begun, and returns at once. Copies under way still finish: wait before reusing memory. */
TL_API void tl_transfer_cancel(tl_transfer *transfer);

/* A snapshot of the progress and of the paths taken, at any time. Release it with tl_free. */
TL_API tl_status tl_transfer_stats(tl_transfer *transfer, tl_stats **stats, tl_error *error);

/* Cancels what is unfinished, and blocks until nothing touches the caller's memory. Accepts NULL. */
TL_API void tl_transfer_destroy(tl_transfer *transfer);

#endif
