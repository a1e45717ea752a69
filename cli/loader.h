/* Opens a checkpoint, allocates device memory, and loads the tensors into it. */
#pragma once

#include "flags.h"

flag_reader read_dtype; /* tl_dtype, which tensors can be converted to */

/* A checkpoint and its engine. Zeroed, it is closed. The flags fill the first two fields. */
typedef struct source {
    tl_engine_options settings;
    const char *variant;

    tl_engine *engine;
    tl_checkpoint *checkpoint;
    const tl_checkpoint_info *info;
    double open_seconds;
} source;

/* Reads the headers with `engine`, which the caller has started, and prints their warnings. */
tl_status source_open(source *self, const char *location, tl_error *error);

/* Destroys the engine too. */
void source_close(source *self);

/* Which tensors go where, and as what. Zeroed, it means all of them, as they are, onto the best device. */
typedef struct load_request {
    const char *device;
    word_list only;
    word_list prefixes, places; /* tensors under prefixes.items[i] go to the device places.items[i] */
    tl_dtype dtype;
} load_request;

typedef struct destination {
    tl_device *device;
    uint64_t bytes;     /* of the tensors that go there */
    uint64_t allocated; /* so far */
} destination;

/* Zeroed, it holds nothing. */
typedef struct loader {
    const source *from;
    tl_target *targets; /* in the order of the files */
    size_t count;
    uint64_t bytes, stored_bytes; /* which differ after a conversion */
    destination *destinations;    /* each device once */
    size_t destination_count;
    double device_seconds; /* that the drivers took to start */

    /* Of the last run. */
    tl_memory *blocks;
    size_t block_count;
    tl_stats *stats;
    double seconds;
} loader;

/* Opens the devices that get a tensor, and refuses what cannot fit on them. */
tl_status loader_plan(loader *self, const source *from, const load_request *request, tl_error *error);

/* Allocates and loads, in place of what an earlier run loaded. */
tl_status loader_run(loader *self, tl_error *error);

/* Frees what the last run loaded, and keeps the plan. */
void loader_unload(loader *self);

void loader_release(loader *self);
