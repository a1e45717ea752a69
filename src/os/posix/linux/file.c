/* Linux-only file calls. */
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "os/posix/variant.h"
#include "os/sharing.h"

static int stat_at(int folder, const char *path, int flags, os_stat *facts) {
#ifdef STATX_DIOALIGN
    /* Every read outdates the access time, and asking for that would cost a round trip on a network volume. */
    const unsigned wanted = STATX_TYPE | STATX_MODE | STATX_SIZE | STATX_MTIME | STATX_CTIME | STATX_INO | STATX_NLINK |
                            STATX_UID | STATX_GID;
    struct statx more;
    if (statx(folder, path, flags, wanted | STATX_DIOALIGN, &more) == 0) {
        *facts = posix_stat(&(struct stat){.st_mode = more.stx_mode,
                                           .st_nlink = more.stx_nlink,
                                           .st_uid = more.stx_uid,
                                           .st_gid = more.stx_gid,
                                           .st_size = (off_t)more.stx_size,
                                           .st_mtim = {more.stx_mtime.tv_sec, more.stx_mtime.tv_nsec},
                                           .st_ctim = {more.stx_ctime.tv_sec, more.stx_ctime.tv_nsec},
                                           .st_dev = makedev(more.stx_dev_major, more.stx_dev_minor),
                                           .st_ino = more.stx_ino});
        if (more.stx_mask & STATX_DIOALIGN) facts->direct_alignment = more.stx_dio_offset_align;
        return 0;
    }
    if (errno != ENOSYS && errno != EPERM) return errno; /* old sandboxes refuse statx */
#endif
    struct stat found;
    if (fstatat(folder, path, &found, flags) != 0) return errno;
    *facts = posix_stat(&found);
    return 0;
}

int os_path_stat(const char *path, os_stat *facts) {
    return stat_at(AT_FDCWD, path, 0, facts);
}

int os_file_stat(os_file file, os_stat *facts) {
    return stat_at(file, "", AT_EMPTY_PATH, facts);
}

typedef struct descriptor_link {
    char path[40];
} descriptor_link;

static descriptor_link link_to(os_file file) {
    descriptor_link link;
    text_print(link.path, sizeof link.path, "/proc/self/fd/%d", file);
    return link;
}

int os_file_reopen(os_file file, const char *path, bool direct, bool writable, os_file *again) {
    const int flags = (writable ? O_RDWR : O_RDONLY) | (direct ? O_DIRECT : 0);
    int cause = posix_open(link_to(file).path, flags, 0, again);
    if (cause == ENOENT) cause = posix_open(path, flags, 0, again); /* /proc is not mounted */
    if (cause) return cause == ENOENT ? ESTALE : cause;
    return posix_keep_if_same(file, again); /* FUSE opens by name even through /proc */
}

int variant_create_unnamed(const char *folder, uint32_t permissions, os_file *file) {
    if (access("/proc/self/fd", X_OK) != 0) return EOPNOTSUPP; /* it could never be given a name */
    const int cause = posix_open(folder, O_RDWR | O_TMPFILE, permissions, file);
    return cause == EISDIR || cause == EINVAL || cause == ENOSYS ? EOPNOTSUPP : cause;
}

int os_file_link(os_file file, const char *path) {
    return posix_outcome(linkat(AT_FDCWD, link_to(file).path, AT_FDCWD, path, AT_SYMLINK_FOLLOW));
}

int os_file_path(os_file file, const char *path, char **absolute) {
    /* The kernel knows it already, while resolving the path asks the server about each of its parts. */
    char target[PATH_MAX];
    const ssize_t length = readlink(link_to(file).path, target, sizeof target);
    if (length <= 0 || (size_t)length == sizeof target) return os_path_resolve(path, absolute);
    *absolute = strndup(target, (size_t)length);
    return *absolute ? 0 : ENOMEM;
}

int os_file_watch_writes(os_file *watcher, os_file file) {
    if (*watcher == OS_NO_FILE) *watcher = inotify_init1(IN_CLOEXEC);
    return inotify_add_watch(*watcher, link_to(file).path, IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT);
}

int os_file_reserve(os_file file, uint64_t size) {
    int cause;
    do cause = posix_outcome(fallocate(file, 0, 0, (off_t)size));
    while (cause == EINTR);
    const bool unsupported = cause == EOPNOTSUPP || cause == ENOSYS || cause == EINVAL;
    return unsupported ? os_file_resize(file, size) : cause;
}

void os_file_start_writeback(os_file file) {
    sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE);
}

int os_file_sync(os_file file) {
    return posix_sync(file);
}
