#include "storage/shared_folder.h"

#include <stdlib.h>

#include "storage/gds/gds.h"
#include "storage/temp_file_state.h"

enum { PRIVATE_FOLDER = 0700, GROUP_FOLDER = 02770, GROUP_ACCESS = 0660, HEAD_BYTES = 4096 };

int shared_folder_describe(const char *path, shared_folder *folder) {
    os_stat facts = {0};
    int cause = os_path_resolve(path, &folder->path);
    if (!cause) cause = os_path_stat(folder->path, &facts);
    if (cause || facts.type != OS_FOLDER) return cause ? cause : ENOTDIR;

    os_file handle = OS_NO_FILE;
    os_mount mount = {0};
    if (!(cause = os_file_open(folder->path, &handle))) os_file_mount(handle, false, &mount);
    os_file_close(handle);
    if (os_is_system_error(cause) || mount.error) return cause ? cause : mount.error;
    folder->remote = mount.kind >= OS_MOUNT_NETWORK;
    os_folder_space(folder->path, &folder->space);
    return 0;
}

bool shared_folder_space(const char *path, os_space *space) {
    return !os_folder_space(path, space) && space->total;
}

int shared_folder_make(const char *folder, const char *subfolder, bool share) {
    const uint32_t permissions = share ? GROUP_FOLDER : PRIVATE_FOLDER;
    int cause = os_folder_make_shared(subfolder, permissions);
    if (cause != ENOENT) return cause;
    if ((cause = os_folder_make_shared(folder, permissions)) == ENOENT) {
        char *parent = storage_parent(folder);
        cause = parent ? os_folder_make(parent, 0777) : ENOMEM;
        free(parent);
        if (!cause) cause = os_folder_make_shared(folder, permissions);
    }
    return cause ? cause : os_folder_make_shared(subfolder, permissions);
}

static int ignore_missing(int cause) {
    return cause == ENOENT || cause == ESTALE ? 0 : cause;
}

tl_status shared_folder_list(const char *path, int (*each)(void *context, const char *folder, const char *name),
                             void *context, cancel_token *cancel, tl_error *error) {
    text_list names = {0};
    int cause = os_folder_list(path, &names);
    for (size_t i = 0; !cause && i < names.count; i++) {
        cause = cancel_token_is_set(cancel) ? ECANCELED : ignore_missing(each(context, path, names.items[i]));
        cancel_token_heartbeat(cancel);
    }
    text_list_release(&names);
    return cause && cause != ENOENT ? os_file_error(error, cause, "list", path) : TL_OK;
}

int shared_file_stat(const char *path, os_stat *facts) {
    return os_path_stat(path, facts);
}

void shared_file_touch(const char *path) {
    os_path_touch(path);
}

int shared_file_remove(const char *path) {
    return ignore_missing(os_path_remove(path));
}

size_t shared_file_peek(const char *path, void *bytes, size_t size) {
    size_t done = 0;
    os_file handle = OS_NO_FILE;
    if (!os_file_open(path, &handle)) os_file_read(handle, bytes, size, 0, &done);
    os_file_close(handle);
    return done;
}

int file_head_read(const char *path, size_t (*needed)(const uint8_t *bytes, size_t size), file_head *head) {
    *head = (file_head){.handle = OS_NO_FILE};
    os_stat facts = {0};
    int cause = os_file_open(path, &head->handle);
    if (!cause) cause = os_file_stat(head->handle, &facts);
    if (cause || facts.type != OS_REGULAR) return cause;
    head->file_size = facts.size;
    if (!(head->bytes = malloc(HEAD_BYTES))) return ENOMEM;
    cause = os_file_read(head->handle, head->bytes, HEAD_BYTES, 0, &head->size);
    const size_t size = needed(head->bytes, head->size);
    if (cause || size == head->size) return cause;
    free(head->bytes);
    return (head->bytes = malloc(size)) ? os_file_read(head->handle, head->bytes, size, 0, &head->size) : ENOMEM;
}

void file_head_release(file_head *self) {
    os_file_close(self->handle);
    free(self->bytes);
}

static const storage_ops shared_ops = {.read = file_read,
                                       .write = file_write,
                                       .end_run = file_end_run,
                                       .cached_fraction = file_cached_fraction,
                                       .map = file_map,
                                       .supports = gds_supports,
                                       .close = temp_file_close};

/* Takes the handle, even on failure. */
static tl_status wrap(storage *store, os_file handle, const char *path, bool is_temp, storage_file **file,
                      tl_error *error) {
    temp_file *self = calloc(1, sizeof *self);
    if (!self || (is_temp && !(self->path = text_copy(path)))) {
        free(self);
        os_file_close(handle);
        return OUT_OF_MEMORY(error);
    }
    self->file.checksummed = true;
    const tl_status status = file_init(&self->file, &shared_ops, store, handle, path, is_temp, error);
    self->hidden = is_temp && status == TL_OK;
    if (status == TL_OK)
        *file = &self->file.base;
    else
        storage_release(&self->file.base);
    return status;
}

tl_status file_head_open(file_head *self, storage *store, const char *path, storage_file **file, tl_error *error) {
    const os_file handle = self->handle;
    self->handle = OS_NO_FILE;
    return wrap(store, handle, path, false, file, error);
}

bool file_head_discard(const file_head *self, const char *path) {
    return os_file_has_name(self->handle, path) && !os_path_remove(path);
}

bool shared_file_discard(storage_file *file) {
    return file_head_discard(&(file_head){.handle = ((mounted_file *)file)->handle}, file->name);
}

tl_status shared_file_create(storage *store, const char *folder, const char *path, uint64_t size, bool share,
                             storage_file **file, tl_error *error) {
    const uint32_t permissions = share ? GROUP_ACCESS : OWNER_ACCESS;
    os_file handle = OS_NO_FILE;
    int cause = os_file_open_shared(path, permissions, &handle);
    if (cause == ENOENT) { /* somebody has emptied the folder */
        char *subfolder = storage_parent(path);
        cause = subfolder ? shared_folder_make(folder, subfolder, share) : ENOMEM;
        free(subfolder);
        if (!cause) cause = os_file_open_shared(path, permissions, &handle);
    }
    if (cause) return os_file_error(error, cause, "write to", folder);

    os_file_lock(handle, WRITER_LOCK, 1, true);
    const tl_status status = wrap(store, handle, path, true, file, error);
    if (status != TL_OK) {
        os_path_remove(path);
        return status;
    }
    (*file)->size = size;
    if (!(cause = os_file_reserve(handle, size))) return TL_OK;
    const bool append_only =
        text_starts_with(((mounted_file *)*file)->mount.type, "fuse") && !os_is_system_error(cause);
    if (append_only) temp_file_end_append_only((temp_file *)*file);
    storage_release(*file);
    *file = NULL;
    if (!append_only) return os_file_error(error, cause, "write to", folder);
    return FAIL(error, os_file_error(NULL, cause, "", ""),
                "cannot write to %s: its mount cannot resize a file (%s). Use a disk, NFS, or a mount that caches "
                "writes, such as rclone with --vfs-cache-mode writes.",
                folder, os_strerror(cause));
}

int shared_file_resize(storage_file *file, uint64_t size) {
    file->size = size;
    return os_file_resize(((temp_file *)file)->file.handle, size);
}

int shared_file_publish(storage_file *file, const void *head, size_t size, const char *path) {
    temp_file *self = (temp_file *)file;
    int cause = os_file_write(self->file.handle, head, size, 0);
    if (!cause) cause = os_file_flush(self->file.handle);
    return cause ? cause : temp_file_rename(self, path);
}
