/* The pool of staging buffers. */
#pragma once

#include "engine/frames.h"
#include "engine/scheduler.h"

typedef struct staging_buffer {
    struct staging_buffer *next;
    device_buffer *buffer;
    storage_gpu_buffer on_gpu; /* the same, as storage sees one that is on the device */
    unsigned number;
    unsigned group;       /* the first number of those that were pinned with it */
    unsigned last_worker; /* the number of the last worker to take it */

    /* While its upload runs on with no worker. */
    batch *batch;
    uint64_t bytes, sequence;
    double copy_began;
    decoding decoding; /* in place of a plain upload */
} staging_buffer;

/* The staging buffers. A request reserves a place as it starts, so it waits for no other to end. */
typedef struct staging {
    size_t capacity, reserved, count, peak;
    unsigned made;
    size_t promised; /* are being pinned, beyond their makers' own */
    os_condition pinned;
    staging_buffer *idle;
    staging_buffer *copying, **copying_end; /* oldest first; each keeps its reservation */
    uint64_t copies_started;                /* copies that have been left to run */
} staging;

/* The first two are called without the lock. */
tl_status staging_wait(const tl_engine *engine, staging_buffer *used, tl_error *error);
tl_status staging_take(worker *self, tl_device *device, bool on_device, tl_error *error);
void staging_give_back(tl_engine *engine, staging_buffer *used); /* ends a reservation; `used` may be NULL */
void staging_leave_copying(tl_engine *engine, staging_buffer *used, batch *owner);
void staging_reap(tl_engine *engine, staging_buffer **link); /* waits for one of `copying`, unlocking meanwhile */
void staging_destroy(staging_buffer *first);                 /* a list of staging buffers, without the lock */
