/* Folders of immutable, checksummed files that many processes and hosts add, read and remove at once.
 *
 * Nothing is synced: a write would wait for the journal, and a file spoiled by a power cut fails its checksums.
 * Every call can hang on a dead mount. An int result is 0 or an errno value. */
#pragma once

#include "os/sharing.h"
#include "storage/temp_file.h"

typedef struct shared_folder {
    char *path; /* absolute; the caller frees it */
    bool remote;
    os_space space; /* zero if unknown */
} shared_folder;

int shared_folder_describe(const char *path, shared_folder *folder);
bool shared_folder_space(const char *path, os_space *space); /* false if unknown */

/* Makes `subfolder`, and the `folder` that holds it, unless they exist. `share` opens them to the group. */
int shared_folder_make(const char *folder, const char *subfolder, bool share);

/* Calls `each` for every name. A missing folder is empty, and files that vanish meanwhile are no error. */
tl_status shared_folder_list(const char *path, int (*each)(void *context, const char *folder, const char *name),
                             void *context, cancel_token *cancel, tl_error *error);

int shared_file_stat(const char *path, os_stat *facts);
void shared_file_touch(const char *path); /* may fail silently, as in a read-only folder */
int shared_file_remove(const char *path); /* fine if it is missing */

/* Returns how many of the first `size` bytes it could read. */
size_t shared_file_peek(const char *path, void *bytes, size_t size);

/* An open file, and its first bytes. */
typedef struct file_head {
    os_file handle;
    uint64_t file_size;
    uint8_t *bytes; /* NULL unless it is a regular file */
    size_t size;
} file_head;

/* Reads one page, and more if `needed` asks for it. Release the head even if this fails. */
int file_head_read(const char *path, size_t (*needed)(const uint8_t *bytes, size_t size), file_head *head);
void file_head_release(file_head *self);

/* Moves the handle into a file that the engine can read. */
tl_status file_head_open(file_head *self, storage *store, const char *path, storage_file **file, tl_error *error);

/* Both remove an open file, unless another has taken its name, and return whether they did. */
bool file_head_discard(const file_head *self, const char *path);
bool shared_file_discard(storage_file *file);

/* Creates a temp file at `path`, in a subfolder of `folder`. Releasing it removes it, unless it was published. */
tl_status shared_file_create(storage *store, const char *folder, const char *path, uint64_t size, bool share,
                             storage_file **file, tl_error *error);

int shared_file_resize(storage_file *file, uint64_t size);

/* Writes its first bytes, and renames it. */
int shared_file_publish(storage_file *file, const void *head, size_t size, const char *path);
