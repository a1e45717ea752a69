/* The files of a save, and how they atomically replace an older checkpoint. */
#pragma once

#include "checkpoint/save_names.h"
#include "engine/task.h"
#include "storage/temp_file.h"

/* What a save replaces. */
typedef enum save_scope {
    SAVE_FILE_ONLY,
    SAVE_UNSHARDED, /* also an index of that name and its shards, unless the file is one of them */
    SAVE_MAY_SHARD, /* those in any case */
    SAVE_NEW,       /* nothing: any name of such a checkpoint must be free */
} save_scope;

typedef struct save_files {
    engine_task task;
    const char *path;
    save_scope scope;
    save_names names;
    uint64_t *sizes; /* these two have save_file_count items, in the names' memory */
    storage_file **temps;
    storage_file **packers; /* for .tlpack, what is written in place of each shard's temp file; else NULL */

    temp_group *group; /* which the temp files keep alive */
    const char *index; /* the name that it gets, or NULL for one file */
    bool has_links;
} save_files;

/* The steps of a save, in order:
 * - create refuses what must not be replaced, and creates the temp files.
 * - sync makes them durable.
 * - publish renames them, and removes the rest of an older checkpoint of that name, sharded or not. If the mount can
 *   rename, the visible files hold one complete checkpoint at every step. */
task_function save_files_create, save_files_sync, save_files_publish;
void save_files_clean_up(engine_task *base);

/* Whether publishing may have to copy the files, which takes as long as writing them. */
bool save_files_may_copy(const save_files *self);
