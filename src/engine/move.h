/* One chunk of a request on its way through a pipeline: a source, a transform and a sink. move.c chooses the pipeline
 * and deals with storage, and scatter.c with the caller's memory. */
#pragma once

#include "engine/state.h"

/* A chunk that is nearly all cached counts as cached. */
#define MIN_CACHED_FRACTION 0.9

typedef struct move {
    worker *worker;
    const batch *batch;
    tl_transfer *transfer;
    tl_device *device; /* NULL for `receive`, and for bytes that go nowhere */
    chunk chunk;
    bool cached, read_ahead; /* it was in the cache before the transfer; the kernel has been fetching it for us */
    bool guess_if_cached;    /* the system will not say */
    bool opens_run;
    double began; /* the call to storage */
    char reason[320];

    /* The source sets these. */
    const device_buffer *bytes; /* a staging buffer, a window, or a file of pinned RAM */
    size_t lead;                /* where the chunk's first byte lies in it */
    device_buffer *signal;      /* the buffer whose event says that the copies have finished */
    decoding decoding;          /* for frames that have no staging buffer */
} move;

typedef tl_status move_stage(move *self, tl_error *error);

size_t offset_in_buffer(const move *self, const segment *part_of); /* of a segment's first byte */
size_t move_results(const move *self); /* of what is gathered or converted: the staging buffer's second half */

/* Whether a call to storage for each segment would cost little. */
bool move_has_large_segments(const move *self);

/* These are called without the lock. */

/* steps.c: a source that transforms too, in place of one read, where that is faster. */
bool goes_in_steps(const move *self);
move_stage read_in_steps;

/* The transform: inspects the chunk, and gathers or converts what has to leave from the staging buffer. */
move_stage transform_on_cpu;

/* The sink of a read. TL_PENDING while an upload from the staging buffer is still running. */
move_stage scatter;

/* Start the copies between `bytes` and the device, in the batch's direction; wait for them; or both. */
move_stage start_chunk, finish_chunk, copy_and_wait;

bool has_frames(const move *self);

/* Shows a part of a segment, as it lies in the staging buffer, to its extent's inspector. */
tl_status inspect_segment(const move *self, const segment *next, tl_error *error);

/* Maps the pages of a segment's result, in host memory, in one step rather than a fault at a time. */
void segment_prepare_memory(const segment *self);
