/* How much of the time the prefetcher may read: a pure policy. I/O priority is not enough, since most disks have no
 * scheduler, and none puts a request ahead of one that the disk already has. So the prefetcher counts the time for
 * which it may have held the program up, and pauses to keep that under a share of all time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Zeroed, it allows reading. */
typedef struct throttle {
    double credit; /* seconds for which the program may still be held up */
    double usual;  /* the share of its time that it waited for storage during the latest pauses */

    /* The window in which the two sides are compared. */
    double seconds;
    double blocked_seconds, free_seconds; /* while the prefetcher was reading */
    uint64_t our_bytes, their_bytes;
} throttle;

/* What has happened since the last sample. */
typedef struct throttle_sample {
    double seconds;
    bool reading; /* the prefetcher had a request in flight */
    bool blocked; /* the program was waiting for storage */
    uint64_t our_bytes, their_bytes;
} throttle_sample;

void throttle_observe(throttle *self, const throttle_sample *sample);

/* Seconds to wait before the next request. */
double throttle_pause(const throttle *self);
