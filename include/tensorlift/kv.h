/* A KV cache store: immutable, checksummed blocks in folders that many processes and hosts may share. */
#ifndef TENSORLIFT_KV_H
#define TENSORLIFT_KV_H

#include <tensorlift/device.h>
#include <tensorlift/dtype.h>
#include <tensorlift/engine.h>

typedef struct tl_kv tl_kv;
typedef struct tl_kv_job tl_kv_job;

/* Any bytes. */
typedef struct tl_kv_key {
    const void *bytes;
    size_t size;
} tl_kv_key;

/* Strings and keys are copied. */
typedef struct tl_kv_options {
    size_t size;
    const char *const *folders; /* created if missing; entries are spread over them */
    size_t folder_count;
    tl_kv_key name_space; /* identifies all that changes the bytes: weights, dtype, layout, parallelism */
    uint64_t capacity;    /* bytes in all folders and namespaces, 2 KiB at least; 0 is no limit */
    uint64_t min_free;    /* bytes to leave free on each file system; by default 5% of it, and 4 GiB at most */
    uint64_t ram;         /* bytes of pinned RAM for an LRU cache of blocks */
    uint64_t queue;       /* bytes of unfinished puts, beyond which a put is TL_KV_BUSY; by default 8 GiB */
    double timeout;       /* seconds that a job may take; by default the engine's */
    tl_io io;             /* with TL_IO_GDS or TL_IO_CUFILE, opening fails unless every folder offers it */
    tl_device *device;    /* needed for that check. With it, `ram` is pinned on opening */
    bool trust_gds;       /* do not read back and verify the uncompressed entries that GPUDirect Storage delivers */
    bool share;           /* the folder's group may read, add and evict entries; otherwise only their owner */
    tl_interrupt interrupt;
} tl_kv_options;

/* Does not wait for a scan of the folders. Any thread may use the store. */
TL_API tl_status tl_kv_open(tl_engine *engine, const tl_kv_options *options, tl_kv **store, tl_error *error);

/* Destroy its jobs first. It does not wait for dead storage. Accepts NULL. */
TL_API void tl_kv_close(tl_kv *store);

/* Strided rows in a device's memory, once for each of the block's pages. */
typedef struct tl_kv_part {
    tl_memory memory;     /* the first row of page 0 */
    uint64_t size;        /* of a row */
    uint64_t rows;        /* 0 counts as 1 */
    uint64_t stride;      /* from one row's start to the next's */
    uint64_t page_stride; /* from page N's start to that of page N + 1 */
    uint32_t layer;       /* counts from 0, and rises by 0 or 1 from one part to the next */
    tl_dtype dtype;       /* optional, for a put: a block with floating-point elements is compressed, losslessly */
} tl_kv_part;

/* A layer's bytes are those of its parts in order: page by page, and row by row within a page. A get needs layers of
 * the sizes that were put, and may cut them into other parts. Blocks can share one array of parts and differ in their
 * pages, as in a paged cache. */
typedef struct tl_kv_block {
    tl_kv_key key;
    const tl_kv_part *parts; /* all on one device and stream */
    size_t part_count;
    const uint64_t *pages; /* NULL for page 0 alone */
    size_t page_count;
} tl_kv_block;

typedef struct tl_kv_job_options {
    size_t size;
    bool prefix;      /* for a lookup: every key after the first miss is TL_KV_SKIPPED */
    tl_kv_key parent; /* for a put: the key before the first, where the blocks continue a prefix */
    double timeout;   /* overrides the store's */

    /* NULL, or for each block a number that identifies its dtypes. A get with a different number from the put's is
     * TL_KV_FOREIGN. 0, on either side, matches any. */
    const uint64_t *dtypes;
} tl_kv_job_options;

/* Each starts a job and returns without touching storage. Keys come in the order of their prefix. The arrays are
 * copied; the blocks' memory must stay valid until the job has ended. Gets and lookups go before puts. */
TL_API tl_status tl_kv_put(tl_kv *store, const tl_kv_block *blocks, size_t count, const tl_kv_job_options *options,
                           tl_kv_job **job, tl_error *error);
TL_API tl_status tl_kv_get(tl_kv *store, const tl_kv_block *blocks, size_t count, const tl_kv_job_options *options,
                           tl_kv_job **job, tl_error *error);
TL_API tl_status tl_kv_lookup(tl_kv *store, const tl_kv_key *keys, size_t count, const tl_kv_job_options *options,
                              tl_kv_job **job, tl_error *error);

/* The result for one key. Unless it is TL_KV_OK, a get's memory for that block is undefined. */
typedef enum tl_kv_result {
    TL_KV_OK = 0,       /* stored, now or earlier; found; or verified and in place */
    TL_KV_PENDING = 1,  /* not finished yet */
    TL_KV_ABSENT = 2,   /* never stored, or evicted */
    TL_KV_DAMAGED = 3,  /* truncated, or a checksum is wrong; the entry has been removed */
    TL_KV_FOREIGN = 4,  /* of another key, namespace, layout or dtype, or in an unknown format */
    TL_KV_VANISHED = 5, /* removed or replaced while it was read */
    TL_KV_FULL = 6,     /* eviction could not free enough space */
    TL_KV_BUSY = 7,     /* the queue is full */
    TL_KV_FAILED = 8,   /* storage or the device failed; tl_kv_report.last_error says how */
    TL_KV_TIMEOUT = 9,  /* the job ran out of time */
    TL_KV_CANCELLED = 10,
    TL_KV_SKIPPED = 11, /* it follows a miss */
} tl_kv_result;

/* "ok", "absent", "damaged" and so on; NULL for a number that is no result. */
TL_API const char *tl_kv_result_name(tl_kv_result result);

/* Waits up to `seconds` (0 polls; TL_FOREVER). TL_OK once every key has its result, good or bad, and nothing
 * touches the job's memory; else TL_PENDING. `results`, which may be NULL, has room for one for each key. */
TL_API tl_status tl_kv_job_wait(tl_kv_job *job, double seconds, tl_kv_result *results, tl_error *error);

/* The same for a get's layers up to `layer`: TL_KV_OK says that those are verified and in place, for any stream to
 * use. A later layer of the same block can still fail. */
TL_API tl_status tl_kv_job_wait_layer(tl_kv_job *job, uint32_t layer, double seconds, tl_kv_result *results,
                                      tl_error *error);

/* A descriptor (on Windows, an event) that becomes readable when the job ends. The job owns it. */
TL_API tl_status tl_kv_job_descriptor(tl_kv_job *job, intptr_t *descriptor, tl_error *error);

/* Drops the work that has not begun, and returns at once. Wait before reusing the memory. */
TL_API void tl_kv_job_cancel(tl_kv_job *job);

/* Cancels what is unfinished, and blocks until nothing touches the caller's memory. Accepts NULL. */
TL_API void tl_kv_job_destroy(tl_kv_job *job);

/* The jobs of one kind that have ended. */
typedef struct tl_kv_counts {
    const uint64_t *results; /* keys, by tl_kv_result */
    size_t result_count;
    uint64_t jobs;
    uint64_t bytes;
    double seconds;      /* from start to end, summed over the jobs */
    double busy_seconds; /* during which any was unfinished: bytes / busy_seconds is the throughput */
} tl_kv_counts;

typedef struct tl_kv_report {
    const tl_kv_counts *puts, *gets, *lookups;
    uint64_t ram_hits; /* blocks that a get found in RAM */
    uint64_t ram_bytes;
    uint64_t stored_bytes; /* in the folders, as far as this process knows */
    uint64_t evicted_entries, evicted_bytes;
    const char *last_error; /* the cause of the latest TL_KV_FAILED, FULL or TIMEOUT, or mismatched get; or "" */
} tl_kv_report;

/* A snapshot, which touches no storage. Release it with tl_free. */
TL_API tl_status tl_kv_stats(tl_kv *store, tl_kv_report **report, tl_error *error);

/* What tl_kv_survey does besides counting entries. */
typedef struct tl_kv_survey_options {
    size_t size;
    const char *const *folders;
    size_t folder_count;
    bool verify; /* read every entry, and remove the damaged ones */
    bool trim;   /* evict down to `capacity`, unless that is 0, and remove dead writers' temp files */
    uint64_t capacity;
    tl_interrupt interrupt;
} tl_kv_survey_options;

typedef struct tl_kv_usage {
    uint64_t entries, bytes; /* that remain */
    uint64_t namespaces;
    uint64_t unfinished_entries, unfinished_bytes; /* temp files of live or dead writers */
    uint64_t damaged_entries;
    uint64_t foreign_entries; /* that could not be verified, and were left alone */
    uint64_t removed_entries, removed_bytes;
} tl_kv_usage;

/* Covers every namespace, and is safe while the folders are in use. Blocks. Release `usage` with tl_free. */
TL_API tl_status tl_kv_survey(tl_engine *engine, const tl_kv_survey_options *options, tl_kv_usage **usage,
                              tl_error *error);

#endif
