/* The interface to all storage: byte ranges of local files, network mounts and URLs. A call that takes a cancel_token
 * can block forever on a dead mount, so only the engine's workers make such calls. */
#pragma once

#include <stdatomic.h>

#include <tensorlift/engine.h>

#include "base/hash.h"
#include "base/text.h"
#include "os/mapping.h"
#include "storage/cancel.h"

/* Per-engine state: settings, connections and cuFile handles. */
typedef struct storage storage;

typedef enum volume_kind {
    VOLUME_RAM,        /* tmpfs or host memory: CPU-bound */
    VOLUME_DISK,       /* local; never hangs */
    VOLUME_NETWORK,    /* a mount with random access; can hang */
    VOLUME_OBJECT,     /* an object store or bucket mount: requests have high latency */
    VOLUME_SEQUENTIAL, /* front to back only, one request at a time */
} volume_kind;

static inline bool volume_is_remote(volume_kind kind) {
    return kind >= VOLUME_NETWORK;
}

/* Whether a server was down or unreachable, as opposed to refusing the request. */
static inline bool storage_is_unreachable(tl_status failure) {
    return failure == TL_ERROR_IO || failure == TL_ERROR_TIMEOUT;
}

typedef struct storage_ops storage_ops;

/* See descriptors.h. */
typedef struct descriptor_use {
    struct descriptor_budget *budget; /* NULL for a file that is never suspended */
    unsigned descriptors, holders;
    enum { DESCRIPTORS_OPEN, DESCRIPTORS_CHANGING, DESCRIPTORS_SUSPENDED } state;
} descriptor_use;

/* One version of an open file. It is the first member of each back end's struct, and constant once opened. */
typedef struct storage_file {
    const storage_ops *ops;
    atomic_uint references;
    char *name;          /* for messages: a path, or a URL without its secrets */
    char *identity;      /* location and version, equal across processes; NULL if unversioned */
    published_hash hash; /* of the whole file, as published by its server */
    char git_id[41];     /* what the hub names a file that git itself holds; unchecked, or "" */
    uint64_t size;
    uint32_t alignment; /* a power of two up to STORAGE_MAX_ALIGNMENT: see storage_io.buffer */
    volume_kind kind;
    char volume[128];             /* its mount or host, which has one I/O queue */
    bool has_modes;               /* it is a file on a mount, so storage_io.mode applies */
    bool fills_by_mapping;        /* cold buffered reads can fill the page cache with huge folios */
    uint8_t *memory;              /* its bytes, if it is host memory shown as a file */
    struct device_buffer *pinned; /* `memory` as a pinned buffer, if it is one; opaque outside the engine */
    _Atomic uint64_t written;     /* bytes, by storage_write */
    bool weak_identity;           /* other contents can have the same identity, as with date-and-size ETags */
    struct hash_check *check;
    const struct frame_table *frames; /* if it shows another file's decoded bytes (framed.h); else NULL */
    descriptor_use use;
} storage_file;

enum { STORAGE_MAX_ALIGNMENT = 256 << 10 };

static inline bool io_is_on_device(tl_io mode) {
    return mode == TL_IO_GDS || mode == TL_IO_CUFILE;
}

/* A staging buffer in a GPU's memory. */
typedef struct storage_gpu_buffer {
    uint8_t *bytes;
    size_t size;

    /* Copies a little of it to the host. */
    tl_status (*fetch)(void *context, size_t at, size_t size, void *out, tl_error *error);
    void *context;

    bool offered, registered; /* with cuFile: tried, succeeded. Initially false */
} storage_gpu_buffer;

/* Call it before the buffer is freed, with its device current. */
void storage_deregister_gpu_buffer(storage_gpu_buffer *buffer);

/* One read or write. */
typedef struct storage_io {
    uint64_t offset; /* the range lies within the file */
    size_t size;

    /* Points at the byte for `offset`, inside a staging buffer and with the same remainder modulo the file's alignment.
     * A read may therefore extend to aligned offsets on both sides. */
    uint8_t *buffer;

    /* Zero-copy: `buffer` is the caller's memory, so touch nothing outside the range and never wait for a network. On
     * TL_ERROR_UNSUPPORTED the engine retries with a staging buffer. */
    bool in_place;

    /* TL_IO_BUFFERED or TL_IO_DIRECT; or TL_IO_GDS or TL_IO_CUFILE, when `buffer` is on a device that is current on
     * this thread. TL_ERROR_UNSUPPORTED if the file refuses the mode. Files without modes ignore it. */
    tl_io mode;
    storage_gpu_buffer *gpu_buffer; /* in the last two modes, the one that `buffer` points into */

    /* A run is a series of forward reads, possibly with gaps, up to `run_end` (0 for a single read). The back end may
     * keep a connection or handle in `cursor` between them, until storage_end_run. */
    uint64_t run_end;
    void *cursor;

    bool drop_cache; /* evict the range from the page cache after reading it */
    bool fill_huge;  /* a cold buffered read that should leave huge folios in the page cache */
    bool discard;    /* only the page cache wants the bytes, so `buffer` may be left alone */

    cancel_token *cancel;

    /* For the stats. The engine fills these for files with modes, and a back end may overwrite them. These strings must
     * live as long as the file. */
    const char *path, *reason;
    const char *warning; /* for the user, from a read that succeeded */
} storage_io;

/* Must be thread-safe. Only `read` and `close` are required. */
struct storage_ops {
    /* Reads the whole range, from the version that was opened; TL_ERROR_CHANGED if that is gone. */
    tl_status (*read)(storage_file *file, storage_io *io, tl_error *error);
    tl_status (*write)(storage_file *file, storage_io *io, tl_error *error);
    void (*end_run)(storage_file *file, void *cursor);

    /* The fraction of a range that is in the page cache or the local copy; negative if unknown. Never blocks. */
    double (*cached_fraction)(storage_file *file, uint64_t offset, uint64_t size);

    /* Maps a range of a local file for DMA. Only a later `read` shows that the bytes were the opened version's. */
    tl_status (*map)(storage_file *file, uint64_t offset, size_t size, os_mapping *mapping, tl_error *error);

    /* Whether the file supports TL_IO_GDS or TL_IO_CUFILE; TL_ERROR_UNSUPPORTED says why not. The result is cached. */
    tl_status (*supports)(storage_file *file, tl_io mode, tl_error *error);

    /* Told whether the whole file matched `hash`. */
    void (*checked)(storage_file *file, bool valid);

    /* See descriptors.h. `suspend` closes the descriptors, unless they could not be reopened. */
    bool (*suspend)(storage_file *file);
    tl_status (*resume)(storage_file *file, cancel_token *cancel, tl_error *error);

    /* Frees the back end's struct, but not `name` or `identity`. */
    void (*close)(storage_file *file);
};

/* A location is a path or a URL. `settings` has every default filled in, and outlives the storage. */
tl_status storage_create(const tl_engine_options *settings, storage **created, tl_error *error);

/* Stops background work. Call storage_destroy after the last file has closed. */
void storage_stop(storage *self);
void storage_destroy(storage *self);

/* Whether no mount that can hang lies on the way to a location, through any links. It never blocks on one itself. */
bool storage_is_local(storage *self, const char *location);

/* The same, and opening it looks at nothing remote: as a folder's links can be, or what is tried for a missing file. */
bool storage_opens_locally(storage *self, const char *location);

/* Tells a file from a folder, and pins a hub branch to its commit. Use `resolved` from then on, and free it. */
tl_status storage_resolve(storage *self, const char *location, cancel_token *cancel, char **resolved, bool *is_folder,
                          tl_error *error);

/* Adds the names in a folder, in no order; those of folders end in '/'. TL_ERROR_UNSUPPORTED on plain HTTP. */
tl_status storage_list(storage *self, const char *folder, cancel_token *cancel, text_list *names, tl_error *error);

/* The length of a URL's "scheme://", or 0 for a path. */
size_t storage_scheme_length(const char *location);

/* String operations, with no I/O. The caller frees each result, which is NULL if out of memory. */
char *storage_join(const char *folder, const char *relative); /* `relative` is plain text, and may hold '/' */
char *storage_parent(const char *location);
char *storage_sibling(const char *location, const char *name);
char *storage_base_name(const char *location);    /* as plain text */
size_t storage_name_offset(const char *location); /* where that starts */
char *storage_display(const char *location);      /* without its secrets */

/* Opens a file for reading. Reads are checked against its published hash, if any. `cache` is the folder for local
 * copies of remote files, "" for none, or NULL for the default: only the hub's files are kept, in its own cache. */
tl_status storage_open(storage *self, const char *location, const char *cache, cancel_token *cancel,
                       storage_file **file, tl_error *error);

typedef struct path_info {
    int missing; /* 0, or the errno value that says why there is no file; the rest is then zero */
    bool is_regular;
    uint32_t permissions;
    uint64_t size;
} path_info;

/* For a local path. A missing or forbidden file is not an error; an I/O error is. Can block. */
tl_status storage_stat(const char *path, path_info *info, tl_error *error);

/* Reads up to `max` bytes of a local file; free them even on failure. Returns 0 or an errno value, which is EISDIR for
 * anything but a regular file. Can block. */
int storage_read_start(const char *path, size_t max, uint8_t **bytes, size_t *size, uint64_t *file_size);

/* Whether `path` is a file on a mount whose server answers right now. It can block forever. */
bool storage_mount_responds(const char *path, uint64_t *size);

/* For a long-lived local file: watches it with inotify, so that chmod or rename is never mistaken for a write. */
void storage_track_writes(storage_file *file);

/* Lists a sparse or preallocated file's holes. Only an uncached file on a disk or mount has any. Free the list even on
 * failure. Can block. */
struct os_hole_list;
tl_status storage_holes(storage_file *file, struct os_hole_list *holes, tl_error *error);

/* Whether it is being hashed front to back, so that reads should stay near each other. */
bool storage_wants_order(const storage_file *file);

/* Wraps host memory as a file. */
tl_status storage_open_memory(void *bytes, uint64_t size, storage_file **file, tl_error *error);

/* The same for memory that `release` frees when the file closes. If this fails, it is still the caller's. */
tl_status storage_own_memory(void *bytes, uint64_t size, void (*release)(void *context), void *context,
                             storage_file **file, tl_error *error);

storage_file *storage_retain(storage_file *file);

/* Accepts NULL. Closing can block on a dead mount: outside a worker, use engine_release_file. */
void storage_release(storage_file *file);

tl_status storage_read(storage_file *file, storage_io *io, tl_error *error);
tl_status storage_write(storage_file *file, storage_io *io, tl_error *error);
void storage_end_run(storage_file *file, storage_io *io);
double storage_cached_fraction(storage_file *file, uint64_t offset, uint64_t size);
bool storage_can_map(const storage_file *file);
tl_status storage_map(storage_file *file, uint64_t offset, size_t size, os_mapping *mapping, tl_error *error);
tl_status storage_supports(storage_file *file, tl_io mode, tl_error *error);

/* Reads a range into any host memory, for headers and indexes. Tensors go through the engine. */
tl_status storage_read_bytes(storage_file *file, uint64_t offset, size_t size, void *out, cancel_token *cancel,
                             tl_error *error);

/* Makes a temp file (temp_file.h) durable. */
tl_status storage_sync(storage_file *temp, cancel_token *cancel, tl_error *error);

/* Renames a synced temp file to `path`, in the same folder: durably, and atomically if the mount allows. It may be
 * published under several names, which are copies where there are no hard links. */
tl_status storage_publish(storage_file *temp, const char *path, cancel_token *cancel, tl_error *error);

/* Removes a file, durably; fine if there is none. */
tl_status storage_remove(storage *self, const char *path, cancel_token *cancel, tl_error *error);
