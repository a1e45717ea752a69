/* Decides which request starts next, from one I/O queue for each volume, and notices when a batch has ended. */
#pragma once

#include "engine/batch.h"
#include "engine/depth.h"

enum { PRIORITIES = 3 };

typedef struct io_queue {
    struct io_queue *next;
    char volume[sizeof(((storage_file *)0)->volume)];
    bool writes, pinned;
    depth_controller depth_controller;
    /* For cold reads from a disk through the page cache: those that rely on its read-ahead, and the others. */
    depth_controller buffered_controller, mapped_controller;
    part *queue;                /* by priority, then by age */
    part *newest[PRIORITIES];   /* of each priority, while it is queued; a KV get queues a thousand */
    size_t pending[PRIORITIES]; /* queued parts and running requests */
    uint64_t waiting;           /* bytes in the queue */
    unsigned users;             /* parts and stuck workers that point here */
    unsigned running;           /* requests that wait for the volume */
    unsigned stuck;
    double progress_at;
} io_queue;

typedef struct scheduler {
    io_queue *io_queues;
    size_t calling_back; /* running requests of batches that call back */
} scheduler;

/* What limits a request. */
typedef enum request_kind {
    REQUEST_COLD,   /* the volume: io_queue.running */
    REQUEST_WARM,   /* CPU cores: worker_pool.busy */
    REQUEST_WINDOW, /* the driver: window_pool.running */
} request_kind;

/* What one worker has taken from a part. It moves it through a staging buffer, a chunk at a time. */
typedef struct request {
    part *part; /* NULL once the worker has been abandoned */
    io_queue *io_queue;
    storage_file *file;
    chunk range;
    request_kind kind;
    bool follows_cold_read;
    struct staging_buffer *staging_buffer;
    storage_io io;
} request;

typedef struct worker worker;

tl_status schedule_batch(batch *added, tl_error *error);
void schedule_start(batch *self);
void batch_unref(batch *self);
void batch_fail(batch *self, const tl_error *cause); /* and its transfer, unless it fails alone */
void transfer_fail(tl_transfer *self, const tl_error *cause);
void transfer_warn(tl_transfer *self, const char *warning);
void transfer_count_bytes(tl_transfer *self, uint64_t bytes);
void transfer_measure_ram(tl_transfer *self); /* sets `ram_available` once; unlocks meanwhile */
size_t max_requests(const tl_engine *engine); /* each takes a buffer and a worker */
bool request_ready(const tl_engine *engine);
bool request_would_map(const tl_engine *engine);
bool request_begin(worker *self);
void request_take(worker *self, part *from);  /* begins one from this part, whatever else is waiting */
void request_count(worker *self, int change); /* steps in (1) or out (-1) of the count that limits its kind */
void request_end(worker *self);
bool fills_huge_folios(const part *self); /* when its cold reads go through the page cache */
depth_controller *controller_of(const part *self);
plan_limits chunk_limits(const tl_engine *engine, const part *from);
