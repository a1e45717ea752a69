/* The back end for paths: files on a disk or a mount. */
#pragma once

#include "os/file.h"
#include "storage/backend.h"
#include "storage/file_version.h"

typedef struct mounted_file {
    storage_file base;
    storage *store;
    os_file handle;
    _Atomic os_file direct;    /* opened on first use */
    atomic_int direct_refusal; /* the errno that ruled direct I/O out, or 0 */
    bool writable;
    bool checksummed; /* its reader verifies the bytes, so its time may change */
    os_stat opened;
    file_version version;
    char *suspended_path; /* absolute, since the working folder may change */
    os_mount mount;
    os_cache_probe probe;

    /* For an O_TMPFILE file: links it, and opens it by that name. Returns 0 or an errno value. */
    int (*open_by_name)(struct mounted_file *self, os_file *named);
    struct gds_file *gds; /* made when GPUDirect Storage is first asked for */
} mounted_file;

/* For a struct that embeds a mounted_file. A zeroed `self` takes over `handle`, which storage_release closes even on
 * failure. A writable file must have its final size. */
tl_status file_init(mounted_file *self, const storage_ops *ops, storage *store, os_file handle, const char *path,
                    bool writable, tl_error *error);

/* For that struct's storage_ops. file_finish closes the handles and frees nothing. */
tl_status file_read(storage_file *file, storage_io *io, tl_error *error);
tl_status file_write(storage_file *file, storage_io *io, tl_error *error);
void file_end_run(storage_file *file, void *cursor);
double file_cached_fraction(storage_file *file, uint64_t offset, uint64_t size);
tl_status file_map(storage_file *file, uint64_t offset, size_t size, os_mapping *mapping, tl_error *error);
void file_finish(mounted_file *self);

/* The granularity at which a short direct request can resume. Unlike the alignment, it ignores the page size. */
size_t file_sector(const mounted_file *self);

/* Drops a range that has been read from the page cache. */
void file_drop_cached(mounted_file *self, uint64_t offset, uint64_t size);
