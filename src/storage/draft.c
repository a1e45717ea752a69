/* Files that appear whole or not at all. A draft has no name where the file system allows that, and else a hidden one.
 * Publishing replaces the name and never writes through it: a link's target, a file's other names, and whoever has the
 * old file open all keep the old bytes. */
#include "storage/draft.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "base/arithmetic.h"
#include "os/path.h"
#include "os/sharing.h"
#include "os/system.h"
#include "storage/file.h"
#include "storage/gds/gds.h"

#define HIDDEN_PREFIX ".tensorlift-draft-"

/* A draft holds a lock here while it lives: far from its bytes, since SMB enforces locks. */
#define ALIVE_AT (UINT64_C(1) << 62)
#define HOUR_NS (INT64_C(3600) * 1000000000)

enum { OWNER_ACCESS = 0600, ANYONES_ACCESS = 0666, ACCESS_BITS = 0777 };

typedef struct draft_file {
    mounted_file file;
    char *folder;
    char prefix[48]; /* of the hidden names of all drafts for one path */
    char *path;      /* where it is now, or NULL if it has no name */
    bool published;
    bool keeps_permissions;
    uint32_t permissions;
} draft_file;

static char *new_hidden_path(const draft_file *self) {
    uint64_t unique;
    os_random(&unique, sizeof unique);
    return text_format("%s/%s%016" PRIx64, self->folder, self->prefix, unique);
}

static bool is_abandoned(const draft_file *self, const char *name, const char *path) {
    os_file other;
    if (os_file_open(path, &other)) return false;
    os_file_facts facts = {0};
    const bool unlocked = !os_file_facts_of(other, &facts) && !os_file_locked_by_another(other, ALIVE_AT);
    const bool has_locks = os_file_has_locks(other);
    os_file_close(other);

    /* An empty one may be about to take its lock, and another host's lock may not show here. */
    const bool lock_tells =
        has_locks && facts.size && (!volume_is_remote(self->file.base.kind) || text_starts_with(name, self->prefix));
    return unlocked && (lock_tells || facts.modified_ns < self->file.opened.modified_ns - HOUR_NS);
}

/* Removes the drafts of killed processes, unless listing a crowded folder would cost more than writing the file. */
static void sweep(const draft_file *self, uint64_t size) {
    os_file_facts folder = {0};
    if (os_path_facts(self->folder, &folder) || folder.size > 64 * KIB + size / 16) return;
    text_list names = {0};
    os_folder_list(self->folder, &names);
    for (size_t i = 0; i < names.count; i++) {
        char *path =
            text_starts_with(names.items[i], HIDDEN_PREFIX) ? storage_join(self->folder, names.items[i]) : NULL;
        if (path && is_abandoned(self, names.items[i], path)) os_path_remove(path);
        free(path);
    }
    text_list_release(&names);
}

static void draft_close(storage_file *file) {
    draft_file *self = (draft_file *)file;
    file_finish(&self->file); /* first, or NFS would keep it under yet another name */
    if (self->path && !self->published) os_path_remove(self->path);
    free(self->path);
    free(self->folder);
    free(self);
}

static int open_by_name(mounted_file *file, os_file *named) {
    draft_file *self = (draft_file *)file;
    if (!self->path) {
        char *hidden = new_hidden_path(self);
        const int cause = hidden ? os_file_link(file->handle, hidden) : ENOMEM;
        if (cause) {
            free(hidden);
            return cause;
        }
        self->path = hidden;
    }
    return os_file_has_name(file->handle, self->path) ? os_file_open(self->path, named) : ESTALE;
}

static const storage_ops draft_ops = {
    .read = file_read, .write = file_write, .offers = gds_offers, .close = draft_close};

tl_status draft_check_path(const char *path, tl_error *error) {
    if (storage_scheme_length(path))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot save to an address: save to a local folder, then upload it");
    os_file_facts old = {0};
    const int cause = os_path_facts(path, &old);
    if (!*path || os_is_separator(path[strlen(path) - 1]) || (!cause && old.type != OS_REGULAR))
        return FAIL(error, TL_ERROR_ARGUMENT, "cannot save as \"%s\", a folder or a device: give a file's name", path);
    return cause == ENAMETOOLONG ? os_file_error(error, cause, "write", path) : TL_OK;
}

static tl_status find_place(draft_file *self, const char *path, tl_error *error) {
    TRY(draft_check_path(path, error));
    self->permissions = ANYONES_ACCESS;
    draft_succeed(&self->file.base, path);

    char *folder = storage_parent(path), *name = storage_base_name(path);
    const int cause = folder && name ? os_path_resolve(folder, &self->folder) : ENOMEM;
    if (!cause)
        text_print(self->prefix, sizeof self->prefix, HIDDEN_PREFIX "%016" PRIx64 "-", XXH3_64bits(name, strlen(name)));
    free(folder);
    free(name);
    if (cause == ENOENT) return FAIL(error, TL_ERROR_NOT_FOUND, "cannot write %s: its folder does not exist", path);
    return cause ? os_file_error(error, cause, "write", path) : TL_OK;
}

static int create(draft_file *self, os_file *handle) {
    const uint32_t permissions = self->permissions | OWNER_ACCESS; /* direct writes open it again */
    int cause = os_file_create(self->folder, OS_CREATE_UNNAMED, permissions, handle);
    if (cause == EOPNOTSUPP) {
        self->path = new_hidden_path(self);
        cause = self->path ? os_file_create(self->path, OS_CREATE_NEW, permissions, handle) : ENOMEM;
    }
    if (!cause) os_file_lock(*handle, ALIVE_AT, 1, true);
    return cause;
}

static tl_status begin(draft_file *self, storage *store, const char *path, uint64_t size, tl_error *error) {
    TRY(find_place(self, path, error));
    os_file handle = OS_NO_FILE;
    int cause = create(self, &handle);
    if (cause) return os_file_error(error, cause, "write", path);
    TRY(file_init(&self->file, &draft_ops, store, handle, path, true, error));

    sweep(self, size); /* what it frees may be the room that this one needs */
    self->file.base.size = size;
    cause = os_file_reserve(handle, size);
    if (!cause) return TL_OK;
    char verb[48];
    text_print(verb, sizeof verb, "reserve %s for", tl_size_format(size).text);
    return os_file_error(error, cause, verb, path);
}

tl_status storage_draft(storage *self, const char *path, uint64_t size, storage_watch *watch, storage_file **file,
                        tl_error *error) {
    (void)watch;
    draft_file *made = calloc(1, sizeof *made);
    if (!made) return OUT_OF_MEMORY(error);
    made->file.handle = OS_NO_FILE;
    made->file.open_by_name = open_by_name;
    atomic_init(&made->file.direct, OS_NO_FILE);
    const tl_status status = begin(made, self, path, size, error);
    if (status == TL_OK)
        *file = &made->file.base;
    else if (made->file.base.ops)
        storage_release(&made->file.base);
    else
        draft_close(&made->file.base);
    return status;
}

const char *draft_folder(const storage_file *draft) {
    return ((const draft_file *)draft)->folder;
}

void draft_succeed(storage_file *draft, const char *path) {
    draft_file *self = (draft_file *)draft;
    os_file_facts old = {0};
    if (self->keeps_permissions || os_path_facts(path, &old) || old.type != OS_REGULAR) return;
    self->keeps_permissions = true;
    self->permissions = old.permissions & ACCESS_BITS;
}

tl_status storage_sync(storage_file *draft, storage_watch *watch, tl_error *error) {
    const draft_file *self = (draft_file *)draft;
    /* A file system without permissions refuses this, and has none to keep. */
    if (self->keeps_permissions) os_file_set_permissions(self->file.handle, self->permissions);
    int cause = os_file_sync(self->file.handle);
    if (!cause) cause = os_file_flush(self->file.handle);
    storage_watch_touch(watch);
    return cause ? os_file_error(error, cause, "write", draft->name) : TL_OK;
}

/* When NFS loses a reply it repeats the request, which then fails because the first one worked. */
static int unless_done(const draft_file *self, int cause, const char *path) {
    return cause && os_file_has_name(self->file.handle, path) ? 0 : cause;
}

static int link_as(const draft_file *self, const char *path) {
    return unless_done(self, self->path ? os_path_link(self->path, path) : os_file_link(self->file.handle, path), path);
}

tl_status draft_try_two_names(storage_file *draft, bool *possible, tl_error *error) {
    const draft_file *self = (draft_file *)draft;
    *possible = true;
    if (!self->path) return TL_OK; /* even its first name will be a link */
    char *trial = new_hidden_path(self);
    const int cause = trial ? link_as(self, trial) : ENOMEM;
    if (!cause) os_path_remove(trial);
    free(trial);
    *possible = !cause;
    return os_is_mishap(cause) ? os_file_error(error, cause, "write", draft->name) : TL_OK;
}

bool draft_is_published(const storage_file *draft) {
    return ((const draft_file *)draft)->published;
}

void draft_withdraw(storage_file *draft) {
    ((draft_file *)draft)->published = false;
}

/* A link cannot replace a file, so it is made beside it and renamed. */
static int link_over(const draft_file *self, const char *path) {
    int cause = link_as(self, path);
    if (cause != EEXIST) return cause;
    char *beside = new_hidden_path(self);
    cause = beside ? link_as(self, beside) : ENOMEM;
    if (!cause) cause = unless_done(self, os_path_rename(beside, path), path);
    if (cause && beside) os_path_remove(beside);
    free(beside);
    return cause;
}

tl_status storage_publish(storage_file *draft, const char *path, storage_watch *watch, tl_error *error) {
    draft_file *self = (draft_file *)draft;
    char *name = storage_base_name(path);
    char *target = name ? storage_join(self->folder, name) : NULL; /* the working folder may have changed */
    free(name);
    if (!target) return OUT_OF_MEMORY(error);

    int cause = self->path && !self->published ? unless_done(self, os_path_rename(self->path, target), target)
                                               : link_over(self, target);
    if (cause) {
        free(target);
        if (self->published && (cause == EPERM || cause == EOPNOTSUPP || cause == ENOSYS))
            return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot write %s: its file system has no hard links", path);
        return os_file_error(error, cause, "write", path);
    }
    free(self->path);
    self->path = target;
    self->published = true;
    cause = os_folder_sync(self->folder);
    storage_watch_touch(watch);
    return cause ? os_file_error(error, cause, "sync the folder of", path) : TL_OK;
}

tl_status storage_remove(storage *self, const char *path, storage_watch *watch, tl_error *error) {
    (void)self;
    int cause = os_path_remove(path);
    if (!cause) {
        char *folder = storage_parent(path);
        cause = folder ? os_folder_sync(folder) : ENOMEM;
        free(folder);
    }
    storage_watch_touch(watch);
    return cause && cause != ENOENT ? os_file_error(error, cause, "remove", path) : TL_OK;
}
