/* A transfer is a queue of batches, and a batch has a part for each file that it touches. */
#pragma once

#include "device/fence_set.h"
#include "engine/engine.h"
#include "engine/plan.h"
#include "engine/route.h"
#include "engine/stats.h"
#include "os/thread.h"

typedef struct batch batch;
typedef struct part part;

struct part {
    part *next; /* in the I/O queue */
    batch *batch;
    storage_file *file;
    storage_file *framed;        /* what the file decodes to, if the extents are its frames: see frames.h */
    struct frame_writer *writer; /* if the extents are frames to encode */
    struct io_queue *io_queue;
    plan plan;
    uint64_t waiting; /* bytes in the plan */
    bool queued;
    bool pinned;   /* the file is pinned memory, which the device copies by itself */
    bool mappable; /* DMA could take its bytes from the page cache */
    bool warm;     /* its last chunk was cached, so the next is likely to need a CPU core rather than the volume */
};

struct batch {
    batch *next;
    tl_transfer *transfer;
    uint64_t number;
    double added_at;
    bool fenced;    /* its parts are not in their I/O queues yet */
    bool on_caller; /* they never will be: see short_path.h */

    /* It ends with its last reference: one for its fences, and one for each queued part, request and copy. */
    size_t references;

    tl_error failure; /* of one that fails alone; its code is TL_OK until then */

    /* Constant. */
    batch_listener *listen; /* NULL unless it fails alone */
    void *listen_context;
    direction way;
    uint64_t bytes;
    bool reshapes; /* so half of each staging buffer is kept for results */
    bool inspects, scatters;
    bool fills_ram, calls_back;
    extent *extents;
    segment *segments;
    part *parts;
    size_t part_count;
    fence_set fences; /* polled by the poller alone */
};

/* Segments that a worker holds out for the waiting thread to pass to `receive`. */
typedef struct delivery {
    struct delivery *next;
    const tl_piece *segments;
    size_t count;
    enum { DELIVERY_WAITING, DELIVERY_TAKEN, DELIVERY_DONE } state;
    os_condition *done;
} delivery;

struct tl_transfer {
    tl_transfer *next;
    tl_engine *engine;           /* constant */
    tl_transfer_options options; /* constant */
    bool hidden;                 /* constant; see transfer_hide */
    bool repeated;               /* constant; see transfer_expect_repeat */
    bool awaited;                /* constant; see transfer_expect_wait */
    os_condition changed;

    batch *open, **open_end; /* oldest first */
    batch *finished;         /* ended; the caller's thread frees them, since that can block */
    uint64_t batches;
    unsigned running; /* requests */
    delivery *deliveries;
    bool delivering;

    uint64_t ram_available; /* as transfer_measure_ram first found it; 0 before */
    trial trial;
    bool reads_direct; /* its last cold read went around the page cache */

    /* Ahead of a cold buffered read, what seems cached is the kernel's read-ahead, and is still on its way. The file
     * is only compared. */
    const storage_file *fetching;
    uint64_t fetching_until;

    bool caller_waits; /* since it last added a batch */
    unsigned windows;  /* that are still held: it has not ended before they are released */

    stats_counters stats;
    tl_error failure; /* its code is TL_OK until something fails */
};

/* These are called without the lock. batch_build takes `extents` even if it fails. */
tl_status batch_build(tl_transfer *transfer, direction way, extent *extents, size_t count, batch **built,
                      tl_error *error);
void batch_free_all(tl_engine *engine, batch *first);
