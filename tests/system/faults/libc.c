/* Each function of glibc's that can fail, with the causes that it has in real life. faults.cmake reads the names. */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "os/system.h"
#include "support/support.h"
#include "system/faults/inject.h"

enum { NFS_MAGIC = 0x6969, SECTOR = 4096 };

holdings held;
static bool on_network;

void pretend_network_volume(void) {
    on_network = true;
}

#define UNWRAP(...) __VA_ARGS__

/* A function that returns -1 when it fails, and has then done nothing. */
#define FALLIBLE(type, name, parameters, arguments, ...)                                                               \
    WRAP(type, name, UNWRAP parameters) {                                                                              \
        return FAULT(#name, __VA_ARGS__) ? -1 : __real_##name arguments;                                               \
    }

static void *taken(void *memory) {
    held.allocations += memory != NULL;
    return memory;
}

WRAP(void *, malloc, size_t size) {
    return FAULT("malloc", ENOMEM) ? NULL : taken(__real_malloc(size));
}

WRAP(void *, calloc, size_t count, size_t size) {
    return FAULT("calloc", ENOMEM) ? NULL : taken(__real_calloc(count, size));
}

WRAP(void *, realloc, void *old, size_t size) {
    if (FAULT("realloc", ENOMEM)) return NULL;
    return old ? __real_realloc(old, size) : taken(__real_realloc(NULL, size));
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size) {
    return FAULT("aligned_alloc", ENOMEM) ? NULL : taken(__real_aligned_alloc(alignment, size));
}

WRAP(char *, strndup, const char *text, size_t size) {
    return FAULT("strndup", ENOMEM) ? NULL : taken(__real_strndup(text, size));
}

WRAP(char *, realpath, const char *path, char *out) {
    if (FAULT("realpath", ENOMEM, EIO)) return NULL;
    return out ? __real_realpath(path, out) : taken(__real_realpath(path, NULL));
}

WRAP(void, free, void *memory) {
    held.allocations -= memory != NULL;
    __real_free(memory);
}

static ssize_t read_line(char **line, size_t *capacity, int end, FILE *from);

WRAP(ssize_t, getline, char **line, size_t *capacity, FILE *from) {
    return FAULT("getline", ENOMEM) ? -1 : read_line(line, capacity, '\n', from);
}

/* An optimised build calls this for getline. */
WRAP(ssize_t, __getdelim, char **line, size_t *capacity, int end, FILE *from) {
    return FAULT("getline", ENOMEM) ? -1 : read_line(line, capacity, end, from);
}

static ssize_t read_line(char **line, size_t *capacity, int end, FILE *from) {
    const bool had_none = !*line;
    const ssize_t length = __real___getdelim(line, capacity, end, from);
    if (had_none) taken(*line);
    return length;
}

WRAP(void *, mmap64, void *at, size_t size, int access, int flags, int file, off_t offset) {
    void *mapped = FAULT("mmap", ENOMEM) ? MAP_FAILED : __real_mmap64(at, size, access, flags, file, offset);
    if (mapped != MAP_FAILED) held.mapped_bytes += (long)round_up(size, os_page_size());
    return mapped;
}

WRAP(int, munmap, void *at, size_t size) {
    held.mapped_bytes -= (long)round_up(size, os_page_size());
    return __real_munmap(at, size);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
    const int cause = FAULT("pthread_create", EAGAIN) ? EAGAIN : __real_pthread_create(thread, how, run, argument);
    held.threads += !cause;
    return cause;
}

WRAP(int, pthread_join, pthread_t thread, void **result) {
    held.threads--;
    return __real_pthread_join(thread, result);
}

WRAP(int, pthread_detach, pthread_t thread) {
    held.threads--;
    return __real_pthread_detach(thread);
}

WRAP(int, posix_spawnp, pid_t *child, const char *name, const posix_spawn_file_actions_t *files,
     const posix_spawnattr_t *how, char *const *arguments, char *const *variables) {
    const int cause = FAULT("posix_spawnp", EAGAIN, ENOMEM);
    return cause ? cause : __real_posix_spawnp(child, name, files, how, arguments, variables);
}

WRAP(pid_t, waitpid, pid_t child, int *how, int flags) {
    return !(flags & WNOHANG) && FAULT("waitpid", EINTR) ? -1 : __real_waitpid(child, how, flags);
}

/* Pauses between retries would take most of the sweep's time. */
WRAP(int, nanosleep, const struct timespec *time, struct timespec *left) {
    const struct timespec longest = {.tv_nsec = 1000000};
    return __real_nanosleep(time->tv_sec || time->tv_nsec > longest.tv_nsec ? &longest : time, left);
}

WRAP(int, open64, const char *path, int flags, ...) {
    const bool unnamed = (flags & O_TMPFILE) == O_TMPFILE, creates = unnamed || flags & O_CREAT;
    va_list rest;
    va_start(rest, flags);
    const mode_t permissions = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (FAULT("open", EMFILE, EIO, EINTR, creates ? ENOSPC : 0)) return -1;
    if (!unnamed || !on_network) return __real_open64(path, flags, permissions);
    errno = EOPNOTSUPP;
    return -1;
}

/* Linux releases the descriptor even when it reports a failure, which is that of an earlier write. */
WRAP(int, close, int file) {
    const bool written = (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDWR;
    const int result = __real_close(file);
    return written && FAULT("close", ENOSPC, EINTR) ? -1 : result;
}

WRAP(int, fcntl64, int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    const void *argument = va_arg(rest, void *);
    va_end(rest);
    if (command == F_DUPFD_CLOEXEC && FAULT("dup", EMFILE)) return -1;
    if ((command == F_OFD_SETLK || command == F_OFD_GETLK) && FAULT("lock", ENOLCK)) return -1;
    return __real_fcntl64(file, command, argument);
}

/* Direct I/O stops only at the end of a sector. */
static size_t part_of(int file, size_t size) {
    const size_t half = (size + 1) / 2;
    return fcntl(file, F_GETFL) & O_DIRECT ? smaller(size, round_up(half, SECTOR)) : half;
}

WRAP(ssize_t, read, int file, void *out, size_t size) {
    const int cause = FAULT("read", EIO, EINTR, SHORT);
    return cause > 0 ? -1 : __real_read(file, out, cause ? part_of(file, size) : size);
}

WRAP(ssize_t, pread64, int file, void *out, size_t size, off_t offset) {
    const int cause = FAULT("pread", EIO, EINTR, SHORT);
    return cause > 0 ? -1 : __real_pread64(file, out, cause ? part_of(file, size) : size, offset);
}

/* One that fails may have written a part. */
WRAP(ssize_t, pwrite64, int file, const void *bytes, size_t size, off_t offset) {
    const int cause = FAULT("pwrite", ENOSPC, EIO, EINTR, SHORT);
    const ssize_t done = __real_pwrite64(file, bytes, cause ? part_of(file, size) : size, offset);
    return cause > 0 ? -1 : done;
}

/* No power is cut here, so the disk is spared. */
WRAP(int, fsync, int file) {
    (void)file;
    return FAULT("fsync", EIO, ENOSPC, EINTR) ? -1 : 0;
}

/* After a failure the library asks the mount table, which would give the pretence away. */
WRAP(int, fstatfs64, int file, struct statfs *found) {
    if ((!on_network && FAULT("fstatfs", EIO)) || __real_fstatfs64(file, found) != 0) return -1;
    if (on_network) found->f_type = NFS_MAGIC;
    return 0;
}

WRAP(DIR *, opendir, const char *path) {
    return FAULT("opendir", EMFILE, ENOMEM, EIO) ? NULL : __real_opendir(path);
}

WRAP(struct dirent *, readdir64, DIR *folder) {
    return FAULT("readdir", EIO) ? NULL : __real_readdir64(folder);
}

WRAP(char *, getcwd, char *out, size_t size) {
    return FAULT("getcwd", ENOENT) ? NULL : __real_getcwd(out, size);
}

WRAP(FILE *, fopen64, const char *path, const char *mode) {
    return FAULT("fopen", EMFILE, ENOMEM) ? NULL : __real_fopen64(path, mode);
}

WRAP(char *, fgets, char *line, int size, FILE *from) {
    return FAULT("fgets", ENOMEM) ? NULL : __real_fgets(line, size, from);
}

/* clang-format off */
FALLIBLE(long, syscall, (long call, long a, long b, long c, long d), (call, a, b, c, d), ENOSYS)
FALLIBLE(int, statx, (int in, const char *path, int flags, unsigned wanted, struct statx *found),
         (in, path, flags, wanted, found), EIO, ENOSYS)
FALLIBLE(int, ioctl, (int file, unsigned long request, void *argument), (file, request, argument), EIO, EINTR, ENOSYS)
FALLIBLE(off_t, lseek64, (int file, off_t offset, int whence), (file, offset, whence), EIO, ENOSYS)
FALLIBLE(int, fstat64, (int file, struct stat *found), (file, found), EIO)
FALLIBLE(int, lstat64, (const char *path, struct stat *found), (path, found), EIO)
FALLIBLE(int, fstatat64, (int in, const char *path, struct stat *found, int flags), (in, path, found, flags), EIO)
FALLIBLE(int, statvfs64, (const char *path, struct statvfs *found), (path, found), EIO)
FALLIBLE(int, access, (const char *path, int mode), (path, mode), EACCES)
FALLIBLE(ssize_t, readlink, (const char *path, char *out, size_t size), (path, out, size), EACCES)
FALLIBLE(ssize_t, write, (int file, const void *bytes, size_t size), (file, bytes, size), EINTR)
FALLIBLE(ssize_t, preadv64v2, (int file, const struct iovec *into, int count, off_t offset, int flags),
         (file, into, count, offset, flags), EIO, ENOSYS)
FALLIBLE(int, fallocate64, (int file, int mode, off_t offset, off_t size), (file, mode, offset, size),
         ENOSPC, EIO, EINTR, ENOSYS)
FALLIBLE(int, ftruncate64, (int file, off_t size), (file, size), ENOSPC, EIO, EINTR)
FALLIBLE(int, mkdir, (const char *path, mode_t mode), (path, mode), ENOSPC, EIO)
FALLIBLE(int, rename, (const char *from, const char *to), (from, to), ENOSPC, EIO)
FALLIBLE(int, link, (const char *from, const char *to), (from, to), ENOSPC, EIO)
FALLIBLE(int, symlink, (const char *target, const char *path), (target, path), ENOSPC, EIO)
FALLIBLE(int, linkat, (int in, const char *from, int into, const char *to, int flags), (in, from, into, to, flags),
         ENOSPC, EIO)
FALLIBLE(int, remove, (const char *path), (path), EIO)
FALLIBLE(int, chmod, (const char *path, mode_t mode), (path, mode), EIO)
FALLIBLE(int, fchmod, (int file, mode_t mode), (file, mode), EIO)
FALLIBLE(int, stat64, (const char *path, struct stat *found), (path, found), EIO)
FALLIBLE(int, statfs64, (const char *path, struct statfs *found), (path, found), EIO)
FALLIBLE(int, fchown, (int file, uid_t owner, gid_t group), (file, owner, group), EDQUOT)
FALLIBLE(ssize_t, getxattr, (const char *path, const char *name, void *out, size_t size), (path, name, out, size), EIO)
FALLIBLE(ssize_t, fgetxattr, (int file, const char *name, void *out, size_t size), (file, name, out, size), EIO)
FALLIBLE(int, fsetxattr, (int file, const char *name, const void *value, size_t size, int flags),
         (file, name, value, size, flags), ENOSPC)
FALLIBLE(int, fremovexattr, (int file, const char *name), (file, name), EIO)
FALLIBLE(int, utimensat, (int in, const char *path, const struct timespec *times, int flags),
         (in, path, times, flags), EIO)
FALLIBLE(int, pipe, (int *ends), (ends), EMFILE)
FALLIBLE(int, pipe2, (int *ends, int flags), (ends, flags), EMFILE)
FALLIBLE(int, poll, (struct pollfd *files, nfds_t count, int wait), (files, count, wait), EINTR)
FALLIBLE(int, madvise, (void *at, size_t size, int advice), (at, size, advice), ENOMEM)
FALLIBLE(int, mincore, (void *at, size_t size, unsigned char *resident), (at, size, resident), ENOMEM)
FALLIBLE(ssize_t, getrandom, (void *out, size_t size, unsigned flags), (out, size, flags), ENOSYS)
FALLIBLE(int, sched_getaffinity, (pid_t of, size_t size, cpu_set_t *set), (of, size, set), ENOSYS)
/* clang-format on */
