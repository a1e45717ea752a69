/* A write updates mtime, but `cp -p`, `rsync --inplace -t` and `touch -r` restore it. Nothing can restore ctime, but
 * chmod, links and renames update it too, and a running model must survive those. */
#include "storage/file_version.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "storage/file.h"
#include "storage/framed.h"

enum { SAMPLE_BYTES = 4096 };

/* The kernel updates ctime just before a link or rename becomes visible. */
static const double SETTLING_SECONDS = 0.05;

static uint64_t attributes_of(const os_stat *info) {
    const uint64_t fields[] = {info->links, info->permissions, info->owner, info->group};
    return checksum(fields, sizeof fields);
}

/* 0 while it has the name that it was opened by. */
static uint64_t path_of(const mounted_file *file) {
    char *path = NULL;
    os_stat named = {0};
    const bool in_place = !os_path_stat(file->base.name, &named) && named.inode == file->opened.inode;
    if (in_place || os_file_path(file->handle, file->base.name, &path)) return 0;
    const uint64_t sum = checksum(path, strlen(path));
    free(path);
    return sum;
}

void file_version_init(mounted_file *file) {
    file->version.changed_ns = file->opened.changed_ns;
    file->version.attributes = attributes_of(&file->opened);
}

/* Samples the end of a read: the first read starts with a header, which another version may share. */
void file_version_sample(mounted_file *file, uint64_t offset, const uint8_t *bytes, size_t size) {
    if (file->writable || file->checksummed) return;
    version_sample *sample = &file->version.samples[(offset + size - 1) / (file->opened.size / VERSION_SAMPLES + 1)];
    if (atomic_exchange(&sample->taken, true)) return;
    sample->size = smaller(size, SAMPLE_BYTES);
    sample->offset = offset + size - sample->size;
    sample->checksum = checksum(bytes + size - sample->size, sample->size) | 1;
}

static int compare_samples(const mounted_file *file, bool *same) {
    for (const version_sample *each = file->version.samples; each < file->version.samples + VERSION_SAMPLES; each++) {
        uint8_t bytes[SAMPLE_BYTES];
        size_t done;
        if (!each->checksum) continue;
        const int cause = os_file_read(file->handle, bytes, each->size, each->offset, &done);
        if (cause) return cause;
        *same &= (checksum(bytes, done) | 1) == each->checksum;
    }
    return 0;
}

/* Network mounts other than NFS update ctime for their own reasons, such as filling a cache. */
static bool needs_explanation(const mounted_file *file) {
    return !volume_is_remote(file->base.kind) || text_starts_with(file->mount.type, "nfs");
}

static bool is_explained(const mounted_file *file, const os_stat *now) {
    return attributes_of(now) != file->version.attributes || path_of(file) != file->version.path;
}

static int current_watch(const mounted_file *file) {
    os_lock(&file->store->watcher_lock);
    const int watch = os_file_watch_writes(&file->store->watcher, file->handle);
    os_unlock(&file->store->watcher_lock);
    return watch > 0 ? watch : 0;
}

/* Not done for every file: a user gets 128 inotify instances, and closing one takes milliseconds. */
void storage_track_writes(storage_file *file) {
    file = stored_file(file);
    mounted_file *self = (mounted_file *)file;
    if (file->ops->read != file_read || volume_is_remote(file->kind) || self->version.write_watch) return;
    if (descriptors_acquire(file, false, NULL, NULL) != TL_OK) return;
    const int watch = current_watch(self);
    if (file_verify(self, NULL) == TL_OK) self->version.write_watch = watch;
    descriptors_release(file, false);
}

static int examine_change_time(mounted_file *file, os_stat *now) {
    file_version *version = &file->version;
    int cause = os_file_stat(file->handle, now);
    if (cause || now->changed_ns == version->changed_ns) return cause;
    const int watch = version->write_watch ? current_watch(file) : 0;
    bool harmless = watch ? watch == version->write_watch : !needs_explanation(file) || is_explained(file, now);
    if (!harmless && !watch) {
        os_sleep(SETTLING_SECONDS);
        harmless = is_explained(file, now);
        if ((cause = os_file_stat(file->handle, now))) return cause;
        harmless |= is_explained(file, now);
    }
    if ((cause = compare_samples(file, &harmless))) return cause;
    if (!harmless) version->written = true;
    version->attributes = attributes_of(now);
    version->path = path_of(file);
    version->changed_ns = now->changed_ns;
    return 0;
}

/* FUSE may give a file another inode number, and a disk gives a removed file's number to the next. */
bool file_version_resumes(const mounted_file *file, const os_stat *now) {
    const bool same_inode = now->inode == file->opened.inode;
    if (now->changed_ns == file->version.changed_ns) return same_inode || !file->mount.lasting_inodes;
    return same_inode && (file->version.write_watch || !needs_explanation(file));
}

tl_status file_changed(const mounted_file *file, const char *how, tl_error *error) {
    return FAIL(error, TL_ERROR_CHANGED, "%s changed while it was being read: %s. Load it again once it is complete.",
                file->base.name, how);
}

/* A writer updates the times before any byte, so a stat after the read covers all of it. */
tl_status file_verify(mounted_file *file, tl_error *error) {
    if (file->writable || file->checksummed) return TL_OK;
    os_stat now = {0};
    int cause = os_file_stat(file->handle, &now);
    if (!cause && now.changed_ns != file->version.changed_ns && now.modified_ns == file->opened.modified_ns) {
        os_lock(&file->version.lock);
        cause = examine_change_time(file, &now);
        os_unlock(&file->version.lock);
    }
    if (cause == ESTALE || cause == ENOENT) return file_changed(file, "it was replaced or removed", error);
    if (cause) return os_file_error(error, cause, "check", file->base.name);
    if (now.size != file->opened.size)
        return file_changed(file, now.size < file->opened.size ? "it shrank" : "it grew", error);
    if (now.modified_ns != file->opened.modified_ns) file->version.written = true;
    return file->version.written ? file_changed(file,
                                                now.modified_ns == file->opened.modified_ns
                                                    ? "its change time says that it was written to"
                                                    : "it was written to",
                                                error)
                                 : TL_OK;
}
