/* The pool of worker threads, which run requests and tasks. */
#pragma once

#include "codec/codec.h"
#include "engine/scheduler.h"

enum {
    MAX_SEGMENTS = 1024, /* in a request */
    MAX_WORKERS = 256,   /* the stuck ones included */
};

struct worker {
    worker *next, *next_idle;
    tl_engine *engine;
    os_thread thread;
    os_condition wake;
    unsigned number;
    bool idle, exited, detached;

    /* While blocking, it is in a call that may never return, and touches nothing of the caller's. The watchdog may then
     * abandon it: its work counts as over, and the worker clears up alone if it ever comes back. */
    bool blocking, no_timeout, abandoned;
    cancel_token cancel;
    double cancelled_at;

    request request;
    struct task_group *group;
    size_t task_index; /* in `group` */
    uint64_t stuck_on; /* a checksum of the subject of the task that it was abandoned in; or 0 */

    /* Its own thread's. */
    int node;
    segment segments[MAX_SEGMENTS], chunk_segments[MAX_SEGMENTS];
    device_copy copies[MAX_SEGMENTS];
    union {
        tl_piece delivered[MAX_SEGMENTS];
        codec_job jobs[MAX_SEGMENTS];
    };
};

typedef struct worker_pool {
    worker *all, *idle;
    worker *retired; /* in neither of those lists, and not joined yet */
    unsigned count, stuck;
    unsigned busy;   /* workers that use a CPU core */
    unsigned waking; /* workers that have been called and have not looked for work yet */
    os_condition changed;
} worker_pool;

tl_status workers_ensure(tl_engine *engine, tl_error *error);
void workers_call(tl_engine *engine);         /* finds a worker, if there is work that could start */
void workers_stop(tl_engine *engine);         /* unlocks meanwhile */
void workers_join_retired(tl_engine *engine); /* likewise */
void worker_run_request(worker *self);        /* the one that it has begun; likewise */
void worker_begin_blocking(worker *self, bool no_timeout);
void worker_cancel(worker *self);
void worker_abandon(worker *self, bool stalled);
void worker_free(worker *self);

/* Runs the worker's request, without the lock. TL_PENDING if it is done but for an upload from its staging buffer; an
 * error if the worker was abandoned. */
tl_status move_request(worker *self, tl_error *error);
