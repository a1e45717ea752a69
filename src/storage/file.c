#include "storage/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "os/holes.h"
#include "os/sharing.h"
#include "os/system.h"
#include "os/thread.h"
#include "storage/gds/gds.h"

/* Backoff doubles from 50 ms, so a volume gets about 3 s to recover. */
enum { RETRIES = 6 };
static const double FIRST_PAUSE = 0.05;

static const uint64_t MAX_FOLIO = 2 * MIB;

/* FUSE sends the parts of a direct read all at once. rclone takes them in any order, and starts its download anew for a
 * part that has waited 20 ms for its turn. So it gets one part at a time. */
static const size_t RCLONE_PART = 128 * KIB;

/* A header's. Longer reads that shared a bucket mount's handle would each make it jump, at every part. */
static const size_t MAX_SHARED_READ = 256 * KIB;

/* Not an errno: the file ended before the range did. */
enum { ENDED_EARLY = -1 };

/* A run's private handle: a bucket mount reads ahead per handle, and restarts when its reads jump. */
typedef struct own_handle {
    os_file handle;
    bool direct;
} own_handle;

static tl_status refuse_direct(mounted_file *self, int cause, tl_error *error) {
    atomic_store(&self->direct_refusal, cause);
    return FAIL(error, TL_ERROR_UNSUPPORTED, "%s refused direct I/O (%s)", self->mount.type, os_strerror(cause));
}

/* Opened once, and kept. TL_ERROR_UNSUPPORTED if the file system has no direct I/O. */
static tl_status direct_handle(mounted_file *self, os_file *handle, tl_error *error) {
    int cause = atomic_load(&self->direct_refusal);
    if (cause) return refuse_direct(self, cause, error);
    *handle = atomic_load(&self->direct);
    if (*handle != OS_NO_FILE) return TL_OK;

    os_file opened;
    cause = os_file_reopen(self->handle, self->base.name, true, self->writable, &opened);
    if (cause) return refuse_direct(self, cause, error);
    if (atomic_compare_exchange_strong(&self->direct, handle, opened))
        *handle = opened;
    else
        os_file_close(opened); /* another worker was first */
    return TL_OK;
}

void file_end_run(storage_file *file, void *cursor) {
    (void)file;
    os_file_close(((own_handle *)cursor)->handle);
    free(cursor);
}

static bool run_goes_on(const storage_io *io) {
    return io->run_end > io->offset + io->size;
}

static tl_status handle_for(mounted_file *self, storage_io *io, os_file *handle, tl_error *error) {
    const bool direct = io->mode == TL_IO_DIRECT;
    *handle = self->handle;
    if (direct) TRY(direct_handle(self, handle, error));
    if (self->base.kind != VOLUME_OBJECT || self->writable) return TL_OK;

    own_handle *own = io->cursor;
    if (!own && (run_goes_on(io) || io->size > MAX_SHARED_READ) && (own = malloc(sizeof *own))) {
        own->direct = direct;
        if (os_file_reopen(self->handle, self->base.name, direct, false, &own->handle)) own->handle = OS_NO_FILE;
        io->cursor = own;
    }
    if (own && own->handle != OS_NO_FILE && own->direct == direct) *handle = own->handle; /* else only slower */
    return TL_OK;
}

/* A fault in a mapping is the one way to ask for huge folios, which the driver registers and pread copies faster. */
static bool fill_page_cache(const mounted_file *self, const storage_io *io) {
    os_mapping mapping;
    if (!io->fill_huge || io->size < MAX_FOLIO / 2 || !self->base.fills_by_mapping) return false;
    if (os_file_map(self->handle, io->offset, io->size, &mapping)) return false;
    os_file_unmap(&mapping);
    return true;
}

static int read_buffered(os_file handle, const storage_io *io) {
    size_t done;
    const int cause = os_file_read(handle, io->buffer, io->size, io->offset, &done);
    return cause ? cause : done < io->size ? ENDED_EARLY : 0;
}

size_t file_sector(const mounted_file *self) {
    return smaller(self->base.alignment, larger(self->opened.direct_alignment, 4 * KIB));
}

static int read_direct(const mounted_file *self, os_file handle, const storage_io *io) {
    const size_t alignment = self->base.alignment, sector = file_sector(self);
    const size_t lead = io->offset % alignment, needed = lead + io->size, padded = round_up(needed, alignment);
    const size_t most = strstr(self->mount.type, "rclone") ? larger(RCLONE_PART, alignment) : padded;
    for (size_t done = 0;;) {
        size_t got;
        const int cause = os_file_read_once(handle, io->buffer - lead + done, smaller(padded - done, most),
                                            io->offset - lead + done, &got);
        if (cause || done + got >= needed) return cause;
        if (got < sector) return got ? EINVAL : ENDED_EARLY;
        done += round_down(got, sector);
    }
}

static bool is_transient(int cause) {
    return cause == EIO || cause == EAGAIN || cause == EBUSY || cause == ETIMEDOUT || cause == ECONNRESET ||
           cause == ECONNABORTED || cause == EHOSTDOWN || cause == EHOSTUNREACH || cause == ENETUNREACH;
}

static bool pause_before_retry(unsigned attempt, const cancel_token *cancel) {
    for (unsigned i = 0; i < 1U << attempt && !cancel_token_is_set(cancel); i++) os_sleep(FIRST_PAUSE);
    return !cancel_token_is_set(cancel);
}

static bool refuses_direct(const storage_io *io, int cause) {
    return io->mode == TL_IO_DIRECT && (cause == EINVAL || cause == EFAULT || cause == EOPNOTSUPP);
}

static tl_status check_request(const mounted_file *self, const storage_io *io, tl_error *error) {
    if (io->in_place && (io->mode != TL_IO_BUFFERED || volume_is_remote(self->base.kind)))
        return FAIL(error, TL_ERROR_UNSUPPORTED, "it needs a staging buffer");
    return TL_OK;
}

/* The kernel keeps a folio that is only partly in the range. Reads move forward, so each drops the one at its start. */
void file_drop_cached(mounted_file *self, uint64_t offset, uint64_t size) {
    const uint64_t start = round_down(offset, MAX_FOLIO);
    os_file_drop_cached(self->handle, start, offset + size - start);
}

tl_status file_read(storage_file *file, storage_io *io, tl_error *error) {
    mounted_file *self = (mounted_file *)file;
    if (io_is_on_device(io->mode)) return gds_read(self, io, error);
    os_file handle;
    TRY(check_request(self, io, error));
    const bool alone = !io->cursor && !run_goes_on(io);
    TRY(handle_for(self, io, &handle, error));
    if (fill_page_cache(self, io) && io->discard) return file_verify(self, error);

    int cause;
    unsigned attempt = 0;
    do cause = io->mode == TL_IO_DIRECT ? read_direct(self, handle, io) : read_buffered(handle, io);
    while (volume_is_remote(file->kind) && is_transient(cause) && attempt < RETRIES &&
           pause_before_retry(attempt++, io->cancel));
    if (alone && io->cursor) {
        file_end_run(file, io->cursor);
        io->cursor = NULL;
    }
    if (io->drop_cache && !cause) file_drop_cached(self, io->offset, io->size);

    TRY(file_verify(self, error)); /* first, since a change explains most failures */
    if (refuses_direct(io, cause)) return refuse_direct(self, cause, error);
    if (cause == ENDED_EARLY) return file_changed(self, "it ends too soon", error);
    if (cause == ESTALE) return file_changed(self, "it was replaced or removed", error);
    if (cause) return os_file_error(error, cause, "read", file->name);
    file_version_sample(self, io->offset, io->buffer, io->size);
    return TL_OK;
}

/* Whole pages go direct and the ends buffered, so no page is ever written both ways. */
tl_status file_write(storage_file *file, storage_io *io, tl_error *error) {
    mounted_file *self = (mounted_file *)file;
    if (io_is_on_device(io->mode)) return gds_write(self, io, error);
    os_file handle;
    TRY(check_request(self, io, error));
    TRY(handle_for(self, io, &handle, error));

    const size_t unit = io->mode == TL_IO_DIRECT ? file->alignment : 1;
    const size_t head = smaller(io->size, round_up(io->offset, unit) - io->offset);
    const size_t tail = head + round_down(io->size - head, unit);
    int cause = os_file_write(handle, io->buffer + head, tail - head, io->offset + head);
    if (refuses_direct(io, cause)) return refuse_direct(self, cause, error);
    if (!cause) cause = os_file_write(self->handle, io->buffer, head, io->offset);
    if (!cause) cause = os_file_write(self->handle, io->buffer + tail, io->size - tail, io->offset + tail);
    return cause ? os_file_error(error, cause, "write", file->name) : TL_OK;
}

double file_cached_fraction(storage_file *file, uint64_t offset, uint64_t size) {
    const mounted_file *self = (mounted_file *)file;
    return file->kind == VOLUME_RAM ? 1 : os_file_cached(self->handle, self->probe, offset, size);
}

tl_status file_map(storage_file *file, uint64_t offset, size_t size, os_mapping *mapping, tl_error *error) {
    const int cause = os_file_map(((mounted_file *)file)->handle, offset, size, mapping);
    return cause ? os_file_error(error, cause, "map", file->name) : TL_OK;
}

void file_finish(mounted_file *self) {
    gds_finish(self);
    os_file_close(atomic_exchange(&self->direct, OS_NO_FILE));
    os_file_close(self->handle);
    self->handle = OS_NO_FILE;
}

static bool file_suspend(storage_file *file) {
    mounted_file *self = (mounted_file *)file;
    char *path = self->suspended_path;
    if (!path && (os_file_path(self->handle, file->name, &path) || !os_file_has_name(self->handle, path))) {
        free(path);
        return false;
    }
    self->suspended_path = path;
    file_finish(self);
    return true;
}

static tl_status file_resume(storage_file *file, cancel_token *cancel, tl_error *error) {
    (void)cancel;
    mounted_file *self = (mounted_file *)file;
    os_stat now = {0};
    int cause = os_file_open(self->suspended_path, &self->handle);
    if (!cause) cause = os_file_stat(self->handle, &now);
    if (!cause && !file_version_resumes(self, &now)) cause = ESTALE;
    if (!cause) return TL_OK;
    file_finish(self);
    if (cause == ESTALE || cause == ENOENT) return file_changed(self, "it was replaced or removed", error);
    return os_file_error(error, cause, "open", file->name);
}

static void file_close(storage_file *file) {
    mounted_file *self = (mounted_file *)file;
    file_finish(self);
    os_mutex_destroy(&self->version.lock);
    free(self->suspended_path);
    free(self);
}

static const storage_ops file_ops = {
    .read = file_read,
    .end_run = file_end_run,
    .cached_fraction = file_cached_fraction,
    .map = file_map,
    .supports = gds_supports,
    .suspend = file_suspend,
    .resume = file_resume,
    .close = file_close,
};

/* Includes ctime, since a copy can keep its original's size and mtime. */
static tl_status identify(mounted_file *self, tl_error *error) {
    char *absolute;
    const int cause = os_file_path(self->handle, self->base.name, &absolute);
    if (cause) return os_file_error(error, cause, "resolve", self->base.name);
    const os_stat *info = &self->opened;
    self->base.identity =
        text_format("%s on %s size %" PRIu64 " modified %" PRId64 " changed %" PRId64 " inode %" PRIu64, absolute,
                    self->mount.source, info->size, info->modified_ns, info->changed_ns,
                    self->mount.lasting_inodes ? info->inode : 0);
    free(absolute);
    self->base.weak_identity = info->changed_ns <= info->modified_ns; /* many mounts report mtime as ctime */
    return self->base.identity ? TL_OK : OUT_OF_MEMORY(error);
}

tl_status file_init(mounted_file *self, const storage_ops *ops, storage *store, os_file handle, const char *path,
                    bool writable, tl_error *error) {
    static const volume_kind kinds[] = {[OS_MOUNT_DISK] = VOLUME_DISK,
                                        [OS_MOUNT_RAM] = VOLUME_RAM,
                                        [OS_MOUNT_NETWORK] = VOLUME_NETWORK,
                                        [OS_MOUNT_BUCKET] = VOLUME_OBJECT};
    storage_file *file = &self->base;
    self->store = store;
    self->handle = handle;
    self->writable = writable;
    atomic_init(&self->direct, OS_NO_FILE);
    TRY(storage_file_init(file, ops, path, error));

    const int cause = os_file_stat(handle, &self->opened);
    if (cause) return os_file_error(error, cause, "open", path);
    if (self->opened.type == OS_FOLDER) return FAIL(error, TL_ERROR_ARGUMENT, "%s is a folder, not a file", path);
    if (self->opened.type != OS_REGULAR)
        return FAIL(error, TL_ERROR_UNSUPPORTED,
                    "%s is a pipe or a device, which cannot be read in parallel. Save its "
                    "contents to a file first.",
                    path);

    os_file_mount(handle, false, &self->mount);
    if (self->mount.error) return os_file_error(error, self->mount.error, "open", path);
    self->probe = os_cache_probe_for(handle, &self->mount);
    file->size = self->opened.size;
    file->kind = kinds[self->mount.kind];
    file->has_modes = true;
    file->fills_by_mapping = file->kind == VOLUME_DISK && self->mount.large_folios;
    /* Linux 6.18 cuts a buffered read from FUSE into requests of the read-ahead's size, which this doubles. */
    if (file->kind == VOLUME_DISK || file->kind == VOLUME_NETWORK) os_file_advise_sequential(handle);
    file->alignment = (uint32_t)clamped(self->opened.direct_alignment, os_page_size(), STORAGE_MAX_ALIGNMENT);
    text_print(file->volume, sizeof file->volume, "%s %" PRIx64, self->mount.type, self->opened.device);
    if (writable) return TL_OK;
    file_version_init(self);
    if (volume_is_remote(file->kind)) return identify(self, error);
    file->identity = text_format("device %" PRIx64 " inode %" PRIu64 " changed %" PRId64, self->opened.device,
                                 self->opened.inode, self->opened.changed_ns);
    return file->identity ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status path_open(storage *store, const char *path, cancel_token *cancel, storage_file **file,
                           tl_error *error) {
    (void)cancel;
    os_file handle;
    const int cause = os_file_open(path, &handle);
    if (cause) return os_file_error(error, cause, "open", path);
    mounted_file *self = calloc(1, sizeof *self);
    if (!self) {
        os_file_close(handle);
        return OUT_OF_MEMORY(error);
    }
    os_mutex_init(&self->version.lock);
    const tl_status status = file_init(self, &file_ops, store, handle, path, false, error);
    if (status == TL_OK) {
        *file = &self->base;
        descriptors_track(&store->descriptors, *file, 2); /* the second is for direct reads */
    } else {
        storage_release(&self->base);
    }
    return status;
}

static tl_status path_resolve(storage *store, const char *path, cancel_token *cancel, char **resolved, bool *is_folder,
                              tl_error *error) {
    (void)store, (void)cancel;
    os_stat info = {0};
    const int cause = os_path_stat(path, &info);
    if (cause) return os_file_error(error, cause, "open", path);
    *is_folder = info.type == OS_FOLDER;
    *resolved = text_copy(path);
    return *resolved ? TL_OK : OUT_OF_MEMORY(error);
}

static tl_status path_list(storage *store, const char *folder, cancel_token *cancel, text_list *names,
                           tl_error *error) {
    (void)store, (void)cancel;
    const int cause = os_folder_list(folder, names);
    return cause ? os_file_error(error, cause, "list", folder) : TL_OK;
}

tl_status storage_holes(storage_file *file, os_hole_list *holes, tl_error *error) {
    if (file->ops->read != file_read || file->kind == VOLUME_OBJECT) return TL_OK;
    const mounted_file *self = (mounted_file *)file;
    TRY(descriptors_acquire(file, true, NULL, error));
    const int cause = os_file_holes(self->handle, &self->mount, file->size, holes);
    descriptors_release(file, true);
    return cause ? os_file_error(error, cause, "look for holes in", file->name) : TL_OK;
}

tl_status storage_stat(const char *path, path_info *info, tl_error *error) {
    os_stat found = {0};
    const int cause = os_path_stat(path, &found);
    *info = (path_info){cause, !cause && found.type == OS_REGULAR, found.permissions, found.size};
    return os_is_system_error(cause) ? os_file_error(error, cause, "check", path) : TL_OK;
}

int storage_read_start(const char *path, size_t max, uint8_t **bytes, size_t *size, uint64_t *file_size) {
    os_file handle;
    os_stat info = {0};
    int cause = os_path_stat(path, &info);
    if (!cause && info.type != OS_REGULAR) cause = EISDIR;
    if (cause || !info.size || (cause = os_file_open(path, &handle))) return cause;
    const size_t wanted = smaller(max, *file_size = info.size);
    cause = (*bytes = malloc(wanted)) ? os_file_read(handle, *bytes, wanted, 0, size) : ENOMEM;
    os_file_close(handle);
    return cause;
}

/* Asks for the free space, which clients do not cache as they do a stat. */
bool storage_mount_responds(const char *path, uint64_t *size) {
    os_stat info = {0};
    if (os_folder_space(path, &(os_space){0}) || os_path_stat(path, &info)) return false;
    *size = info.size;
    return true;
}

const storage_backend file_backend = {.prefix = "", .resolve = path_resolve, .list = path_list, .open = path_open};
