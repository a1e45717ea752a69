/* A store's event loop, and the tasks that it posts to the engine's workers. */
#pragma once

#include "engine/engine.h"
#include "kv/entry.h"
#include "kv/list.h"
#include "os/thread.h"

typedef struct kv_folder kv_folder;
typedef struct kv_item kv_item;
typedef struct kv_task kv_task;
typedef void kv_step(kv_task *self);

/* A call that may hang. It owns all that it touches, since its item may finish first. */
struct kv_task {
    engine_task base;
    kv_task *next;
    tl_kv *store;
    kv_folder *folder;
    kv_item *item;         /* NULL if none waits for it */
    kv_step *run, *finish; /* on a worker, and then on the loop */
    bool is_scan;
    tl_error error;

    kv_entry_ref entry;
    uint64_t size, layout, dtypes, frame_count;
    kv_entry_info found; /* the task frees what is left in it */
    bool mappable;
    kv_scan scan;
    struct kv_record *victim; /* to evict, with copies of its times */
    int64_t modified_ns;
    double used_at;
    os_space space;
    double measured_at; /* 0 if `space` is unknown */
};

typedef struct kv_folder_tasks {
    unsigned running, limit; /* scans do not count, since they are slow even on a healthy mount */
    double answered_at;
} kv_folder_tasks;

typedef struct kv_loop {
    os_thread thread;
    cancel_token closing;
    kv_link jobs;

    /* Locked. */
    os_condition wake;
    bool woken, closed;
    size_t tasks; /* with the workers; the last one frees a closed store */
    kv_link new_jobs;
    kv_task *finished_tasks;
    struct kv_batch *finished_batches;
} kv_loop;

void *kv_loop_run(void *store);
void kv_loop_wake(tl_kv *store); /* from any thread, with the lock held */

/* For the closing thread, once the loop has ended. Frees the store, or leaves that to its last task. */
void kv_loop_close(tl_kv *store);

/* NULL when memory runs out. */
kv_task *kv_task_create(tl_kv *store, kv_folder *folder, kv_step *run, kv_step *finish);
void kv_task_start(kv_task *self);

/* Whether none of its tasks has come back for a whole timeout. */
bool kv_folder_is_stalled(const tl_kv *store, const kv_folder *folder);
