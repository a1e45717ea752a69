/* Atomic files: written as temp files, then published under their names. All calls that touch a file block. */
#pragma once

#include "os/file.h"
#include "storage/storage.h"

/* Refuses a path that a save may not replace: a URL, a folder or a device. */
tl_status temp_file_check_path(const char *path, tl_error *error);

/* Replaces a small file that can be made again, so it is not synced, and a failure leaves the old one in silence. */
void temp_file_put(const char *path, const void *bytes, size_t size, uint32_t permissions);

/* The temp files of one save, all for one folder. It bounds how many are open at once. */
typedef struct temp_group temp_group;

/* For `count` files beside `path`. */
tl_status temp_group_create(storage *store, const char *path, size_t count, temp_group **created, tl_error *error);

/* Each of its files also holds a reference. Accepts NULL. */
void temp_group_release(temp_group *self);

/* The folder's absolute path, as resolved at creation. */
const char *temp_group_folder(const temp_group *self);

/* True on an append-only mount: the files are written to a local disk, and publishing copies them. Valid once the group
 * has a file. */
bool temp_group_is_spooled(const temp_group *self);

/* Creates a file of `size` bytes that no reader can see; messages call it `path`. Releasing it removes it, unless it
 * was published. It gets the owner, group, mode and ACL of the file at `replaced`, which may be NULL. */
tl_status temp_file_create(temp_group *group, const char *path, uint64_t size, const char *replaced,
                           storage_file **file, tl_error *error);

/* Neither may run beside another call on the file. Growing it reserves no space. */
tl_status temp_file_resize(storage_file *temp, uint64_t size, tl_error *error);
tl_status temp_file_read(storage_file *temp, uint64_t offset, size_t size, void *out, tl_error *error);

/* Probes whether a second name would be a hard link. If not, it will be a copy. */
bool temp_file_can_link(storage_file *temp);

/* May be true although publishing failed at a later step. */
bool temp_file_is_published(const storage_file *temp);

/* Removes the name that it was last published under, if any. Allocates nothing. */
void temp_file_unpublish(storage_file *temp);

/* "saving-RANDOM-NAME": the visible name of a complete file that waits to become `name`. The caller frees it. */
char *temp_file_interim_name(const char *name, uint64_t unique);

/* The NAME in an interim name, or NULL. */
const char *temp_file_final_name(const char *interim);

/* Where a missing lock does not prove that a writer is dead, its file must be `min_age` seconds old. */
typedef struct temp_sweep {
    bool remote; /* the writer may be on another host, whose locks may not show here */
    int min_age;
    int64_t now_ns;     /* by the file system's clock */
    const char *folder; /* or a folder to touch, to read that clock */
} temp_sweep;

/* Removes a temp file if its writer is dead. `anchor`, unless NULL, is the file that holds the lock for it. */
bool temp_file_sweep(const temp_sweep *self, const char *path, const char *anchor, const os_stat *facts);
