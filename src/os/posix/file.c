#include "os/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/posix/variant.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Linux shortens a longer read or write than it can do, but macOS refuses one of 2 GiB. */
static const uint64_t MAX_AT_ONCE = GIB;

const char *os_strerror(int cause) {
    return strerror(cause);
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

os_stat posix_stat(const struct stat *found) {
    const mode_t mode = found->st_mode;
    return (os_stat){.type = S_ISREG(mode)   ? OS_REGULAR
                             : S_ISDIR(mode) ? OS_FOLDER
                                             : OS_SPECIAL,
                     .size = (uint64_t)found->st_size,
                     .modified_ns = nanoseconds(found->st_mtim),
                     .changed_ns = nanoseconds(found->st_ctim),
                     .device = (uint64_t)found->st_dev,
                     .inode = found->st_ino,
                     .permissions = mode & 07777U,
                     .owner = found->st_uid,
                     .group = found->st_gid,
                     .links = found->st_nlink};
}

int posix_open(const char *path, int flags, uint32_t permissions, os_file *file) {
    do *file = open(path, flags | O_CLOEXEC | O_NOCTTY, permissions);
    while (*file < 0 && errno == EINTR);
    return posix_outcome(*file);
}

int os_file_open(const char *path, os_file *file) {
    const int cause = posix_open(path, O_RDONLY | O_NONBLOCK, 0, file);
    if (!cause) fcntl(*file, F_SETFL, 0);
    return cause;
}

int posix_keep_if_same(os_file file, os_file *again) {
    os_stat first = {0}, second = {0};
    int cause = os_file_stat(file, &first);
    if (!cause) cause = os_file_stat(*again, &second);
    if (!cause && first.device == second.device && first.inode == second.inode) return 0;
    close(*again);
    *again = OS_NO_FILE;
    return cause && cause != ENOENT ? cause : ESTALE;
}

int os_file_create(const char *path, os_creation how, uint32_t permissions, os_file *file) {
    if (how == OS_CREATE_UNNAMED) return variant_create_unnamed(path, permissions, file);
    return posix_open(path, O_RDWR | O_CREAT | (how == OS_CREATE_NEW ? O_EXCL : O_TRUNC), permissions, file);
}

int os_file_close(os_file file) {
    return file == OS_NO_FILE || close(file) == 0 || errno == EINTR ? 0 : errno;
}

int os_file_read_once(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done) {
    ssize_t got;
    do got = pread(file, buffer, smaller(size, MAX_AT_ONCE), (off_t)offset);
    while (got < 0 && errno == EINTR);
    *done = got < 0 ? 0 : (size_t)got;
    return got < 0 ? errno : 0;
}

int os_file_write(os_file file, const void *buffer, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        const ssize_t put =
            pwrite(file, (const char *)buffer + done, smaller(size - done, MAX_AT_ONCE), (off_t)(offset + done));
        if (put < 0 && errno == EINTR) continue;
        if (put <= 0) return put ? errno : ENOSPC;
        done += (size_t)put;
    }
    return 0;
}

int posix_sync(os_file file) {
    int cause;
    do cause = posix_outcome(fsync(file));
    while (cause == EINTR);
    return cause;
}

int os_file_set_permissions(os_file file, uint32_t permissions) {
    return posix_outcome(fchmod(file, (mode_t)permissions));
}

int os_path_rename(const char *from, const char *to) {
    return posix_outcome(rename(from, to));
}

int os_path_link(const char *from, const char *to) {
    return posix_outcome(link(from, to));
}

int os_path_symlink(const char *target, const char *path) {
    return posix_outcome(symlink(target, path));
}

int os_path_remove(const char *path) {
    return posix_outcome(remove(path));
}

int os_path_resolve(const char *path, char **absolute) {
    *absolute = realpath(path, NULL);
    return *absolute ? 0 : errno;
}

int os_folder_make(const char *path, uint32_t permissions) {
    int cause = posix_outcome(mkdir(path, (mode_t)permissions));
    const char *slash = strrchr(path, '/');
    if (cause == ENOENT && slash && slash != path) {
        char *parent = strndup(path, (size_t)(slash - path));
        cause = parent ? os_folder_make(parent, permissions) : ENOMEM;
        free(parent);
        if (!cause) cause = posix_outcome(mkdir(path, (mode_t)permissions));
    }
    if (!cause) return 0;
    os_stat facts = {0};
    const int unseen = os_path_stat(path, &facts);
    if (os_is_system_error(unseen)) return unseen;
    return !unseen && facts.type == OS_FOLDER ? 0 : cause;
}

int os_folder_sync(const char *path) {
    os_file folder;
    int cause = posix_open(path, O_RDONLY | O_DIRECTORY, 0, &folder);
    if (!cause) cause = os_file_sync(folder);
    os_file_close(folder);
    return cause == EINVAL || cause == EOPNOTSUPP || cause == ENOSYS || cause == EACCES ? 0 : cause;
}

static bool is_folder(DIR *folder, const struct dirent *entry) {
    if (entry->d_type != DT_LNK && entry->d_type != DT_UNKNOWN) return entry->d_type == DT_DIR;
    struct stat found;
    return fstatat(dirfd(folder), entry->d_name, &found, 0) == 0 && S_ISDIR(found.st_mode);
}

int os_folder_list(const char *path, text_list *names) {
    return os_folder_find(path, "", names);
}

int os_folder_find(const char *path, const char *start, text_list *names) {
    DIR *folder = opendir(path);
    if (!folder) return errno;
    int cause = 0;
    while (!cause) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        cause = errno;
        if (!entry) break;
        if (!text_starts_with(entry->d_name, start) || !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        char name[1100];
        text_print(name, sizeof name, "%s%s", entry->d_name, is_folder(folder, entry) ? "/" : "");
        cause = text_list_add(names, name, NULL) == TL_OK ? 0 : ENOMEM;
    }
    closedir(folder);
    return cause;
}
