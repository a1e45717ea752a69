/* A call into storage that may never return, such as an open, a listing or a sync. It runs on a worker, so that its
 * caller can give up on it. */
#pragma once

#include <tensorlift/engine.h>

#include "storage/storage.h"

typedef struct engine_task engine_task;
typedef tl_status task_function(engine_task *self, storage *store, cancel_token *cancel, tl_error *error);

/* The first member of a struct that owns all that `run` touches, since a stuck worker can outlive the caller. */
struct engine_task {
    task_function *run;
    void (*clean_up)(engine_task *self); /* frees the rest of that struct; may be NULL */
    bool no_timeout;                     /* silence is no sign of a stall, as in a long sync */
    bool local;          /* it is short and cannot hang, so if it runs alone, the caller's thread runs it */
    const char *subject; /* the path or URL that a timeout's message names */
    storage_file *file;  /* NULL, or a file to release with the engine_task */

    tl_engine *engine;
    atomic_uint references;
    engine_task *next;
};

/* Returns a zeroed struct of `size` bytes with its own copy of `subject`, or NULL when memory runs out. */
void *task_create(tl_engine *engine, size_t size, task_function *run, void (*clean_up)(engine_task *),
                  const char *subject);

/* Drops the caller's reference. These accept NULL tasks. */
void task_release(engine_task *self);
void tasks_release(engine_task *const *tasks, size_t count);

/* Runs tasks, many at once, and blocks until all have succeeded, one has failed or stalled, or `interrupt`, which may
 * be NULL, stops it. Of several failures it reports the first in the array. After a failure a worker may still be
 * inside any of them, so the caller may only release them. */
tl_status tasks_run(engine_task *const *tasks, size_t count, const tl_interrupt *interrupt, tl_error *error);
tl_status task_run(engine_task *self, const tl_interrupt *interrupt, tl_error *error);

/* Runs a task without waiting: exactly once, at the latest as the engine ends. Its status is dropped and it has no
 * timeout, so the caller must limit how many it has posted. */
tl_status task_post(engine_task *self, tl_error *error);

/* storage_release that cannot hang: a worker closes a remote file. Accepts NULL. */
void engine_release_file(tl_engine *engine, storage_file *file);
