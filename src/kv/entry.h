/* Entries on disk. Every call here can hang on a dead mount, so only the engine's workers make them. */
#pragma once

#include "kv/format.h"
#include "storage/shared_folder.h"

typedef struct kv_entry_ref {
    const char *folder;
    kv_name name;
} kv_entry_ref;

typedef struct kv_entry_info {
    tl_kv_result result;  /* with TL_KV_FAILED, `error` says why */
    bool unknown_version; /* not even a put may replace it */
    bool removed;         /* because it was damaged */
    kv_header header;     /* with TL_KV_OK; the caller releases it in any case */
    storage_file *file;   /* with TL_KV_OK, if it was asked for */
} kv_entry_info;

/* Reads and validates the header. Given a `store`, it also opens the entry for the engine. */
kv_entry_info kv_entry_open(const kv_entry_ref *entry, storage *store, tl_error *error);

/* The same from a stat alone, for mounts where reading a header takes 3 round trips instead of 1. */
kv_entry_info kv_entry_stat(const kv_entry_ref *entry, tl_error *error);

/* Updates the mtime, which is how other processes learn of a use. */
void kv_entry_touch(const kv_entry_ref *entry);

/* Fine if it is missing. */
tl_status kv_entry_remove(const kv_entry_ref *entry, tl_error *error);

/* Creates a temp file of `size` bytes. Releasing it removes it, unless it was published. */
tl_status kv_entry_create(const kv_entry_ref *entry, storage *store, uint64_t size, uint64_t writer, bool share,
                          storage_file **temp, tl_error *error);

/* Writes the header in front of the layers, cuts the temp file off after any frames, and renames it. */
tl_status kv_entry_publish(storage_file *temp, const char *folder, const kv_header *header, tl_error *error);

typedef struct kv_scan_entry {
    kv_name name, parent;
    uint64_t size;
    int64_t modified_ns;
} kv_scan_entry;

/* A listing of one shard. */
typedef struct kv_scan {
    const char *folder;
    unsigned shard;
    bool remote;
    bool for_eviction; /* sweep dead writers' files, and read each unknown entry's magic and parent */
    uint64_t *known;   /* the second words of IDs, in any order; freed with the scan */
    size_t known_count;
    uint64_t writer; /* whose temp files are ignored */

    kv_scan_entry *entries;
    size_t count, capacity;
    uint64_t temp_files, temp_bytes; /* that remain */
    uint64_t swept, swept_bytes;
} kv_scan;

tl_status kv_scan_run(kv_scan *self, cancel_token *cancel, tl_error *error);
void kv_scan_release(kv_scan *self);
