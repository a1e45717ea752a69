/* Timing a checkpoint's storage. */
#ifndef TL_CHECKPOINT_MEASURE_H
#define TL_CHECKPOINT_MEASURE_H

#include <tensorlift/checkpoint.h>
#include <tensorlift/engine.h>

typedef struct timed_bytes {
    double bytes, seconds;
} timed_bytes;

typedef struct read_timing {
    timed_bytes all;
    timed_bytes early; /* the part of it that arrived in the first third of the time allowed */
} read_timing;

/* Reads the files into nowhere, from their start, until they end or about `seconds` have passed. */
tl_status checkpoint_time_reads(tl_checkpoint *checkpoint, tl_io io, double seconds, const tl_interrupt *interrupt,
                                read_timing *timing, tl_error *error);

#endif
