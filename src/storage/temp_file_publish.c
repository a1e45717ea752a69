/* Publishing a temp file. A rename replaces the name and never writes through it: a symlink's target, other hard links
 * and open descriptors all keep the old bytes. */
#include "storage/temp_file_state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "os/sharing.h"
#include "os/system.h"

#define INTERIM_PREFIX "saving-"

enum { UNIQUE_DIGITS = 16, COPY_BYTES = 4 << 20 };

char *temp_file_interim_name(const char *name, uint64_t unique) {
    return text_format(INTERIM_PREFIX "%016" PRIx64 "-%s", unique, name);
}

const char *temp_file_final_name(const char *interim) {
    if (!text_starts_with(interim, INTERIM_PREFIX)) return NULL;
    const char *digits = interim + strlen(INTERIM_PREFIX);
    const bool unique = strspn(digits, "0123456789abcdef") == UNIQUE_DIGITS && digits[UNIQUE_DIGITS] == '-';
    return unique ? digits + UNIQUE_DIGITS + 1 : NULL;
}

bool temp_file_is_published(const storage_file *temp) {
    return ((const temp_file *)temp)->published != NULL;
}

void temp_file_unpublish(storage_file *temp) {
    if (temp_file_is_published(temp)) os_path_remove(((temp_file *)temp)->published);
}

static bool has_name(const temp_file *self, const char *path) {
    if (self->file.handle != OS_NO_FILE) return os_file_has_name(self->file.handle, path);
    os_stat named = {0};
    return !os_path_stat(path, &named) && named.device == self->file.opened.device &&
           named.inode == self->file.opened.inode;
}

/* When NFS loses a reply it repeats the request, which then fails because the first one worked. */
static int ignore_retransmit(const temp_file *self, int cause, const char *path) {
    return cause && has_name(self, path) ? 0 : cause;
}

static int link_as(const temp_file *self, const char *path) {
    return ignore_retransmit(self, self->path ? os_path_link(self->path, path) : os_file_link(self->file.handle, path),
                             path);
}

/* Any error (rclone's is EIO) counts as no links: a copy is as safe. */
bool temp_file_can_link(storage_file *temp) {
    const temp_file *self = (temp_file *)temp;
    temp_group *group = self->group;
    if (group->spool || !self->path) return !group->spool; /* an unnamed file is always published by a link */
    char *probe = temp_hidden_path(group, group->folder);
    group->lacks_links = !probe || link_as(self, probe);
    if (!group->lacks_links) os_path_remove(probe);
    free(probe);
    return !group->lacks_links;
}

/* Mounts differ in how they report an unsupported call. */
static bool means_unsupported(int cause) {
    return cause == ENOSYS || cause == EOPNOTSUPP || cause == EPERM || cause == EINVAL || cause == EXDEV;
}

int temp_group_probe_rename(temp_group *group, char **path) {
    char *other = temp_hidden_path(group, group->folder);
    const int cause = other ? os_path_rename(*path, other) : ENOMEM;
    free(cause ? other : *path);
    if (!cause) *path = other;
    group->lacks_rename = means_unsupported(cause);
    return group->lacks_rename ? 0 : cause;
}

/* A link cannot replace a file, so it is made beside it and renamed. */
static int link_over(const temp_file *self, const char *path) {
    int cause = link_as(self, path);
    if (cause != EEXIST) return cause;
    char *beside = temp_hidden_path(self->group, self->group->folder);
    cause = beside ? link_as(self, beside) : ENOMEM;
    if (!cause) cause = ignore_retransmit(self, os_path_rename(beside, path), path);
    if (cause && beside) os_path_remove(beside);
    free(beside);
    return cause;
}

int temp_file_rename(temp_file *self, const char *path) {
    char *copy = text_copy(path);
    if (!copy) return ENOMEM;
    const int cause =
        self->hidden ? ignore_retransmit(self, os_path_rename(self->path, path), path) : link_over(self, path);
    free(cause ? copy : self->path);
    if (cause) return cause;
    self->path = copy;
    self->hidden = false;
    return 0;
}

typedef struct publication {
    temp_file *temp;
    const char *name;
    char *target;
    cancel_token *cancel;
    char *backup;  /* a complete copy, kept while the target is replaced non-atomically */
    bool old_gone; /* the backup is then the only version */
} publication;

/* Copies sequentially, and closes `to`. */
static int copy_into(const publication *self, os_file to) {
    const temp_file *temp = self->temp;
    const uint64_t size = temp->file.base.size;
    os_file from = temp->file.handle;
    void *buffer = malloc(COPY_BYTES);
    int cause = !buffer ? ENOMEM : from == OS_NO_FILE ? os_file_open(temp->path, &from) : 0;
    for (uint64_t at = 0; at < size && !cause; at += COPY_BYTES) {
        const size_t wanted = smaller(size - at, COPY_BYTES);
        size_t got = 0;
        cause = cancel_token_is_set(self->cancel) ? ECANCELED : os_file_read(from, buffer, wanted, at, &got);
        if (!cause) cause = got < wanted ? EIO : os_file_write(to, buffer, got, at);
        cancel_token_heartbeat(self->cancel);
    }
    if (!cause) cause = temp_file_seal(temp, to);
    if (from != temp->file.handle) os_file_close(from);
    free(buffer);
    const int closing = os_file_close(to);
    return cause ? cause : closing;
}

/* EEXIST if the path is taken. A failure leaves nothing. */
static int copy_as(const publication *self, const char *path) {
    os_file to;
    int cause = temp_file_create_like(self->temp, path, OS_CREATE_NEW, &to);
    if (cause) return cause;
    os_file_lock(to, WRITER_LOCK, 1, true);
    if ((cause = copy_into(self, to))) os_path_remove(path);
    return cause;
}

static int name_backup(publication *self) {
    uint64_t unique;
    os_random(&unique, sizeof unique);
    char *name = temp_file_interim_name(self->name, unique);
    self->backup = name ? storage_join(self->temp->group->folder, name) : NULL;
    free(name);
    return self->backup ? 0 : ENOMEM;
}

/* Includes those left by killed saves. */
static void remove_backups(const publication *self) {
    const char *folder = self->temp->group->folder;
    text_list names = {0};
    os_folder_list(folder, &names);
    for (size_t i = 0; i < names.count; i++) {
        const char *final = temp_file_final_name(names.items[i]);
        char *path = final && !strcmp(final, self->name) ? storage_join(folder, names.items[i]) : NULL;
        if (path) os_path_remove(path);
        free(path);
    }
    text_list_release(&names);
}

/* Truncating is better than removing: a bucket keeps the old object until the new one is whole. */
static int overwrite(publication *self) {
    os_file to = OS_NO_FILE;
    os_ownership old = {0};
    int cause = os_path_ownership(self->target, &old);
    if (!cause) cause = old.is_link ? ELOOP : os_file_create(self->target, OS_CREATE_REPLACE, OWNER_ACCESS, &to);
    if (cause && !os_is_system_error(cause)) cause = os_path_remove(self->target);
    if (cause) return cause;
    self->old_gone = true;
    return to == OS_NO_FILE ? copy_as(self, self->target) : copy_into(self, to);
}

static int copy_without_rename(publication *self) {
    int cause = copy_as(self, self->target);
    if (cause != EEXIST) return cause;
    cause = name_backup(self);
    if (!cause) cause = copy_as(self, self->backup);
    return cause ? cause : overwrite(self);
}

/* HDFS renames only to a name that is free. */
static int rename_in_steps(publication *self, const char *hidden) {
    int cause = name_backup(self);
    if (!cause) cause = os_path_rename(hidden, self->backup);
    if (!cause) cause = os_path_remove(self->target);
    if (cause) return cause;
    self->old_gone = true;
    return os_path_rename(self->backup, self->target);
}

static int copy_and_rename(publication *self) {
    const temp_group *group = self->temp->group;
    char *hidden = temp_hidden_path(group, group->folder);
    int cause = hidden ? copy_as(self, hidden) : ENOMEM;
    if (!cause && (cause = os_path_rename(hidden, self->target))) {
        if (group->spool && !os_path_stat(self->target, &(os_stat){0})) cause = rename_in_steps(self, hidden);
        os_path_remove(hidden);
    }
    free(hidden);
    return cause;
}

static int move_into_place(publication *self) {
    temp_file *temp = self->temp;
    temp_group *group = temp->group;
    if (group->lacks_rename) return copy_without_rename(self);
    if (group->spool || (group->lacks_links && temp->published)) return copy_and_rename(self);
    const int cause = temp_file_rename(temp, self->target);
    /* In a sticky folder, only this name may be refused. */
    if (temp->hidden && means_unsupported(cause)) temp_group_probe_rename(group, &temp->path);
    return group->lacks_rename ? copy_without_rename(self) : cause;
}

static tl_status publish(publication *self, const char *path, tl_error *error) {
    int cause = move_into_place(self);
    if (!cause || self->old_gone) {
        free(self->temp->published);
        self->temp->published = self->target;
        self->target = NULL;
    }
    if (cause && self->old_gone)
        return FAIL(error, os_file_error(NULL, cause, "", ""),
                    "cannot write %s: %s. The new file is whole as %s: copy it into place.", path, os_strerror(cause),
                    self->backup);
    if (cause && self->backup) os_path_remove(self->backup);
    if (cause) return os_file_error(error, cause, self->backup ? "replace" : "write", path);
    if (self->backup) remove_backups(self);
    cause = os_folder_sync(self->temp->group->folder);
    cancel_token_heartbeat(self->cancel);
    return cause ? os_file_error(error, cause, "sync the folder of", path) : TL_OK;
}

tl_status storage_publish(storage_file *temp, const char *path, cancel_token *cancel, tl_error *error) {
    temp_file *file = (temp_file *)temp;
    char *name = storage_base_name(path);
    char *target = name ? storage_join(file->group->folder, name) : NULL; /* the working folder may have changed */
    publication self = {.temp = file, .name = name, .target = target, .cancel = cancel};
    const tl_status status = target ? publish(&self, path, error) : OUT_OF_MEMORY(error);
    free(self.backup);
    free(self.target);
    free(name);
    return status;
}

void temp_file_put(const char *path, const void *bytes, size_t size, uint32_t permissions) {
    uint32_t unique;
    os_random(&unique, sizeof unique);
    char *temp = text_format("%s.%08" PRIx32 ".tmp", path, unique);
    os_file file;
    if (temp && !os_file_create(temp, OS_CREATE_NEW, permissions, &file)) {
        const int cause = os_file_write(file, bytes, size, 0);
        if (os_file_close(file) || cause || os_path_rename(temp, path)) os_path_remove(temp);
    }
    free(temp);
}

tl_status storage_remove(storage *self, const char *path, cancel_token *cancel, tl_error *error) {
    (void)self;
    int cause = os_path_remove(path);
    if (!cause) {
        char *folder = storage_parent(path);
        cause = folder ? os_folder_sync(folder) : ENOMEM;
        free(folder);
    }
    cancel_token_heartbeat(cancel);
    return cause && cause != ENOENT ? os_file_error(error, cause, "remove", path) : TL_OK;
}
