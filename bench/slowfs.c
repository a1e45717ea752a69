/* Shows a folder as a network volume would. Every call waits one round trip, and a read then flows at one
 * stream's rate; all streams share one link, whose rate is the ceiling.
 *
 *     slowfs FOLDER MOUNTPOINT [ROUND_TRIP_MS=2] [STREAM_MB_S=200] [LINK_MB_S=1000] [TYPE=slowfs] [MAX_BACKGROUND]
 *
 * It runs until it is unmounted or gets SIGTERM. Pages are dropped at each open, so every run is cold, unless FOLDER
 * has a file `.keep-cache`. Read-ahead is the kernel's 128 KiB, as on NFS. Unlike NFS, FUSE passes on 12 reads of 1 MiB
 * at a time, unless MAX_BACKGROUND says otherwise.
 *
 * For tests, two files in FOLDER cause faults for as long as they exist: with
 * `.stall` nothing is answered, as on a hard mount without its server, and with `.flaky` one read in 16 fails.
 * With a third, `.bad-sector`, no file can be read at 2 MiB.
 *
 * Two more hold a number of seconds, which it then takes to fetch each file, once, while all other calls are answered.
 * With `.fetch-on-open` the file's opens wait for that, as on blobfuse2. With `.fetch-on-read` its reads do, as on FSx
 * for Lustre.
 *
 * It is read-only, unless FOLDER has a file `.writes` at the start. Files can then be made, and written from front to
 * back, as on Mountpoint for S3 with no flags: a sync ends the writing, and before it the file cannot be opened again.
 * Words in `.writes` allow more:
 *
 *     delete, overwrite   Mountpoint's --allow-delete and --allow-overwrite
 *     rename              a rename, and with `replace` also one over another file, which HDFS refuses
 *     ignore-resize       a resize succeeds and does nothing
 *     xattr-error         asking for an extended attribute gives EIO, as on rclone 1.60
 *     any-order           a resize, and writes anywhere
 *
 * While a file `.full` holds the name of another, writes to that one find no space. */
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/text.h"
#include "os/thread.h"

static int root;
static double round_trip = 2e-3, stream_rate = 200e6, link_rate = 1000e6, link_free_at;
static os_mutex link_lock;
static atomic_uint reads;
static unsigned max_background;
static char write_rules[128];

typedef struct fetch {
    ino_t inode;
    double done;
} fetch;

enum { MAX_FETCHES = 1024 };
static fetch fetches[MAX_FETCHES]; /* under `link_lock` */

static bool fault(const char *name) {
    return faccessat(root, name, F_OK, 0) == 0;
}

static void answer_at(double when) {
    os_sleep(when - os_now());
    while (fault(".stall")) os_sleep(0.02);
}

static char *text_in(const char *name, char *text, size_t capacity) {
    const int handle = openat(root, name, O_RDONLY | O_CLOEXEC);
    const ssize_t got = handle < 0 ? 0 : read(handle, text, capacity - 1);
    if (handle >= 0) close(handle);
    text[got > 0 ? got : 0] = '\0';
    return text;
}

static bool allows(const char *word) {
    return strstr(write_rules, word) != NULL;
}

/* Starts to fetch the file unless that has begun, and waits for the end. */
static void await_fetch(int handle, const char *setting) {
    char text[32];
    const double seconds = strtod(text_in(setting, text, sizeof text), NULL);
    struct stat facts;
    if (seconds <= 0 || fstat(handle, &facts)) return;
    os_lock(&link_lock);
    size_t i = 0;
    while (i < MAX_FETCHES - 1 && fetches[i].done && fetches[i].inode != facts.st_ino) i++;
    if (fetches[i].inode != facts.st_ino) fetches[i] = (fetch){facts.st_ino, os_now() + seconds};
    const double done = fetches[i].done;
    os_unlock(&link_lock);
    while (os_now() < done && fault(setting)) os_sleep(0.02);
}

static double arrival(size_t bytes) {
    const double first_byte = os_now() + round_trip;
    os_lock(&link_lock);
    const double by_link = link_free_at = fmax(link_free_at, first_byte) + (double)bytes / link_rate;
    os_unlock(&link_lock);
    return fmax(by_link, first_byte + (double)bytes / stream_rate);
}

static const char *relative(const char *path) {
    return path[1] ? path + 1 : ".";
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->hard_remove = true;
    if (max_background) connection->max_background = max_background;
    return NULL;
}

static int on_getattr(const char *path, struct stat *facts, struct fuse_file_info *file) {
    answer_at(os_now() + round_trip);
    return (path ? fstatat(root, relative(path), facts, 0) : fstat((int)file->fh, facts)) ? -errno : 0;
}

static int on_statfs(const char *path, struct statvfs *facts) {
    (void)path;
    answer_at(os_now() + round_trip);
    return fstatvfs(root, facts) ? -errno : 0;
}

static int on_readdir(const char *path, void *out, fuse_fill_dir_t fill, off_t offset, struct fuse_file_info *file,
                      enum fuse_readdir_flags flags) {
    (void)offset, (void)file, (void)flags;
    DIR *folder = fdopendir(openat(root, relative(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder) return -errno;
    for (const struct dirent *entry; (entry = readdir(folder));) fill(out, entry->d_name, NULL, 0, 0);
    closedir(folder);
    return 0;
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file) {
    answer_at(os_now() + round_trip);
    const int handle =
        openat(root, relative(path), (file->flags & (O_CREAT | O_EXCL | O_TRUNC)) | O_RDWR | O_CLOEXEC, mode);
    if (handle < 0) return -errno;
    if (!allows("any-order")) flock(handle, LOCK_EX | LOCK_NB); /* held while it is being written */
    file->fh = (uint64_t)handle;
    file->direct_io = true;
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *file) {
    if ((file->flags & O_ACCMODE) != O_RDONLY)
        return allows(file->flags & O_TRUNC ? "overwrite" : "any-order") ? on_create(path, 0, file) : -EPERM;
    answer_at(os_now() + round_trip);
    const int handle = openat(root, relative(path), O_RDONLY | O_CLOEXEC);
    if (handle < 0) return -errno;
    if (*write_rules && flock(handle, LOCK_SH | LOCK_NB)) return close(handle), -EPERM;
    file->fh = (uint64_t)handle;
    file->keep_cache = fault(".keep-cache");
    await_fetch(handle, ".fetch-on-open");
    return 0;
}

static int on_read(const char *path, char *out, size_t size, off_t offset, struct fuse_file_info *file) {
    (void)path;
    if (fault(".flaky") && ++reads % 16 == 0) return -EIO;
    if (fault(".bad-sector") && offset <= 2 << 20 && offset + (off_t)size > 2 << 20) return -EIO;
    await_fetch((int)file->fh, ".fetch-on-read");
    const double done = arrival(size);
    const ssize_t got = pread((int)file->fh, out, size, offset);
    if (got < 0) return -errno;
    answer_at(done);
    return (int)got;
}

static int on_write(const char *path, const char *bytes, size_t size, off_t offset, struct fuse_file_info *file) {
    char full[256];
    if (path && !strcmp(text_in(".full", full, sizeof full), relative(path))) return -ENOSPC;
    if (!allows("any-order") && offset != lseek((int)file->fh, 0, SEEK_END)) return -EINVAL;
    answer_at(arrival(size));
    const ssize_t put = pwrite((int)file->fh, bytes, size, offset);
    return put < 0 ? -errno : (int)put;
}

static int on_fsync(const char *path, int data_only, struct fuse_file_info *file) {
    (void)data_only;
    const int reader = path && !allows("any-order") ? openat(root, relative(path), O_RDONLY | O_CLOEXEC) : -1;
    if (reader < 0) return 0;
    dup3(reader, (int)file->fh, O_CLOEXEC);
    return close(reader);
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *file) {
    (void)path;
    if (allows("ignore-resize")) return 0;
    return !allows("any-order") || !file ? -EPERM : ftruncate((int)file->fh, size) ? -errno : 0;
}

static int on_getxattr(const char *path, const char *name, char *out, size_t size) { /* NOLINT: libfuse's type */
    (void)path, (void)name, (void)out, (void)size;
    return allows("xattr-error") ? -EIO : -ENOSYS;
}

static int on_unlink(const char *path) {
    return !allows("delete") ? -EPERM : unlinkat(root, relative(path), 0) ? -errno : 0;
}

static int on_rename(const char *from, const char *to, unsigned flags) {
    if (!allows("rename") || flags) return -ENOSYS;
    if (!allows("replace") && fault(relative(to))) return -EIO;
    return renameat(root, relative(from), root, relative(to)) ? -errno : 0;
}

static int on_release(const char *path, struct fuse_file_info *file) {
    (void)path;
    return close((int)file->fh);
}

int main(int count, char **words) {
    root = count > 2 ? open(words[1], O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (root < 0) {
        (void)fputs(
            "usage: slowfs FOLDER MOUNTPOINT [ROUND_TRIP_MS] [STREAM_MB_S] [LINK_MB_S] [TYPE] [MAX_BACKGROUND]\n",
            stderr);
        return 2;
    }
    if (count > 3) round_trip = strtod(words[3], NULL) * 1e-3;
    if (count > 4) stream_rate = strtod(words[4], NULL) * 1e6;
    if (count > 5) link_rate = strtod(words[5], NULL) * 1e6;
    if (count > 7) max_background = (unsigned)strtoul(words[7], NULL, 10);
    os_mutex_init(&link_lock);
    if (fault(".writes")) text_append(text_in(".writes", write_rules, sizeof write_rules), sizeof write_rules, " new");

    static const struct fuse_operations operations = {.init = on_init,
                                                      .getattr = on_getattr,
                                                      .statfs = on_statfs,
                                                      .readdir = on_readdir,
                                                      .open = on_open,
                                                      .read = on_read,
                                                      .create = on_create,
                                                      .write = on_write,
                                                      .fsync = on_fsync,
                                                      .truncate = on_truncate,
                                                      .getxattr = on_getxattr,
                                                      .unlink = on_unlink,
                                                      .rename = on_rename,
                                                      .release = on_release};
    char options[128];
    text_print(options, sizeof options, "-o%s,max_threads=128,subtype=%s", *write_rules ? "rw" : "ro",
               count > 6 ? words[6] : "slowfs");
    char *arguments[] = {words[0], words[2], "-f", options};
    return fuse_main(4, arguments, &operations, NULL);
}
