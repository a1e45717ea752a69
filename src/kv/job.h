/* A put, get or lookup of several keys, and the statistics of those that have ended. */
#pragma once

#include "device/fence_set.h"
#include "kv/item.h"
#include "os/event.h"

struct tl_kv_job {
    /* Constant. */
    tl_kv *store;
    kv_kind kind;
    bool prefix, stream_was_busy;
    kv_name parent;
    double began, timeout;
    arena memory;
    kv_item *items;
    size_t count;
    size_t admitted; /* later items found the queue full */
    uint64_t bytes;  /* in the admitted ones */

    kv_link link; /* locked while it is among the new jobs */
    fence_set fences;
    double poll_at;
    bool started, stopped;
    size_t unfinished;
    size_t first_miss;     /* of a prefix */
    size_t next_to_write;  /* space is given in the order of the keys */
    bool full;             /* a key was refused space */
    size_t tasks, batches; /* in flight */
    bool has_batches_to_add;
    uint64_t moved_bytes, ram_hits;
    struct kv_record *parent_pin;
    tl_transfer *transfer, *ram_transfer;

    atomic_bool cancelled;

    /* Locked. */
    os_condition changed;
    unsigned layer_waiters;
    bool ended, has_event;
    os_event event;
};

enum { KV_RESULTS = TL_KV_SKIPPED + 1 };

typedef struct kv_counts {
    uint64_t results[KV_RESULTS];
    uint64_t jobs, bytes;
    double seconds, busy_seconds, busy_since;
    size_t open_jobs, open_keys;
} kv_counts;

/* Locked. */
typedef struct kv_stats {
    uint64_t queued_bytes;
    kv_counts counts[KV_KINDS];
    tl_kv_report totals;
    tl_error last_error;
} kv_stats;

static inline tl_kv_job *kv_job_at(kv_link *link) {
    return KV_CONTAINER(link, tl_kv_job, link);
}

/* Counts the job and wakes its owner, who may free it at once. */
void kv_job_complete(tl_kv_job *job);
