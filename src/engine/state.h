/* The engine's struct, for its own files: each module's state, under one lock.
 *
 * That lock guards all of the engine's, transfers' and workers' fields that are not marked constant. It is never held
 * during a call to storage, a driver or the caller. The functions of the headers below expect it held, unless they say
 * otherwise. */
#pragma once

#include "base/arena.h"
#include "engine/helper.h"
#include "engine/staging.h"
#include "engine/task_pool.h"
#include "engine/trace.h"
#include "engine/zero_copy.h"

struct tl_engine {
    /* Constant. */
    tl_engine_options settings;
    arena strings;
    uint64_t process;
    storage *storage;
    trace *trace;
    tl_device *host; /* owns the staging buffers for bytes that go to no device */

    os_mutex opening; /* guards `devices` alone, and is held while one opens */
    tl_device *devices;

    os_mutex lock;
    bool stopping;
    unsigned references; /* the caller's, and one for each worker that outlives it */
    tl_transfer *transfers;
    stats_counters stats;
    char fallback[256]; /* why `auto` settled for a lesser device, which every transfer is told; or "" */

    scheduler scheduler;
    staging staging;
    worker_pool workers;
    worker *stand_in; /* see short_path.h */
    task_pool tasks;
    pinned_pool pinned;
    window_pool windows;
    helper watchdog, poller;
};

void engine_drop_reference(tl_engine *engine); /* unlocks, and frees the engine after the last */
