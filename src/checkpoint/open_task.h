/* The storage accesses that open a checkpoint. Any can hang, so each is a task, and they run in parallel. */
#pragma once

#include "engine/task.h"
#include "format/index.h"

typedef enum open_goal {
    OPEN_SOURCE, /* resolve it, then go on as OPEN_FOLDER or OPEN_ENTRY */
    OPEN_FOLDER, /* list it */
    OPEN_ENTRY,  /* read a header or an index */
    OPEN_PART,   /* read a header */
    OPEN_TEXT,   /* read a small file */
    OPEN_CONFIG, /* read a text of any size, if it exists */
    OPEN_ONLY,   /* only open it */
} open_goal;

typedef struct open_task {
    engine_task task;
    open_goal goal;
    char *location;    /* once it has run, what was really opened */
    const char *shown; /* the requested location, redacted */
    char *needed_by;   /* the index or part that names this file, or NULL */
    char *cache, *variant;
    bool single_file, tolerant;

    storage *store; /* these three are valid only while it runs */
    cancel_token *cancel;
    tl_error *error;

    bool is_folder;
    bool unlisted;   /* the folder could not be listed, so `names` holds what a guess found */
    text_list names; /* sorted */
    storage_file *file;
    bool is_index;
    shard_index index;
    header header;
    file_reads reads; /* once it has run, any ranges that are still wanted are read in parallel, and it runs again */
    uint8_t *bytes;   /* of a small file, terminated */
    size_t size;
    text_list warnings;
    char *damage; /* NULL, or in a tolerant plan why the file is missing or its header may be empty */
} open_task;

/* Owns the tasks of one open. */
typedef struct open_plan {
    tl_engine *engine;
    tl_checkpoint_options options; /* with the cache settled */
    bool tolerant;                 /* a damaged file or a missing part fails no task, and parts are not compared */
    engine_task **tasks;
    size_t count, capacity, done;
} open_plan;

/* Adds a task for `name` in `folder`, or for `folder` itself if `name` is NULL. */
tl_status open_plan_add(open_plan *self, open_goal goal, const char *folder, const char *name, open_task **added,
                        tl_error *error);

/* Runs the new tasks in parallel. After a failure, no task may be read. */
tl_status open_plan_run(open_plan *self, tl_error *error);
void open_plan_release(open_plan *self);

/* Reads the header of a file that is in memory, on this thread. */
tl_status open_plan_add_memory(open_plan *self, const void *bytes, size_t size, open_task **added, tl_error *error);

/* TL_ERROR_FORMAT if a hole cuts through a tensor. It reads only around holes. */
tl_status holes_check(storage_file *file, const header *table, cancel_token *cancel, tl_error *error);

/* Whether its open file's disk or mount failed. A server's failure says nothing of the file. */
bool open_is_read_error(const open_task *self, tl_status status);
