/* Files and folders. Any of these calls can block forever on a dead mount.
 *
 * They return 0 or an errno value, since their callers act on the exact cause; os_file_error makes it a message. */
#pragma once

#include <errno.h>

#include "base/text.h"

#ifdef _WIN32
typedef intptr_t os_file;
enum { ESTALE = 200, EDQUOT, EHOSTDOWN }; /* which its C library lacks */
#else
typedef int os_file;
#endif
#define OS_NO_FILE (-1)

/* Like strerror. */
const char *os_strerror(int cause);

/* "cannot VERB PATH: the cause", with the fitting code. */
tl_status os_file_error(tl_error *error, int cause, const char *verb, const char *path);

/* Whether a call failed from an I/O error or a lack of resources. That does not show that a file or feature is missing,
 * and the caller must not act as if it did. */
bool os_is_system_error(int cause);

typedef enum os_file_type { OS_REGULAR, OS_FOLDER, OS_SPECIAL } os_file_type;

typedef struct os_stat {
    os_file_type type;
    uint64_t size;
    int64_t modified_ns, changed_ns; /* mtime, ctime */
    uint64_t device, inode;
    uint32_t direct_alignment; /* what direct reads need; 0 if the system does not say */
    uint32_t permissions, owner, group;
    uint64_t links;
} os_stat;

int os_path_stat(const char *path, os_stat *facts); /* follows links */
int os_file_stat(os_file file, os_stat *facts);

/* Opens for reading, and does not wait if it is a pipe. */
int os_file_open(const char *path, os_file *file);

/* Opens the file that `file` has open once more, even if `path` now names another or none; ESTALE if it cannot. */
int os_file_reopen(os_file file, const char *path, bool direct, bool writable, os_file *again);

typedef enum os_creation {
    OS_CREATE_NEW,     /* EEXIST if the path is taken */
    OS_CREATE_REPLACE, /* empties what is there */
    OS_CREATE_UNNAMED, /* `path` is a folder; the file vanishes unless os_file_link names it. EOPNOTSUPP if it cannot */
} os_creation;

/* Opens for reading and writing. The umask applies to `permissions`. */
int os_file_create(const char *path, os_creation how, uint32_t permissions, os_file *file);

/* A file without a name on the disk of the temporary folder, if that has room for twice `size`. */
int os_file_create_scratch(uint64_t size, os_file *file);

/* The absolute path, without links, by which `path` led to this file. The caller frees it. */
int os_file_path(os_file file, const char *path, char **absolute);
int os_file_close(os_file file); /* accepts OS_NO_FILE */

/* Reads until `size` bytes or the end of the file; `done` is set on failure too. */
int os_file_read(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done);

/* One request to a file opened for direct reads, where a short result cannot be continued from any offset. */
int os_file_read_once(os_file file, void *buffer, size_t size, uint64_t offset, size_t *done);
int os_file_write(os_file file, const void *buffer, size_t size, uint64_t offset);

/* Sets the size, and claims the space where the file system can. */
int os_file_reserve(os_file file, uint64_t size);
int os_file_sync(os_file file);
void os_file_start_writeback(os_file file); /* so that a later sync is short; only Linux can */
int os_file_set_permissions(os_file file, uint32_t permissions);
int os_file_link(os_file file, const char *path);

int os_path_rename(const char *from, const char *to);
int os_path_link(const char *from, const char *to);
int os_path_symlink(const char *target, const char *path); /* EOPNOTSUPP on Windows, where few users may */
int os_path_remove(const char *path);
int os_path_resolve(const char *path, char **absolute);     /* without links; the caller frees it */
int os_folder_make(const char *path, uint32_t permissions); /* with its parents; fine if it exists */
int os_folder_sync(const char *path);

/* Adds the names in a folder, in no order; those of folders, and of links to folders, end in '/'. */
int os_folder_list(const char *path, text_list *names);

/* The same for the names that start so. It follows no other link, which might lead into a dead mount. */
int os_folder_find(const char *path, const char *start, text_list *names);

typedef enum os_mount_kind {
    OS_MOUNT_DISK,
    OS_MOUNT_RAM,     /* tmpfs, ramfs */
    OS_MOUNT_NETWORK, /* also FUSE, whose server can hang like any other */
    OS_MOUNT_BUCKET,  /* an object store shown as files */
} os_mount_kind;

typedef struct os_mount {
    os_mount_kind kind;
    char type[32];       /* "ext4", "fuse.sshfs" */
    char point[256];     /* this and `source` are known for network and bucket mounts, or when asked for in full */
    char source[256];    /* "server:/export" */
    bool large_folios;   /* its page cache has them, on a recent kernel */
    bool layered;        /* overlayfs */
    bool lasting_inodes; /* a file has the same number on every host and after every mount */
    int error;           /* 0, or the errno value that left this incomplete */
} os_mount;

void os_file_mount(os_file file, bool in_full, os_mount *mount);

/* Changes when something is mounted or unmounted. It asks no volume, so a dead one cannot hold it up. */
uint64_t os_mount_table_checksum(void);

/* What a FUSE mount is, going by its type and source. */
os_mount_kind os_fuse_kind(const char *type, const char *source);

/* Ways to query the page cache. Each fails or misreports on some file system. */
typedef enum os_cache_probe { OS_PROBE_NONE, OS_PROBE_COUNT, OS_PROBE_MAP, OS_PROBE_PEEK } os_cache_probe;

/* The best one that is accurate for this file. */
os_cache_probe os_cache_probe_for(os_file file, const os_mount *mount);

/* The fraction of a range that is in the page cache; negative if unknown. */
double os_file_cached(os_file file, os_cache_probe probe, uint64_t offset, uint64_t size);

/* A one-shot inotify watch that ends when a local file is written, or closed by a writer. Returns the same number until
 * then, and another afterwards; negative if unsupported. `watcher` starts as OS_NO_FILE, and is closed as a file. */
int os_file_watch_writes(os_file *watcher, os_file file);

/* POSIX_FADV_SEQUENTIAL, which doubles the kernel's read-ahead. */
void os_file_advise_sequential(os_file file);

/* Drops a range's clean pages from the page cache. A size of 0 means to the end. */
void os_file_drop_cached(os_file file, uint64_t offset, uint64_t size);
