/* An open store.
 *
 * One thread, the event loop, advances every job. It never blocks on storage: opens, renames and scans run on the
 * engine's workers as tasks, and bytes move as the engine's batches.
 *
 *   job.c (the caller's side) -> loop.c -> item.c (one key) -> entry.c (on a worker)
 *                                             `-> eviction.c (space for a put)
 *
 * State and functions belong to the loop's thread unless they are marked otherwise. "Locked" means under `lock`, which
 * is never held during a call to the engine. */
#pragma once

#include "kv/eviction.h"
#include "kv/folders.h"
#include "kv/job.h"

struct kv_folder {
    const char *path;
    size_t number;
    bool remote;

    kv_folder_tasks tasks;
    kv_folder_items items;
    kv_folder_space space;
    kv_folder_scan scan;
};

struct tl_kv {
    /* Constant. */
    tl_engine *engine;
    tl_device *host;
    tl_kv_options options; /* with the defaults filled in; its pointers are not valid after opening */
    sha256_digest name_space;
    uint64_t writer; /* a random ID in the names of its temp files */
    double clock_offset;
    kv_folder_list paths;
    kv_folder *folders;

    os_mutex pinning;
    storage_file *_Atomic pinned; /* the RAM cache's memory */

    os_mutex lock;
    kv_loop loop;
    kv_stats stats;
    kv_ram ram;
    kv_index index;
    kv_eviction eviction;
};

/* Seconds since 1970, on a monotonic clock. */
static inline double kv_now(const tl_kv *store) {
    return os_now() + store->clock_offset;
}

/* For any thread. */
void kv_set_last_error(tl_kv *store, const tl_error *error);
bool kv_load_kernels(const tl_kv *store, tl_device *device); /* false if its blocks cannot be compressed */
tl_status kv_pin_ram(tl_kv *store, tl_device *device, tl_error *error);
void kv_free(tl_kv *store);
