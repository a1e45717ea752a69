#include "os/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static tl_status status_of(int cause) {
    switch (cause) {
    case ENOENT:
    case ENOTDIR: return TL_ERROR_NOT_FOUND;
    case EACCES:
    case EPERM:
    case EROFS: return TL_ERROR_PERMISSION;
    case ENOSPC:
    case EDQUOT:
    case EFBIG: return TL_ERROR_NO_SPACE;
    case ENOMEM:
    case EMFILE:
    case ENFILE: return TL_ERROR_MEMORY;
    case ETIMEDOUT: return TL_ERROR_TIMEOUT;
    default: return TL_ERROR_IO;
    }
}

static const char *way_out(int cause) {
    switch (cause) {
    case EACCES: return ". Check its owner and permissions, and those of its folders.";
    case EMFILE: return ". Raise the limit with `ulimit -n`.";
    case ENOSPC:
    case EDQUOT: return ". Free some space, or choose another disk.";
    case ENOTCONN: return ". Its mount has lost its server: mount it again.";
    default: return "";
    }
}

tl_status os_file_error(tl_error *error, int cause, const char *verb, const char *path) {
    return FAIL(error, status_of(cause), "cannot %s %s: %s%s", verb, path, strerror(cause), way_out(cause));
}

static int outcome(int result) {
    return result < 0 ? errno : 0;
}

static os_file_type type_of(unsigned mode) {
    return S_ISREG(mode) ? OS_REGULAR : S_ISDIR(mode) ? OS_FOLDER : OS_SPECIAL;
}

static int64_t nanoseconds(int64_t seconds, int64_t fraction) {
    return (int64_t)((uint64_t)seconds * 1000000000 + (uint64_t)fraction);
}

static int plain_facts(int folder, const char *path, int flags, os_file_facts *facts) {
    struct stat found;
    if (fstatat(folder, path, &found, flags) != 0) return errno;
    *facts = (os_file_facts){.type = type_of(found.st_mode),
                             .size = (uint64_t)found.st_size,
                             .modified_ns = nanoseconds(found.st_mtim.tv_sec, found.st_mtim.tv_nsec),
                             .changed_ns = nanoseconds(found.st_ctim.tv_sec, found.st_ctim.tv_nsec),
                             .device = found.st_dev,
                             .inode = found.st_ino,
                             .permissions = found.st_mode & 07777};
    return 0;
}

static int facts_at(int folder, const char *path, int flags, os_file_facts *facts) {
#ifdef STATX_DIOALIGN
    /* Every read outdates the access time, and asking for that would cost a round trip on a network volume. */
    const unsigned wanted = STATX_TYPE | STATX_MODE | STATX_SIZE | STATX_MTIME | STATX_CTIME | STATX_INO;
    struct statx found;
    if (statx(folder, path, flags, wanted | STATX_DIOALIGN, &found) == 0) {
        *facts = (os_file_facts){.type = type_of(found.stx_mode),
                                 .size = found.stx_size,
                                 .modified_ns = nanoseconds(found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec),
                                 .changed_ns = nanoseconds(found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec),
                                 .device = makedev(found.stx_dev_major, found.stx_dev_minor),
                                 .inode = found.stx_ino,
                                 .direct_alignment = found.stx_mask & STATX_DIOALIGN ? found.stx_dio_offset_align : 0,
                                 .permissions = found.stx_mode & 07777U};
        return 0;
    }
    if (errno != ENOSYS && errno != EPERM) return errno; /* old sandboxes refuse statx */
#endif
    return plain_facts(folder, path, flags, facts);
}

int os_path_facts(const char *path, os_file_facts *facts) {
    return facts_at(AT_FDCWD, path, 0, facts);
}

int os_file_facts_of(os_file file, os_file_facts *facts) {
    return facts_at(file, "", AT_EMPTY_PATH, facts);
}

static int open_with(const char *path, int flags, uint32_t permissions, os_file *file) {
    do *file = open(path, flags | O_CLOEXEC | O_NOCTTY, permissions);
    while (*file < 0 && errno == EINTR);
    return outcome(*file);
}

int os_file_open(const char *path, os_file *file) {
    const int cause = open_with(path, O_RDONLY | O_NONBLOCK, 0, file);
    if (!cause) fcntl(*file, F_SETFL, 0);
    return cause;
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
    int cause = open_with(link_to(file).path, flags, 0, again);
    if (cause == ENOENT) cause = open_with(path, flags, 0, again); /* /proc is not mounted */
    if (cause) return cause == ENOENT ? ESTALE : cause;

    /* FUSE opens by name even through /proc, so a replaced file has to be told by its facts. */
    os_file_facts first = {0}, second = {0};
    if (!os_file_facts_of(file, &first) && !os_file_facts_of(*again, &second) && first.device == second.device &&
        first.inode == second.inode)
        return 0;
    close(*again);
    *again = OS_NO_FILE;
    return ESTALE;
}

int os_file_create(const char *path, os_creation how, uint32_t permissions, os_file *file) {
    if (how != OS_CREATE_UNNAMED)
        return open_with(path, O_RDWR | O_CREAT | (how == OS_CREATE_NEW ? O_EXCL : O_TRUNC), permissions, file);
    if (access("/proc/self/fd", X_OK) != 0) return EOPNOTSUPP; /* it could never be given a name */
    const int cause = open_with(path, O_RDWR | O_TMPFILE, permissions, file);
    return cause == EISDIR || cause == EINVAL || cause == ENOSYS ? EOPNOTSUPP : cause;
}

int os_file_path(os_file file, const char *path, char **absolute) {
    /* The kernel knows it already, while resolving the path asks the server about each of its parts. */
    char target[PATH_MAX];
    const ssize_t length = readlink(link_to(file).path, target, sizeof target);
    if (length <= 0 || (size_t)length == sizeof target) return os_path_resolve(path, absolute);
    *absolute = strndup(target, (size_t)length);
    return *absolute ? 0 : ENOMEM;
}

int os_file_close(os_file file) {
    return file == OS_NO_FILE || close(file) == 0 || errno == EINTR ? 0 : errno;
}

int os_file_read_once(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done) {
    ssize_t got;
    do got = pread(file, buffer, size, (off_t)offset);
    while (got < 0 && errno == EINTR);
    *done = got < 0 ? 0 : (size_t)got;
    return got < 0 ? errno : 0;
}

int os_file_read(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done) {
    for (*done = 0; *done < size;) {
        size_t got;
        const int cause = os_file_read_once(file, (char *)buffer + *done, size - *done, offset + *done, &got);
        if (cause || !got) return cause;
        *done += got;
    }
    return 0;
}

int os_file_write(os_file file, const void *buffer, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        const ssize_t put = pwrite(file, (const char *)buffer + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno == EINTR) continue;
        if (put <= 0) return put ? errno : ENOSPC;
        done += (size_t)put;
    }
    return 0;
}

int os_file_reserve(os_file file, uint64_t size) {
    int cause;
    do cause = outcome(fallocate(file, 0, 0, (off_t)size));
    while (cause == EINTR);
    const bool unsupported = cause == EOPNOTSUPP || cause == ENOSYS || cause == EINVAL;
    return unsupported ? outcome(ftruncate(file, (off_t)size)) : cause;
}

int os_file_sync(os_file file) {
    return outcome(fsync(file));
}

int os_file_set_permissions(os_file file, uint32_t permissions) {
    return outcome(fchmod(file, permissions));
}

int os_file_link(os_file file, const char *path) {
    return outcome(linkat(AT_FDCWD, link_to(file).path, AT_FDCWD, path, AT_SYMLINK_FOLLOW));
}

int os_path_rename(const char *from, const char *to) {
    return outcome(rename(from, to));
}

int os_path_link(const char *from, const char *to) {
    return outcome(link(from, to));
}

int os_path_remove(const char *path) {
    return outcome(remove(path));
}

int os_path_resolve(const char *path, char **absolute) {
    *absolute = realpath(path, NULL);
    return *absolute ? 0 : errno;
}

int os_folder_make(const char *path, uint32_t permissions) {
    int cause = outcome(mkdir(path, permissions));
    const char *slash = strrchr(path, '/');
    if (cause == ENOENT && slash && slash != path) {
        char *parent = strndup(path, (size_t)(slash - path));
        cause = parent ? os_folder_make(parent, permissions) : ENOMEM;
        free(parent);
        if (!cause) cause = outcome(mkdir(path, permissions));
    }
    os_file_facts facts = {0};
    return cause && !os_path_facts(path, &facts) && facts.type == OS_FOLDER ? 0 : cause;
}

int os_folder_sync(const char *path) {
    os_file folder;
    int cause = open_with(path, O_RDONLY | O_DIRECTORY, 0, &folder);
    if (!cause) cause = os_file_sync(folder);
    os_file_close(folder);
    return cause == EINVAL || cause == EOPNOTSUPP || cause == ENOSYS || cause == EACCES ? 0 : cause;
}

static bool is_folder(DIR *folder, const struct dirent *entry) {
    if (entry->d_type != DT_LNK && entry->d_type != DT_UNKNOWN) return entry->d_type == DT_DIR;
    os_file_facts facts = {0};
    return !facts_at(dirfd(folder), entry->d_name, 0, &facts) && facts.type == OS_FOLDER;
}

int os_folder_list(const char *path, text_list *names) {
    DIR *folder = opendir(path);
    if (!folder) return errno;
    int cause = 0;
    while (!cause) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        cause = errno;
        if (!entry) break;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        char name[1100];
        text_print(name, sizeof name, "%s%s", entry->d_name, is_folder(folder, entry) ? "/" : "");
        cause = text_list_add(names, name, NULL) == TL_OK ? 0 : ENOMEM;
    }
    closedir(folder);
    return cause;
}
