/* The interface between storage.c and the back ends.
 *
 * A back end is a storage_backend, which opens the locations of one URL scheme, and a storage_ops for its open files.
 * To add one, write its file and list it in `backends` in storage.c. One that speaks HTTP needs no storage_ops: it
 * gives an http_service to object_open, as s3/s3.c does. */
#pragma once

#include "os/mounts.h"
#include "storage/descriptors.h"
#include "storage/hash_check.h"

typedef struct cache_writer cache_writer;

struct storage {
    const tl_engine_options *settings;
    struct http_client *http;
    struct gds *gds;
    cache_writer *cache_writer;
    descriptor_budget descriptors;
    reorder_budget reorder;
    os_mutex mounts_lock;
    os_mounts mounts;
    _Atomic uint64_t last_sweep; /* see temp_file.c */
    os_mutex watcher_lock;
    os_file watcher;        /* see file_version.c */
    void *backend_states[]; /* one for each back end */
};

/* The operations behave like storage_resolve, storage_list and storage_open. `error` is never NULL. */
typedef struct storage_backend {
    const char *prefix; /* "s3://"; "" for paths */
    tl_status (*resolve)(storage *self, const char *location, cancel_token *cancel, char **resolved, bool *is_folder,
                         tl_error *error);
    tl_status (*list)(storage *self, const char *folder, cancel_token *cancel, text_list *names, tl_error *error);
    tl_status (*open)(storage *self, const char *location, cancel_token *cancel, storage_file **file, tl_error *error);

    /* Optional fallback when `list` fails: lists what this machine has a copy of, or returns false. */
    bool (*list_offline)(storage *self, const char *folder, cancel_token *cancel, text_list *names);

    /* Optional: state that an engine's files share. create_state returns NULL when out of memory. */
    void *(*create_state)(void);
    void (*destroy_state)(void *state);
} storage_backend;

extern const storage_backend file_backend;

/* The state of the back end that serves `location`. */
void *storage_backend_state(storage *self, const char *location);

/* Like storage_list; `whole` is false if list_offline answered. */
tl_status storage_list_best_effort(storage *self, const char *folder, cancel_token *cancel, text_list *names,
                                   bool *whole, tl_error *error);

/* storage_open with no cache, and no check of the file's hash. */
tl_status storage_open_source(storage *self, const char *location, cancel_token *cancel, storage_file **file,
                              tl_error *error);

/* Initialises a zeroed file: one reference, alignment 1, a copy of `name`. Close it with storage_release even on
 * failure. */
tl_status storage_file_init(storage_file *file, const storage_ops *ops, const char *name, tl_error *error);
