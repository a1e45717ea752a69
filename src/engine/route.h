/* Chooses the I/O path of a request (buffered, direct or GPUDirect Storage), and says why. Pure functions of plain
 * facts. */
#pragma once

#include "engine/extent.h"

/* Finds out whether a disk is faster than buffered reads can take from it. Zeroed, it is ready. */
typedef struct trial {
    enum { TRIAL_WATCHING, TRIAL_TRYING_DIRECT, TRIAL_BUFFERED_WON, TRIAL_DIRECT_WON } phase;
    double began, cpu_seconds, buffered_rate;
    uint64_t bytes;
} trial;

/* One read of data that was not cached. */
typedef struct trial_sample {
    bool direct;
    uint64_t bytes, bytes_left;
    double began, ended, cpu_seconds;
    unsigned cores; /* that the reads could have kept busy */
} trial_sample;

void trial_observe(trial *self, const trial_sample *sample);

typedef struct route_facts {
    tl_io asked;
    direction way;
    volume_kind kind;
    bool cached;
    bool small_file;                    /* on a local disk */
    bool repeated;                      /* the bytes will be read again */
    bool unified;                       /* the bytes are for a GPU whose memory is the host's RAM */
    uint64_t ram_needed, ram_available; /* to hold the transfer's result and a cached copy of its files */
    trial trial;

    tl_gds gds;
    bool gds_fits; /* plain bytes, for a GPU, from a file that is large enough */
} route_facts;

typedef struct route {
    tl_io mode;
    const char *reason;
    bool try_gds; /* take GPUDirect Storage instead, if the file offers it */
} route;

route route_choose(const route_facts *facts);

/* Whether the bytes should leave the page cache once they are read: they were there, or direct reads are refused. */
bool route_drops_cache(const route_facts *facts);
