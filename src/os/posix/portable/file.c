/* Portable file calls. */
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "os/posix/variant.h"
#include "os/sharing.h"

int os_path_stat(const char *path, os_stat *facts) {
    struct stat found;
    if (stat(path, &found) != 0) return errno;
    *facts = posix_stat(&found);
    return 0;
}

int os_file_stat(os_file file, os_stat *facts) {
    struct stat found;
    if (fstat(file, &found) != 0) return errno;
    *facts = posix_stat(&found);
    return 0;
}

/* Where the file is now, which for a temp file or a renamed file is not `path`. */
static const char *present_path(os_file file, const char *path, char now[PATH_MAX]) {
#ifdef F_GETPATH
    if (fcntl(file, F_GETPATH, now) == 0) return now;
#endif
    (void)file, (void)now;
    return path;
}

#ifdef F_NOCACHE
static int bypass_cache(os_file file) {
    return posix_outcome(fcntl(file, F_NOCACHE, 1));
}
#else
static int bypass_cache(os_file file) {
    (void)file;
    return EOPNOTSUPP;
}
#endif

int os_file_reopen(os_file file, const char *path, bool direct, bool writable, os_file *again) {
    char now[PATH_MAX];
    /* The name may have gone to a pipe, which must not be waited for. */
    int cause = posix_open(present_path(file, path, now), (writable ? O_RDWR : O_RDONLY) | O_NONBLOCK, 0, again);
    if (cause) return cause == ENOENT ? ESTALE : cause;
    fcntl(*again, F_SETFL, 0);
    cause = direct ? bypass_cache(*again) : 0;
    if (!cause) return posix_keep_if_same(file, again);
    close(*again);
    *again = OS_NO_FILE;
    return cause;
}

int os_file_path(os_file file, const char *path, char **absolute) {
    char now[PATH_MAX];
    return os_path_resolve(present_path(file, path, now), absolute);
}

int variant_create_unnamed(const char *folder, uint32_t permissions, os_file *file) {
    (void)folder, (void)permissions;
    *file = OS_NO_FILE;
    return EOPNOTSUPP;
}

int os_file_link(os_file file, const char *path) {
    (void)file, (void)path;
    return EOPNOTSUPP;
}

int os_file_reserve(os_file file, uint64_t size) {
#ifdef F_PREALLOCATE
    /* The length counts from the end of what the file already has. */
    struct stat found;
    if (fstat(file, &found) != 0) return errno;
    fstore_t more = {
        .fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = (off_t)size - found.st_size};
    if (more.fst_length > 0 && fcntl(file, F_PREALLOCATE, &more) != 0 && (errno == ENOSPC || errno == EDQUOT))
        return errno;
#endif
    return os_file_resize(file, size);
}

void os_file_start_writeback(os_file file) {
    (void)file;
}

int os_file_sync(os_file file) {
#ifdef F_FULLFSYNC
    /* On macOS, fsync leaves the bytes in the drive's own cache. Network volumes have nothing better. */
    const int cause = posix_outcome(fcntl(file, F_FULLFSYNC));
    if (cause != EOPNOTSUPP && cause != EINVAL && cause != ENOTTY) return cause;
#endif
    return posix_sync(file);
}

int os_file_watch_writes(os_file *watcher, os_file file) { /* NOLINT(readability-non-const-parameter) */
    (void)watcher, (void)file;
    return -1;
}

int os_file_holes(os_file file, const os_mount *mount, uint64_t size, os_hole_list *holes) {
    (void)mount;
    return posix_seek_holes(file, size, holes);
}
