/* An atomic folder: filled under a hidden name, then published. All of these calls block. */
#pragma once

#include "os/file.h"
#include "storage/storage.h"

/* Zeroed, it is closed. */
typedef struct temp_folder {
    char *path;      /* the folder to fill */
    char *target;    /* what it becomes */
    char *lock_path; /* beside `path`, and locked while this process lives */
    os_file lock;
    bool is_inside; /* the target exists, and may be a mount point or a working folder: its entries move up into it */
} temp_folder;

/* Refuses a `path` that is neither free nor an empty folder, and removes what killed writers of it have left. Release
 * the result even on failure. */
tl_status temp_folder_create(temp_folder *self, const char *path, tl_error *error);

/* Makes the folders that lead to `path`, which lies inside a temp folder. */
tl_status temp_folder_make_way(const char *path, tl_error *error);

/* TL_ERROR_ARGUMENT if anything has that name, even a broken link. */
tl_status temp_check_free(const char *path, tl_error *error);

/* Its files must be synced and closed. `path` is for messages. */
tl_status temp_folder_publish(temp_folder *self, const char *path, tl_error *error);

/* Removes whatever was not published, and leaves it closed. */
void temp_folder_release(temp_folder *self);
