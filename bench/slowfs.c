/* Shows a folder, read-only, as a network volume would. Every call waits one round trip, and a read then flows at one
 * stream's rate; all streams share one link, whose rate is the ceiling.
 *
 *     slowfs FOLDER MOUNTPOINT [ROUND_TRIP_MS=2] [STREAM_MB_S=200] [LINK_MB_S=1000] [TYPE=slowfs] [MAX_BACKGROUND]
 *
 * It runs until it is unmounted or gets SIGTERM. Pages are dropped at each open, so every run is cold. Read-ahead is
 * the kernel's 128 KiB, as on NFS. Unlike NFS, FUSE passes on 12 reads of 1 MiB at a time, unless MAX_BACKGROUND
 * says otherwise.
 *
 * For tests, two files in FOLDER cause faults for as long as they exist: with
 * `.stall` nothing is answered, as on a hard mount without its server, and with `.flaky` one read in 16 fails. */
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "os/thread.h"

static int root;
static double round_trip = 2e-3, stream_rate = 200e6, link_rate = 1000e6, link_free_at;
static os_mutex link_lock;
static atomic_uint reads;
static unsigned max_background;

static bool fault(const char *name) {
    return faccessat(root, name, F_OK, 0) == 0;
}

static void answer_at(double when) {
    os_sleep(when - os_now());
    while (fault(".stall")) os_sleep(0.02);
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
    (void)config;
    if (max_background) connection->max_background = max_background;
    return NULL;
}

static int on_getattr(const char *path, struct stat *facts, struct fuse_file_info *file) {
    (void)file;
    answer_at(os_now() + round_trip);
    return fstatat(root, relative(path), facts, 0) ? -errno : 0;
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

static int on_open(const char *path, struct fuse_file_info *file) {
    answer_at(os_now() + round_trip);
    const int handle = openat(root, relative(path), O_RDONLY | O_CLOEXEC);
    file->fh = (uint64_t)handle;
    return handle < 0 ? -errno : 0;
}

static int on_read(const char *path, char *out, size_t size, off_t offset, struct fuse_file_info *file) {
    (void)path;
    if (fault(".flaky") && ++reads % 16 == 0) return -EIO;
    const double done = arrival(size);
    const ssize_t got = pread((int)file->fh, out, size, offset);
    if (got < 0) return -errno;
    answer_at(done);
    return (int)got;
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

    static const struct fuse_operations operations = {.init = on_init,
                                                      .getattr = on_getattr,
                                                      .readdir = on_readdir,
                                                      .open = on_open,
                                                      .read = on_read,
                                                      .release = on_release};
    char options[128];
    text_print(options, sizeof options, "-oro,max_threads=128,subtype=%s", count > 6 ? words[6] : "slowfs");
    char *arguments[] = {words[0], words[2], "-f", options};
    return fuse_main(4, arguments, &operations, NULL);
}
