#include "storage/temp_folder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "os/sharing.h"
#include "os/system.h"
#include "storage/lock.h"
#include "storage/temp_file_state.h"

#define HIDDEN_PREFIX ".tensorlift-folder-"
#define LOCK_ENDING ".lock"

enum { FOLDER_ACCESS = 0777, MIN_DEAD_SECONDS = 3600 };

/* For an entry of a listing, without the '/' that would follow a link. NULL if out of memory. */
static char *entry_path(const char *folder, const char *name) {
    return text_format("%s/%.*s", folder, (int)strcspn(name, "/"), name);
}

/* Never follows a link. True if nothing is left. */
static bool remove_tree(const char *path) {
    const int cause = os_path_remove(path);
    if (!cause || cause == ENOENT) return true;
    os_ownership entry;
    if (os_path_ownership(path, &entry) || entry.is_link) return false;
    text_list names = {0};
    os_folder_list(path, &names);
    for (size_t i = 0; i < names.count; i++) {
        char *inner = entry_path(path, names.items[i]);
        if (inner) remove_tree(inner);
        free(inner);
    }
    text_list_release(&names);
    return !os_path_remove(path);
}

static void sweep(const char *home, const char *prefix) {
    const temp_sweep rule = {.min_age = MIN_DEAD_SECONDS, .folder = home};
    text_list names = {0};
    os_folder_list(home, &names);
    for (size_t i = 0; i < names.count; i++) {
        if (!text_starts_with(names.items[i], prefix) || !text_ends_with_any_case(names.items[i], LOCK_ENDING))
            continue;
        char *path = entry_path(home, names.items[i]);
        os_stat facts = {0};
        if (path && !os_path_stat(path, &facts) && temp_file_sweep(&rule, path, NULL, &facts)) {
            path[strlen(path) - strlen(LOCK_ENDING)] = '\0';
            remove_tree(path);
        }
        free(path);
    }
    text_list_release(&names);
}

tl_status temp_check_free(const char *path, tl_error *error) {
    const int cause = os_path_ownership(path, &(os_ownership){0});
    if (cause == ENOENT || cause == ENAMETOOLONG) return TL_OK;
    if (cause) return os_file_error(error, cause, "write", path);
    return FAIL(error, TL_ERROR_ARGUMENT, "%s exists, and could be lost. Give another name, or remove it first.", path);
}

static tl_status check_empty(const temp_folder *self, const char *path, tl_error *error) {
    text_list names = {0};
    const int cause = os_folder_list(self->target, &names);
    size_t others = 0;
    for (size_t i = 0; i < names.count; i++)
        others += !text_starts_with(names.items[i], HIDDEN_PREFIX) && strcmp(names.items[i], "lost+found/") != 0;
    text_list_release(&names);
    if (cause) return os_file_error(error, cause, "list", path);
    if (!others) return TL_OK;
    return FAIL(error, TL_ERROR_ARGUMENT,
                "the folder %s exists and is not empty. Give a new folder, or a file name that ends in .safetensors.",
                path);
}

/* The target becomes absolute, since the working folder may change. */
static tl_status find_target(temp_folder *self, const char *path, tl_error *error) {
    if (storage_scheme_length(path)) return temp_file_check_path(path, error);
    os_stat facts = {0};
    int cause = os_path_stat(path, &facts);
    if (os_is_system_error(cause) || cause == ENAMETOOLONG) return os_file_error(error, cause, "write", path);
    self->is_inside = !cause && facts.type == OS_FOLDER;
    if (self->is_inside) {
        cause = os_path_resolve(path, &self->target);
        return cause ? os_file_error(error, cause, "write", path) : check_empty(self, path, error);
    }
    char *parent = storage_parent(path), *name = storage_base_name(path), *resolved = NULL;
    cause = parent && name ? os_path_resolve(parent, &resolved) : ENOMEM;
    if (!cause && !(self->target = storage_join(resolved, name))) cause = ENOMEM;
    free(parent);
    free(name);
    free(resolved);
    if (cause == ENOENT) return FAIL(error, TL_ERROR_NOT_FOUND, "cannot write %s: its folder does not exist", path);
    return cause ? os_file_error(error, cause, "write", path) : temp_check_free(self->target, error);
}

/* It starts under the lock's name, so that a mount that cannot rename a folder shows before any work is done. */
static tl_status make(temp_folder *self, const char *path, tl_error *error) {
    int cause = os_folder_make(self->lock_path, FOLDER_ACCESS);
    if (cause && cause != ENOSYS) return os_file_error(error, cause, "write", path);
    if (!cause) cause = os_path_rename(self->lock_path, self->path);
    if (cause && !os_is_system_error(cause))
        return FAIL(
            error, TL_ERROR_UNSUPPORTED,
            "cannot write the folder %s whole: its mount cannot rename folders (%s). Write it to a local disk, then "
            "copy it.",
            path, os_strerror(cause));
    if (!cause) cause = os_file_create(self->lock_path, OS_CREATE_NEW, DEFAULT_ACCESS, &self->lock);
    if (!cause) os_file_lock(self->lock, WRITER_LOCK, 1, true);
    if (!cause) cause = os_file_write(self->lock, "\n", 1, 0);
    return cause ? os_file_error(error, cause, "write", path) : TL_OK;
}

tl_status temp_folder_create(temp_folder *self, const char *path, tl_error *error) {
    self->lock = OS_NO_FILE;
    TRY(find_target(self, path, error));
    char prefix[64], *home = self->is_inside ? text_copy(self->target) : storage_parent(self->target);
    if (!home) return OUT_OF_MEMORY(error);
    text_print(prefix, sizeof prefix, HIDDEN_PREFIX "%016" PRIx64 "-", XXH3_64bits(self->target, strlen(self->target)));
    sweep(home, prefix);

    uint64_t unique;
    os_random(&unique, sizeof unique);
    self->path = text_format("%s/%s%016" PRIx64, home, prefix, unique);
    self->lock_path = self->path ? text_format("%s" LOCK_ENDING, self->path) : NULL;
    free(home);
    return self->lock_path ? make(self, path, error) : OUT_OF_MEMORY(error);
}

tl_status temp_folder_make_way(const char *path, tl_error *error) {
    char *folder = storage_parent(path);
    const int cause = folder ? os_folder_make(folder, FOLDER_ACCESS) : ENOMEM;
    free(folder);
    return cause ? os_file_error(error, cause, "write", path) : TL_OK;
}

/* A failure removes the entries that have moved, whose paths are kept since memory may be what ran out. */
static int move_up(const temp_folder *self) {
    text_list names = {0};
    size_t moved = 0;
    int cause = os_folder_list(self->path, &names);
    while (!cause && moved < names.count) {
        char **name = &names.items[moved], *from = entry_path(self->path, *name), *to = entry_path(self->target, *name);
        cause = from && to ? os_path_rename(from, to) : ENOMEM;
        free(from);
        free(*name);
        *name = to;
        moved += !cause;
    }
    while (cause && moved) remove_tree(names.items[--moved]);
    text_list_release(&names);
    return cause;
}

tl_status temp_folder_publish(temp_folder *self, const char *path, tl_error *error) {
    char *home = storage_parent(self->path);
    if (!home) return OUT_OF_MEMORY(error);
    const tl_status status = self->is_inside ? check_empty(self, path, error) : temp_check_free(self->target, error);
    int cause = status == TL_OK ? os_folder_sync(self->path) : 0;
    if (status == TL_OK && !cause) cause = self->is_inside ? move_up(self) : os_path_rename(self->path, self->target);
    if (status == TL_OK && !cause) cause = os_folder_sync(home);
    free(home);
    return cause ? os_file_error(error, cause, "write", path) : status;
}

void temp_folder_release(temp_folder *self) {
    if (self->lock_path) {
        const bool is_gone = remove_tree(self->path);
        lock_release(self->lock);
        if (is_gone) os_path_remove(self->lock_path); /* or else the next writer tries again */
    }
    free(self->path);
    free(self->target);
    free(self->lock_path);
    *self = (temp_folder){0};
}
