/* Temp files are unnamed (O_TMPFILE) where the file system allows, and otherwise have a hidden name. */
#include "storage/temp_file_state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "base/arithmetic.h"
#include "os/path.h"
#include "os/sharing.h"
#include "os/system.h"
#include "storage/gds/gds.h"

#define HIDDEN_PREFIX ".tensorlift-draft-"

/* A group's files all stay open if they are at most 1/8 of the descriptor limit. Each may take 3 descriptors. */
enum { DESCRIPTOR_DIVISOR = 8 };

/* Not an errno: the mount cannot preallocate a file, or write it out of order. */
enum { APPEND_ONLY = -1 };

char *temp_hidden_path(const temp_group *group, const char *folder) {
    uint64_t unique;
    os_random(&unique, sizeof unique);
    return text_format("%s/%s%016" PRIx64, folder, group->prefix, unique);
}

static const char *work_folder(const temp_group *group) {
    return group->spool ? group->spool : group->folder;
}

static bool is_old(const temp_sweep *self, const os_stat *facts) {
    os_stat now = {.modified_ns = self->now_ns};
    if (self->folder && (os_path_touch(self->folder) || os_path_stat(self->folder, &now))) return false;
    return facts->modified_ns < now.modified_ns - self->min_age * INT64_C(1000000000);
}

bool temp_file_sweep(const temp_sweep *self, const char *path, const char *anchor, const os_stat *facts) {
    os_file holder;
    const int cause = os_file_open(anchor ? anchor : path, &holder);
    if (cause) return anchor && cause == ENOENT && !os_path_remove(path);
    const bool locked = os_file_locked_by_another(holder, WRITER_LOCK), has_locks = os_file_has_locks(holder);
    os_file_close(holder);

    /* The writer of an empty file may be about to take its lock. */
    const bool lock_is_proof = has_locks && facts->size && !self->remote;
    return !locked && (lock_is_proof || is_old(self, facts)) && !os_path_remove(path);
}

static void sweep_file(const temp_file *self, const char *name, const char *path) {
    const temp_sweep rule = {.remote =
                                 volume_is_remote(self->file.base.kind) && !text_starts_with(name, self->group->prefix),
                             .min_age = 3600,
                             .now_ns = self->file.opened.modified_ns};
    const char *number = strchr(path + strlen(path) - strlen(name) + 1, '.');
    char *anchor = number ? text_format("%.*s", (int)(number - path), path) : NULL;
    os_stat facts = {0};
    if ((anchor || !number) && !os_path_stat(path, &facts)) temp_file_sweep(&rule, path, anchor, &facts);
    free(anchor);
}

/* Many saves into one crowded folder list it once a second. */
static bool was_just_swept(storage *store, const os_stat *folder) {
    const uint64_t fields[] = {folder->device, folder->inode, (uint64_t)os_now()};
    const uint64_t key = XXH3_64bits(fields, sizeof fields);
    return folder->size > 4 * KIB && atomic_exchange(&store->last_sweep, key) == key;
}

/* Removes dead writers' files, unless listing a crowded folder would cost more than the save. */
static void sweep(const temp_file *self, uint64_t size) {
    const char *home = work_folder(self->group), *anchor = self->group->anchor_path;
    os_stat folder = {0};
    if (os_path_stat(home, &folder) || folder.size > 64 * KIB + size / 16 * self->group->count) return;
    if (!volume_is_remote(self->file.base.kind) && size <= MIB && was_just_swept(self->group->store, &folder)) return;
    text_list names = {0};
    os_folder_find(home, HIDDEN_PREFIX, &names);
    for (size_t i = 0; i < names.count; i++) {
        char *path = text_format("%s/%s", home, names.items[i]);
        const bool ours = path && self->path && text_starts_with(path, anchor ? anchor : self->path);
        if (path && !ours) sweep_file(self, names.items[i], path);
        free(path);
    }
    text_list_release(&names);
}

static void suspend(temp_file *self) {
    const int direct = os_file_close(atomic_exchange(&self->file.direct, OS_NO_FILE));
    const int buffered = os_file_close(self->file.handle); /* NFS may report a full disk only now */
    self->file.handle = OS_NO_FILE;
    self->failure = direct ? direct : buffered;
}

/* A file that was removed meanwhile is created empty, and fails the size check. */
static int resume(temp_file *self) {
    os_file handle = OS_NO_FILE;
    os_stat facts = {0};
    int cause = os_file_open_shared(self->path, OWNER_ACCESS, &handle);
    if (!cause) cause = os_file_stat(handle, &facts);
    if (!cause && facts.size != self->file.base.size) cause = ENOENT;
    if (cause)
        os_file_close(handle);
    else
        self->file.handle = handle;
    return cause;
}

static temp_file **idle_slot(temp_group *group) {
    for (size_t i = 0; i < MAX_OPEN_FILES; i++) {
        temp_file **slot = &group->slots[group->next_slot++ % MAX_OPEN_FILES];
        if (!*slot || !(*slot)->users) return slot;
    }
    return NULL;
}

/* Keeps the file open until `release`. */
static tl_status acquire(temp_file *self, tl_error *error) {
    temp_group *group = self->group;
    os_lock(&group->lock);
    while (self->file.handle == OS_NO_FILE && !self->failure) {
        temp_file **slot = idle_slot(group);
        if (!slot) {
            os_wait(&group->slot_freed, &group->lock);
            continue;
        }
        if (*slot) suspend(*slot);
        self->failure = resume(self);
        *slot = self->failure ? NULL : self;
    }
    const int cause = self->failure;
    self->users += !cause;
    os_unlock(&group->lock);
    return cause ? os_file_error(error, cause, "write", self->file.base.name) : TL_OK;
}

static tl_status release(temp_file *self, tl_status status) {
    os_lock(&self->group->lock);
    if (!--self->users) os_broadcast(&self->group->slot_freed);
    os_unlock(&self->group->lock);
    return status;
}

static tl_status temp_write(storage_file *file, storage_io *io, tl_error *error) {
    TRY(acquire((temp_file *)file, error));
    return release((temp_file *)file, file_write(file, io, error));
}

tl_status temp_file_resize(storage_file *temp, uint64_t size, tl_error *error) {
    temp_file *self = (temp_file *)temp;
    TRY(acquire(self, error));
    const int cause = os_file_resize(self->file.handle, size);
    if (!cause) temp->size = size;
    return release(self, cause ? os_file_error(error, cause, "write", temp->name) : TL_OK);
}

tl_status temp_file_read(storage_file *temp, uint64_t offset, size_t size, void *out, tl_error *error) {
    temp_file *self = (temp_file *)temp;
    TRY(acquire(self, error));
    size_t done = 0;
    int cause = os_file_read(self->file.handle, out, size, offset, &done);
    if (!cause && done < size) cause = EIO;
    return release(self, cause ? os_file_error(error, cause, "write", temp->name) : TL_OK);
}

static tl_status temp_offers(storage_file *file, tl_io mode, tl_error *error) {
    TRY(acquire((temp_file *)file, error));
    return release((temp_file *)file, gds_supports(file, mode, error));
}

void temp_file_close(storage_file *file) {
    temp_file *self = (temp_file *)file;
    temp_group *group = self->group;
    if (group) {
        os_lock(&group->lock);
        for (size_t i = 0; i < MAX_OPEN_FILES; i++)
            if (group->slots[i] == self) group->slots[i] = NULL;
        os_unlock(&group->lock);
    }
    file_finish(&self->file); /* NFS keeps a file that is removed while open, as .nfsXXXX */
    if (self->hidden) os_path_remove(self->path);
    free(self->path);
    free(self->published);
    free(self->access.acl);
    free(self);
    temp_group_release(group);
}

static int open_by_name(mounted_file *file, os_file *named) {
    temp_file *self = (temp_file *)file;
    if (!self->path) {
        char *hidden = temp_hidden_path(self->group, work_folder(self->group));
        const int cause = hidden ? os_file_link(file->handle, hidden) : ENOMEM;
        if (cause) {
            free(hidden);
            return cause;
        }
        self->path = hidden;
        self->hidden = true;
    }
    return os_file_has_name(file->handle, self->path) ? os_file_open(self->path, named) : ESTALE;
}

static const storage_ops temp_ops = {.write = temp_write, .supports = temp_offers, .close = temp_file_close};

tl_status temp_file_check_path(const char *path, tl_error *error) {
    if (storage_scheme_length(path))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "cannot save to a URL: save to a local folder, then upload it");
    os_stat old = {0};
    const int cause = os_path_stat(path, &old);
    if (!*path || os_is_separator(path[strlen(path) - 1]) || (!cause && old.type != OS_REGULAR))
        return FAIL(error, TL_ERROR_ARGUMENT, "cannot save as \"%s\", a folder or a device: give a file's name", path);
    return cause == ENAMETOOLONG ? os_file_error(error, cause, "write", path) : TL_OK;
}

static void drop_anchor(temp_group *self) {
    os_file_close(self->anchor);
    if (self->anchor_path) os_path_remove(self->anchor_path);
    free(self->anchor_path);
    self->anchor = OS_NO_FILE;
    self->anchor_path = NULL;
}

static int make_anchor(temp_group *self) {
    self->anchor_path = temp_hidden_path(self, work_folder(self));
    const int cause =
        self->anchor_path ? os_file_create(self->anchor_path, OS_CREATE_NEW, DEFAULT_ACCESS, &self->anchor) : ENOMEM;
    if (cause) return cause;
    os_file_lock(self->anchor, WRITER_LOCK, 1, true);
    return os_file_write(self->anchor, "\n", 1, 0);
}

/* /tmp is often in RAM, but may be all that a container can write. */
static int start_spooling(temp_group *self) {
    const char *const folders[] = {os_getenv("TMPDIR"), os_getenv("TEMP"), "/var/tmp", "/tmp"};
    int cause = ENOENT;
    for (size_t i = 0; i < COUNT_OF(folders) && cause && !os_is_system_error(cause); i++) {
        if (!folders[i]) continue;
        free(self->spool);
        self->spool = NULL;
        drop_anchor(self);
        cause = os_path_resolve(folders[i], &self->spool);
        if (!cause) cause = make_anchor(self);
    }
    return cause;
}

/* Mountpoint refuses deletes by default, so a probe would leave a file in the bucket. */
static bool is_mountpoint_for_s3(const char *folder) {
    os_file handle;
    os_mount mount;
    if (os_file_open(folder, &handle)) return false;
    os_file_mount(handle, false, &mount);
    os_file_close(handle);
    return mount.kind == OS_MOUNT_BUCKET &&
           (strstr(mount.type, "mountpoint-s3") || !strcmp(mount.source, "mountpoint-s3"));
}

static tl_status spool_error(int cause, const char *path, tl_error *error) {
    return os_file_error(error, cause, "make a temporary file in TMPDIR for", path);
}

static tl_status resolve_folder(temp_group *self, const char *path, tl_error *error) {
    TRY(temp_file_check_path(path, error));
    char *folder = storage_parent(path), *name = storage_base_name(path);
    int cause = folder && name ? os_path_resolve(folder, &self->folder) : ENOMEM;
    if (!cause)
        text_print(self->prefix, sizeof self->prefix, HIDDEN_PREFIX "%016" PRIx64 "-", XXH3_64bits(name, strlen(name)));
    free(folder);
    free(name);
    if (cause == ENOENT) return FAIL(error, TL_ERROR_NOT_FOUND, "cannot write %s: its folder does not exist", path);
    if (cause) return os_file_error(error, cause, "write", path);
    self->lacks_rename = is_mountpoint_for_s3(self->folder);
    return self->lacks_rename && (cause = start_spooling(self)) ? spool_error(cause, path, error) : TL_OK;
}

tl_status temp_group_create(storage *store, const char *path, size_t count, temp_group **created, tl_error *error) {
    temp_group *self = calloc(1, sizeof *self);
    if (!self) return OUT_OF_MEMORY(error);
    atomic_init(&self->references, 1);
    self->store = store;
    self->count = count;
    self->anchor = OS_NO_FILE;
    self->shares_slots = count > larger(MAX_OPEN_FILES, os_descriptor_limit() / DESCRIPTOR_DIVISOR);
    os_mutex_init(&self->lock);
    os_condition_init(&self->slot_freed);
    const tl_status status = resolve_folder(self, path, error);
    if (status == TL_OK)
        *created = self;
    else
        temp_group_release(self);
    return status;
}

void temp_group_release(temp_group *self) {
    if (!self || atomic_fetch_sub(&self->references, 1) != 1) return;
    drop_anchor(self);
    os_condition_destroy(&self->slot_freed);
    os_mutex_destroy(&self->lock);
    free(self->spool);
    free(self->folder);
    free(self);
}

const char *temp_group_folder(const temp_group *self) {
    return self->folder;
}

bool temp_group_is_spooled(const temp_group *self) {
    return self->spool != NULL;
}

int temp_file_create_like(const temp_file *self, const char *path, os_creation how, os_file *handle) {
    const int cause = os_file_create(path, how, self->keeps_access ? OWNER_ACCESS : DEFAULT_ACCESS, handle);
    os_access writable = self->access;
    writable.permissions |= OWNER_ACCESS; /* to reopen it, as for direct writes */
    if (!cause && self->keeps_access) os_file_set_access(*handle, &writable);
    return cause;
}

int temp_file_seal(const temp_file *self, os_file handle) {
    if (self->keeps_access && ~self->access.permissions & OWNER_ACCESS) os_file_set_access(handle, &self->access);
    const int cause = os_file_sync(handle);
    return cause ? cause : os_file_flush(handle);
}

/* The spool may be open to users who cannot enter the checkpoint's folder. */
static int create_at(const temp_file *self, const char *path, os_creation how, os_file *handle) {
    return self->group->spool ? os_file_create(path, how, OWNER_ACCESS, handle)
                              : temp_file_create_like(self, path, how, handle);
}

static int create(temp_file *self, os_file *handle) {
    temp_group *group = self->group;
    int cause = group->shares_slots && !group->anchor_path ? make_anchor(group) : 0;
    if (!cause)
        cause = group->shares_slots ? EOPNOTSUPP : create_at(self, work_folder(group), OS_CREATE_UNNAMED, handle);
    if (cause == EOPNOTSUPP) {
        self->path = group->anchor_path ? text_format("%s.%zu", group->anchor_path, group->created)
                                        : temp_hidden_path(group, group->folder);
        cause = self->path ? create_at(self, self->path, OS_CREATE_NEW, handle) : ENOMEM;
        self->hidden = !cause;
    }
    if (!cause) os_file_lock(*handle, WRITER_LOCK, 1, true);
    return cause;
}

/* HDFS and goofys report a resize that they have not made, so FUSE is probed with a write out of order. */
static int reserve(const temp_file *self) {
    const temp_group *group = self->group;
    int cause = os_file_reserve(self->file.handle, self->file.base.size);
    if (group->created || group->spool || !text_starts_with(self->file.mount.type, "fuse")) return cause;
    os_stat facts = {0};
    if (!cause) cause = os_file_stat(self->file.handle, &facts);
    if (!cause) cause = facts.size == self->file.base.size ? os_file_write(self->file.handle, "", 1, 1) : APPEND_ONLY;
    return cause == EIO || (cause && !os_is_system_error(cause)) ? APPEND_ONLY : cause;
}

/* rclone uploads an empty file after its close has returned, which may be after its removal. So it gets a byte. */
void temp_file_end_append_only(temp_file *self) {
    (void)os_file_write(self->file.handle, "", 1, 0);
    file_finish(&self->file);
}

/* The mount is append-only. TL_PENDING tells the caller to retry, now in the spool. */
static tl_status switch_to_spool(temp_file *self, tl_error *error) {
    temp_file_end_append_only(self);
    int cause = self->path ? temp_group_probe_rename(self->group, &self->path) : 0;
    if (cause) return os_file_error(error, cause, "write", self->file.base.name);
    cause = start_spooling(self->group);
    return cause ? spool_error(cause, self->file.base.name, error) : TL_PENDING;
}

static tl_status init(temp_file *self, const char *path, uint64_t size, const char *replaced, tl_error *error) {
    temp_group *group = self->group;
    int cause = replaced ? os_path_access(replaced, &self->access) : ENOENT;
    self->keeps_access = !cause;
    if (cause && cause != ENOENT) return os_file_error(error, cause, "read the permissions of", replaced);

    os_file handle = OS_NO_FILE;
    if ((cause = create(self, &handle))) return os_file_error(error, cause, "write", path);
    TRY(file_init(&self->file, &temp_ops, group->store, handle, path, true, error));
    if (!group->created) sweep(self, size); /* first, since this file may need the space */
    self->file.base.size = size;
    cause = reserve(self);
    if (cause == APPEND_ONLY) return switch_to_spool(self, error);
    if (cause) {
        char verb[400];
        text_print(verb, sizeof verb, "reserve %s", tl_size_format(size).text);
        if (group->spool) text_append(verb, sizeof verb, " in %s (TMPDIR)", group->spool);
        text_append(verb, sizeof verb, " for");
        return os_file_error(error, cause, verb, path);
    }
    group->created++;
    if (group->shares_slots) suspend(self);
    return TL_OK;
}

static tl_status try_to_create(temp_group *group, const char *path, uint64_t size, const char *replaced,
                               storage_file **file, tl_error *error) {
    temp_file *created = calloc(1, sizeof *created);
    if (!created) return OUT_OF_MEMORY(error);
    created->group = group;
    atomic_fetch_add(&group->references, 1);
    created->file.handle = OS_NO_FILE;
    created->file.open_by_name = open_by_name;
    atomic_init(&created->file.direct, OS_NO_FILE);
    const tl_status status = init(created, path, size, replaced, error);
    if (status == TL_OK)
        *file = &created->file.base;
    else if (created->file.base.ops)
        storage_release(&created->file.base);
    else
        temp_file_close(&created->file.base);
    return status;
}

tl_status temp_file_create(temp_group *group, const char *path, uint64_t size, const char *replaced,
                           storage_file **file, tl_error *error) {
    const tl_status status = try_to_create(group, path, size, replaced, file, error);
    return status == TL_PENDING ? try_to_create(group, path, size, replaced, file, error) : status;
}

tl_status storage_sync(storage_file *temp, cancel_token *cancel, tl_error *error) {
    temp_file *self = (temp_file *)temp;
    TRY(acquire(self, error));
    /* In a spool, only the copy needs to be durable. */
    const int cause = self->group->spool ? os_file_flush(self->file.handle) : temp_file_seal(self, self->file.handle);
    cancel_token_heartbeat(cancel);
    return release(self, cause ? os_file_error(error, cause, "write", temp->name) : TL_OK);
}
