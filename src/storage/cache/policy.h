/* How much a cache may hold, what must leave it, and how long a load waits for it. */
#ifndef TL_STORAGE_CACHE_POLICY_H
#define TL_STORAGE_CACHE_POLICY_H

#include <tensorlift/base.h>

typedef struct cache_limits {
    uint64_t capacity;   /* bytes that all entries may take */
    uint64_t least_free; /* bytes of the disk that the cache leaves to others */
} cache_limits;

/* `asked` is the cache_size setting, or 0. */
cache_limits cache_limits_for(uint64_t asked, uint64_t disk_bytes);

typedef struct cache_tenant {
    uint64_t taken;    /* bytes of the disk that it has now */
    uint64_t promised; /* further bytes that a process is about to write */
    int64_t used_ns;
    bool in_use;
} cache_tenant;

/* Whether the limits can be met by evicting idle tenants, which stand in the order of their last use. If so, all idle
 * ones among the first `*evict` must go. */
bool cache_choose_evictions(const cache_tenant *tenants, size_t count, cache_limits limits, uint64_t disk_free,
                            size_t *evict);

/* The time that loads have lost by waiting for the disk. Zeroed, it is none. */
typedef struct cache_delay {
    double seconds;
    double at;                 /* when that was last brought up to date */
    unsigned readers, waiting; /* those that are fetching blocks or handing them over; those of them that wait */
} cache_delay;

/* Call it before `readers` or `waiting` changes. Returns whether a reader may go on waiting. */
bool cache_delay_update(cache_delay *self, double now);

#endif
